// The activations on vectors. cc/core/activation.h has them on scalars, with the same kinks.
#pragma once

#include "cc/core/activation.h"
#include "cc/core/pooling.h"
#include "cc/cpu/exponential-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// How the activation acts. The common ways get loops of their own: choosing per vector nearly
// doubles a cheap activation's time. kMask is ReLU after an add, which training keeps as bits.
// kInput is any activation before the norm, and none after it.
enum class Loop { kNone, kRelu, kRelu6, kLeakyRelu, kSilu, kHardSilu, kMask, kInput, kAny };

constexpr bool MayHaveSideInput(Loop loop) {
  return loop == Loop::kNone || loop == Loop::kMask || loop == Loop::kInput || loop == Loop::kAny;
}

// To keep the build short, the rarer gates share kAny's loop where speed is beside the point: in
// float64, and on the fallback for processors that TensorFlow itself does not run on.
template <class T, Loop kLoop>
inline constexpr Loop kOwnLoop = sizeof(T) < 8 && HWY_TARGET != HWY_SSE2 ? kLoop : Loop::kAny;

constexpr Loop LoopOf(const Problem& p) {
  if (ActivatesInput(p)) return Loop::kInput;
  if (DropsPadding(p)) return Loop::kAny;
  if (p.activation == FBN_ACTIVATION_NONE) return Loop::kNone;
  if (p.has_side_input) return KeepsMask(p) ? Loop::kMask : Loop::kAny;
  if (p.activation == FBN_ACTIVATION_RELU) return Loop::kRelu;
  if (p.activation == FBN_ACTIVATION_RELU6) return Loop::kRelu6;
  if (p.activation == FBN_ACTIVATION_LEAKY_RELU) return Loop::kLeakyRelu;
  if (p.activation == FBN_ACTIVATION_SILU) return Loop::kSilu;
  if (p.activation == FBN_ACTIVATION_HARD_SILU) return Loop::kHardSilu;
  return Loop::kAny;
}

// Calls function(the loop, as a constant).
template <class T, class Function>
HWY_INLINE void WithLoop(Loop loop, const Function& function) {
  switch (loop) {
    case Loop::kNone:
      return function(std::integral_constant<Loop, Loop::kNone>());
    case Loop::kRelu:
      return function(std::integral_constant<Loop, Loop::kRelu>());
    case Loop::kRelu6:
      return function(std::integral_constant<Loop, kOwnLoop<T, Loop::kRelu6>>());
    case Loop::kLeakyRelu:
      return function(std::integral_constant<Loop, kOwnLoop<T, Loop::kLeakyRelu>>());
    case Loop::kSilu:
      return function(std::integral_constant<Loop, kOwnLoop<T, Loop::kSilu>>());
    case Loop::kHardSilu:
      return function(std::integral_constant<Loop, kOwnLoop<T, Loop::kHardSilu>>());
    case Loop::kMask:
      return function(std::integral_constant<Loop, Loop::kMask>());
    case Loop::kInput:
      return function(std::integral_constant<Loop, Loop::kInput>());
    case Loop::kAny:
      return function(std::integral_constant<Loop, Loop::kAny>());
  }
}

// For Loop::kAny it chooses per vector.
template <class T>
class Activation {
  using D = TagOf<T>;
  using V = hn::Vec<D>;
  using Real = hn::TFromD<D>;

 public:
  explicit Activation(const ActivationChoice& choice)
      : kind_(choice.kind), negative_slope_(static_cast<Real>(choice.negative_slope)) {}

  HWY_INLINE V Value(Loop loop, V v) const {
    switch (Kind(loop)) {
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
      case FBN_ACTIVATION_GELU:
        return Smooth<false>(Gelu<sizeof(T) == 2>(), v);
      case FBN_ACTIVATION_GELU_TANH:
        return Smooth<false>(GeluTanh(), v);
      case FBN_ACTIVATION_MISH:
        return Smooth<false>(Mish(), v);
      case FBN_ACTIVATION_ELU:
        return Smooth<false>(Elu<false>(), v);
    }
    __builtin_unreachable();
  }

