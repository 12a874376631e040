// The activations on vectors. cc/core/activation.h has them on scalars, with the same kinks.
#pragma once

#include "cc/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// How the activation acts. The common ways get loops of their own.
enum class Gate { kNone, kRelu, kMask, kAny };

// Calls function(the problem's Gate, as a constant).
template <class Function>
HWY_INLINE void WithGate(const Problem& p, const Function& function) {
  if (p.activation == FBN_ACTIVATION_NONE)
    return function(std::integral_constant<Gate, Gate::kNone>());
  if (KeepsMask(p)) return function(std::integral_constant<Gate, Gate::kMask>());
  if (p.activation == FBN_ACTIVATION_RELU && !p.has_side_input)
    return function(std::integral_constant<Gate, Gate::kRelu>());
  function(std::integral_constant<Gate, Gate::kAny>());
}

// For Gate::kAny it chooses per vector, by a branch that predicts perfectly.
template <class D>
class Activation {
  using V = hn::Vec<D>;
  using Real = hn::TFromD<D>;

 public:
  explicit Activation(const Problem& p)
      : kind_(p.activation), negative_slope_(static_cast<Real>(p.negative_slope)) {}

  HWY_INLINE V Value(Gate gate, V v) const {
    if (gate == Gate::kNone) return v;
    if (gate != Gate::kAny || kind_ == FBN_ACTIVATION_RELU) return Relu(v);
    switch (kind_) {
      case FBN_ACTIVATION_RELU6:
        return Relu6(v);
      case FBN_ACTIVATION_LEAKY_RELU:
        return hn::Mul(v, LeakySlope(v));
      case FBN_ACTIVATION_SILU:
        return hn::Mul(v, Sigmoid(v));
      default:
        return hn::Mul(v, hn::Mul(Relu6(hn::Add(v, All(3))), All(1.0 / 6)));
    }
  }

  // Not for Gate::kNone, whose callers need no `v`.
  HWY_INLINE V Slope(Gate gate, V v) const {
    if (gate != Gate::kAny || kind_ == FBN_ACTIVATION_RELU)
      return hn::IfThenElseZero(hn::Gt(v, All(0)), All(1));
    switch (kind_) {
      case FBN_ACTIVATION_RELU6:
        return hn::IfThenElseZero(hn::And(hn::Gt(v, All(0)), hn::Lt(v, All(6))), All(1));
      case FBN_ACTIVATION_LEAKY_RELU:
        return LeakySlope(v);
      case FBN_ACTIVATION_SILU: {
        const V sigmoid = Sigmoid(v);
        return hn::Mul(sigmoid, hn::MulAdd(v, hn::Sub(All(1), sigmoid), All(1)));
      }
      default:
        return hn::IfThenZeroElse(
            hn::Le(v, All(-3)),
            hn::IfThenElse(hn::Ge(v, All(3)), All(1), hn::MulAdd(v, All(1.0 / 3), All(0.5))));
    }
  }

 private:
  static HWY_INLINE V All(double value) { return hn::Set(D(), static_cast<Real>(value)); }

  // Min and Max would drop NaN on some targets.
  static HWY_INLINE V Relu(V v) { return hn::IfThenZeroElse(hn::Le(v, All(0)), v); }
  static HWY_INLINE V Relu6(V v) { return hn::IfThenElse(hn::Gt(v, All(6)), All(6), Relu(v)); }

  HWY_INLINE V LeakySlope(V v) const {
    return hn::IfThenElse(hn::Gt(v, All(0)), All(1), All(negative_slope_));
  }

  static HWY_INLINE V Sigmoid(V v) {
    const V limit = All(sizeof(Real) == 4 ? 80 : 700);  // Keeps Exp normal.
    const V exponential = hn::Exp(D(), hn::Clamp(hn::Neg(v), hn::Neg(limit), limit));
    return hn::IfThenZeroElse(hn::Lt(v, hn::Neg(limit)),
                              hn::Div(All(1), hn::Add(All(1), exponential)));
  }

  int32_t kind_;
  Real negative_slope_;
};

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
