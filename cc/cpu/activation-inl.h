// The activations on vectors. cc/core/activation.h has them on scalars, with the same kinks.
#pragma once

#include "cc/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// How the activation acts. The common ways get loops of their own.
// kRelu and kSilu have no side input; kMask is ReLU with one, in training.
enum class Gate { kNone, kRelu, kSilu, kMask, kAny };

// Calls function(the problem's Gate, as a constant).
template <class Function>
HWY_INLINE void WithGate(const Problem& p, const Function& function) {
  if (p.activation == FBN_ACTIVATION_NONE)
    return function(std::integral_constant<Gate, Gate::kNone>());
  if (KeepsMask(p)) return function(std::integral_constant<Gate, Gate::kMask>());
  if (p.activation == FBN_ACTIVATION_RELU && !p.has_side_input)
    return function(std::integral_constant<Gate, Gate::kRelu>());
  if (p.activation == FBN_ACTIVATION_SILU && !p.has_side_input)
    return function(std::integral_constant<Gate, Gate::kSilu>());
  function(std::integral_constant<Gate, Gate::kAny>());
}

// For Gate::kAny it chooses per vector, by a branch that predicts perfectly.
template <class D>
class Activation {
  using V = hn::Vec<D>;
  using Real = hn::TFromD<D>;

 public:
  explicit Activation(const Problem& p)
      : kind_(ActivationOf(p)), negative_slope_(static_cast<Real>(p.negative_slope)) {}

  HWY_INLINE V Value(Gate gate, V v) const {
    switch (Kind(gate)) {
      case FBN_ACTIVATION_NONE:
        return v;
      case FBN_ACTIVATION_RELU:
        return Relu(v);
      case FBN_ACTIVATION_RELU6:
        return Relu6(v);
      case FBN_ACTIVATION_LEAKY_RELU:
        return hn::Mul(v, LeakySlope(v));
      case FBN_ACTIVATION_SILU:
        return hn::Mul(v, Sigmoid(v));
      case FBN_ACTIVATION_HARD_SILU:
        return hn::Mul(v, hn::Mul(Relu6(hn::Add(v, All(3))), All(1.0 / 6)));
    }
    __builtin_unreachable();
  }

  HWY_INLINE V Slope(Gate gate, V v) const {
    switch (Kind(gate)) {
      case FBN_ACTIVATION_NONE:
        return All(1);
      case FBN_ACTIVATION_RELU:
        return hn::IfThenElseZero(hn::Gt(v, All(0)), All(1));
      case FBN_ACTIVATION_RELU6:
        return hn::IfThenElseZero(hn::And(hn::Gt(v, All(0)), hn::Lt(v, All(6))), All(1));
      case FBN_ACTIVATION_LEAKY_RELU:
        return LeakySlope(v);
      case FBN_ACTIVATION_SILU: {
        const V sigmoid = Sigmoid(v);
        return hn::Mul(sigmoid, hn::MulAdd(v, hn::Sub(All(1), sigmoid), All(1)));
      }
      case FBN_ACTIVATION_HARD_SILU:
        return hn::IfThenZeroElse(
            hn::Le(v, All(-3)),
            hn::IfThenElse(hn::Ge(v, All(3)), All(1), hn::MulAdd(v, All(1.0 / 3), All(0.5))));
    }
    __builtin_unreachable();
  }

 private:
  // A constant, unless the gate is kAny.
  HWY_INLINE fbn_activation Kind(Gate gate) const {
    switch (gate) {
      case Gate::kNone:
        return FBN_ACTIVATION_NONE;
      case Gate::kRelu:
      case Gate::kMask:
        return FBN_ACTIVATION_RELU;
      case Gate::kSilu:
        return FBN_ACTIVATION_SILU;
      case Gate::kAny:
        break;
    }
    return kind_;
  }

  static HWY_INLINE V All(double value) { return hn::Set(D(), static_cast<Real>(value)); }

  // Min and Max would drop NaN on some targets.
  static HWY_INLINE V Relu(V v) { return hn::IfThenZeroElse(hn::Le(v, All(0)), v); }
  static HWY_INLINE V Relu6(V v) { return hn::IfThenElse(hn::Gt(v, All(6)), All(6), Relu(v)); }

  HWY_INLINE V LeakySlope(V v) const {
    return hn::IfThenElse(hn::Gt(v, All(0)), All(1), All(negative_slope_));
  }

  static HWY_INLINE V Sigmoid(V v) {
    if constexpr (sizeof(Real) == 4) {
      return hn::Div(All(1), OnePlusExpOfMinus(v));
    } else {
      const V limit = All(700);  // Keeps Exp normal.
      const V exponential = hn::Exp(D(), hn::Clamp(hn::Neg(v), hn::Neg(limit), limit));
      return hn::IfThenZeroElse(hn::Lt(v, hn::Neg(limit)),
                                hn::Div(All(1), hn::Add(All(1), exponential)));
    }
  }

  // For float, and much shorter than Exp, which also serves results too small to matter here.
  // With -v = n ln 2 + r and a whole n, this is 1 + 2^n e^r.
  static HWY_INLINE V OnePlusExpOfMinus(V v) {
    constexpr double kLn2 = 0.6931471805599453;
    constexpr double kShortLn2 = 0x1.62ep-1;  // Its products with n are exact.
    // Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
    const V rounder = All(0x1.8p23 + 127);
    v = hn::Clamp(v, All(-128 * kLn2), All(80));  // 2^128 comes out as infinity.
    const V rounded = hn::NegMulAdd(v, All(1 / kLn2), rounder);
    const V n = hn::Sub(rounded, rounder);
    const V r = hn::NegMulAdd(n, All(kLn2 - kShortLn2), hn::NegMulSub(n, All(kShortLn2), v));
    const V power =
        hn::BitCast(D(), hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>(), rounded)));
    // A minimax fit, within 4e-9 of e^r.
    const V square = hn::Mul(r, r);
    V sum = hn::MulAdd(square, All(0.001381454), hn::MulAdd(r, All(0.008368745), All(0.04166839)));
    sum = hn::MulAdd(square, sum, hn::MulAdd(r, All(0.16666521), All(0.49999994)));
    sum = hn::MulAdd(square, sum, hn::Add(r, All(1)));
    return hn::MulAdd(sum, power, All(1));
  }

  fbn_activation kind_;
  Real negative_slope_;
};

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