  // dy times the slope at v. As in cc/core, ReLU and ReLU6 select.
  HWY_INLINE V Gradient(Loop loop, V v, V dy) const {
    switch (Kind(loop)) {
      case FBN_ACTIVATION_NONE:
        return dy;
      case FBN_ACTIVATION_RELU:
        return hn::IfThenElseZero(hn::Gt(v, All(0)), dy);
      case FBN_ACTIVATION_RELU6:
        return hn::IfThenElseZero(hn::And(hn::Gt(v, All(0)), hn::Lt(v, All(6))), dy);
      case FBN_ACTIVATION_LEAKY_RELU:
        return hn::Mul(dy, LeakySlope(v));
      case FBN_ACTIVATION_SILU:
        return hn::Mul(dy, SiluSlope(v));
      case FBN_ACTIVATION_HARD_SILU:
        return hn::Mul(dy, HardSiluSlope(v));
      case FBN_ACTIVATION_GELU:
        return hn::Mul(dy, Smooth<true>(Gelu<sizeof(T) == 2>(), v));
      case FBN_ACTIVATION_GELU_TANH:
        return hn::Mul(dy, Smooth<true>(GeluTanh(), v));
      case FBN_ACTIVATION_MISH:
        return hn::Mul(dy, Smooth<true>(Mish(), v));
      case FBN_ACTIVATION_ELU:
        return hn::Mul(dy, Smooth<true>(Elu<false>(), v));
    }
    __builtin_unreachable();
  }

 private:
  // A constant, unless the loop is kAny.
  HWY_INLINE fbn_activation Kind(Loop loop) const {
    switch (loop) {
      case Loop::kNone:
      case Loop::kInput:
        return FBN_ACTIVATION_NONE;
      case Loop::kRelu:
      case Loop::kMask:
        return FBN_ACTIVATION_RELU;
      case Loop::kRelu6:
        return FBN_ACTIVATION_RELU6;
      case Loop::kLeakyRelu:
        return FBN_ACTIVATION_LEAKY_RELU;
      case Loop::kSilu:
        return FBN_ACTIVATION_SILU;
      case Loop::kHardSilu:
        return FBN_ACTIVATION_HARD_SILU;
      case Loop::kAny:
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

  static HWY_INLINE V SiluSlope(V v) {
    const V sigmoid = Sigmoid(v);
    return hn::Mul(sigmoid, hn::MulAdd(v, hn::Sub(All(1), sigmoid), All(1)));
  }

  static HWY_INLINE V HardSiluSlope(V v) {
    return hn::IfThenZeroElse(
        hn::Le(v, All(-3)),
        hn::IfThenElse(hn::Ge(v, All(3)), All(1), hn::MulAdd(v, All(1.0 / 3), All(0.5))));
  }

  static HWY_INLINE V Sigmoid(V v) {
    if constexpr (sizeof(Real) == 4) {
      return hn::Div(All(1), Exponential(hn::Neg(v)).Plus(1));
    } else {
      const V limit = All(700);  // Keeps Exp normal.
      const V exponential = hn::Exp(D(), hn::Clamp(hn::Neg(v), hn::Neg(limit), limit));
      return hn::IfThenZeroElse(hn::Lt(v, hn::Neg(limit)),
                                hn::Div(All(1), hn::Add(All(1), exponential)));
    }
  }

  static HWY_INLINE V AtLeast(V v, double least) {
    return hn::IfThenElse(hn::Lt(v, All(least)), All(least), v);
  }
  static HWY_INLINE V AtMost(V v, double most) {
    return hn::IfThenElse(hn::Gt(v, All(most)), All(most), v);
  }

  // In float64, which is for checking rather than speed, lane by lane.
  template <bool kSlope, class Scalar>
  static HWY_INLINE V Smooth(Scalar scalar, V v) {
    if constexpr (sizeof(Real) == 4) {
      return OnFloats<kSlope>(scalar, v);
    } else {
      double lanes[kLanes<T>];
      Store(v, lanes);
      for (double& lane : lanes) lane = OnDouble<kSlope>(scalar, lane);
      return Load(lanes);
    }
  }

  template <bool kSlope, class Scalar>
  static HWY_NOINLINE double OnDouble(Scalar scalar, double v) {
    return kSlope ? scalar.Slope(v) : scalar.Value(v);
  }

  template <bool kSlope, bool kCoarse>
  static HWY_INLINE V OnFloats(Gelu<kCoarse> gelu, V v) {
    constexpr auto kTerms = NormalTail<kCoarse>::Terms();
    const V a = AtMost(hn::Abs(v), gelu.kReach);
    const V bell = Exponential(hn::Mul(hn::Mul(a, a), All(-0.5))).Value();
    const V t = hn::Div(All(1), hn::MulAdd(a, All(NormalTail<kCoarse>::kRate), All(1)));
    V sum = All(kTerms[0]);
#pragma GCC unroll 8
    for (size_t i = 1; i < kTerms.size(); ++i) sum = hn::MulAdd(sum, t, All(kTerms[i]));
    if constexpr (!kSlope) return hn::NegMulAdd(hn::Mul(a, hn::Mul(sum, t)), bell, Relu(v));
    const V at_minus_a = hn::Mul(hn::MulSub(sum, t, hn::Mul(a, All(gelu.kDensityAtZero))), bell);
    return hn::IfThenElse(hn::Lt(v, All(0)), at_minus_a, hn::Sub(All(1), at_minus_a));
  }

  template <bool kSlope>
  static HWY_INLINE V OnFloats(GeluTanh gelu, V v) {
    v = AtLeast(kSlope ? AtMost(v, gelu.kReach) : v, -gelu.kReach);
    const V square = hn::Mul(v, v);
    const V gate = Sigmoid(hn::Mul(v, hn::MulAdd(square, All(gelu.kCubic), All(gelu.kLinear))));
    if constexpr (!kSlope) return hn::Mul(v, gate);
    const V inner = hn::Mul(v, hn::MulAdd(square, All(3 * gelu.kCubic), All(gelu.kLinear)));
    return hn::MulAdd(inner, hn::Mul(gate, hn::Sub(All(1), gate)), gate);
  }

  template <bool kSlope>
  static HWY_INLINE V OnFloats(Mish mish, V v) {
    v = AtLeast(v, mish.kLeast);
    const V bounded = AtMost(v, mish.kMost);
    const V e = Exponential(bounded).Value();
    const V n = hn::Mul(e, hn::Add(e, All(2)));
    if constexpr (!kSlope) return hn::Mul(v, hn::Div(n, hn::Add(n, All(2))));
    const V reciprocal = hn::Div(All(1), hn::Add(n, All(2)));
    const V rise = hn::Mul(hn::Mul(bounded, All(4)), hn::Sub(n, e));
    return hn::Mul(hn::MulAdd(rise, reciprocal, n), reciprocal);
  }

  template <bool kSlope>
  static HWY_INLINE V OnFloats(Elu<false> /*elu*/, V v) {
    const Exponential e(v);
    return hn::IfThenElse(hn::Lt(v, All(0)), kSlope ? e.Value() : e.MinusOne(),
                          kSlope ? hn::IfThenElse(hn::IsNaN(v), v, All(1)) : v);
  }

  fbn_activation kind_;
  Real negative_slope_;
};

// Any activation as a call, which keeps the build short. Its users have the usual one inline.
template <class T>
class CalledActivation {
  using V = VecOf<T>;

 public:
  explicit CalledActivation(const ActivationChoice& choice) : any_(choice) {}

  HWY_INLINE V Value(Loop loop, V v) const {
    return loop == Loop::kAny ? AnyValue(any_, v) : any_.Value(loop, v);
  }
  HWY_INLINE V Gradient(Loop loop, V v, V dy) const {
    return loop == Loop::kAny ? AnyGradient(any_, v, dy) : any_.Gradient(loop, v, dy);
  }

 private:
  static HWY_NOINLINE V AnyValue(Activation<T> any, V v) { return any.Value(Loop::kAny, v); }
  static HWY_NOINLINE V AnyGradient(Activation<T> any, V v, V dy) {
    return any.Gradient(Loop::kAny, v, dy);
  }

  Activation<T> any_;
};

// What comes before the norm. For any other loop than kInput it does nothing.
template <class T>
class InputStep {
  using V = VecOf<T>;

 public:
  explicit InputStep(const Problem& p)
      : activation_(InputActivationOf(p)), is_relu_(p.input_activation == FBN_ACTIVATION_RELU) {}

  HWY_INLINE V Value(Loop loop, V x, V bias) const {
    if (loop != Loop::kInput) return x;
    const V v = hn::Add(x, bias);
    return HWY_LIKELY(is_relu_) ? activation_.Value(Loop::kRelu, v)
                                : activation_.Value(Loop::kAny, v);
  }
  HWY_INLINE V Gradient(Loop loop, V x, V bias, V dy) const {
    if (loop != Loop::kInput) return dy;
    const V v = hn::Add(x, bias);
    return HWY_LIKELY(is_relu_) ? activation_.Gradient(Loop::kRelu, v, dy)
                                : activation_.Gradient(Loop::kAny, v, dy);
  }

 private:
  CalledActivation<T> activation_;
  bool is_relu_;
};

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
