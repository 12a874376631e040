// The activations on scalars, for the GPU. cc/cpu/activation-inl.h has them on vectors.
// Each lets NaN through, and has TensorFlow's slope at its kinks.
#pragma once

#include <array>
#include <cmath>
#include <type_traits>

#include "cc/core/scalar_math.h"

namespace fbn {

struct Identity {
  template <class Real>
  FBN_HOST_DEVICE Real Value(Real v) const {
    return v;
  }
  template <class Real>
  FBN_HOST_DEVICE Real Slope(Real /*v*/) const {
    return 1;
  }
};

struct Relu {
  template <class Real>
  FBN_HOST_DEVICE Real Value(Real v) const {
    return AtLeast(v, 0);
  }
  template <class Real>
  FBN_HOST_DEVICE Real Slope(Real v) const {
    return v > 0 ? 1 : 0;
  }
};

struct Relu6 {
  template <class Real>
  FBN_HOST_DEVICE Real Value(Real v) const {
    return AtMost(AtLeast(v, 0), 6);
  }
  template <class Real>
  FBN_HOST_DEVICE Real Slope(Real v) const {
    return v > 0 && v < 6 ? 1 : 0;
  }
};

struct LeakyRelu {
  double negative_slope;

  template <class Real>
  FBN_HOST_DEVICE Real Value(Real v) const {
    return v * Slope(v);
  }
  template <class Real>
  FBN_HOST_DEVICE Real Slope(Real v) const {
    return v > 0 ? 1 : static_cast<Real>(negative_slope);
  }
};

struct Silu {
  template <class Real>
  FBN_HOST_DEVICE Real Value(Real v) const {
    return v * Sigmoid(v);
  }
  template <class Real>
  FBN_HOST_DEVICE Real Slope(Real v) const {
    const Real sigmoid = Sigmoid(v);
    return sigmoid * (1 + v * (1 - sigmoid));
  }
};

struct HardSilu {
  template <class Real>
  FBN_HOST_DEVICE Real Value(Real v) const {
    return v * (Relu6().Value(v + 3) * static_cast<Real>(1.0 / 6));
  }
  template <class Real>
  FBN_HOST_DEVICE Real Slope(Real v) const {
    if (v <= -3) return 0;
    return v >= 3 ? 1 : v * static_cast<Real>(1.0 / 3) + static_cast<Real>(0.5);
  }
};

// The normal distribution's tail beyond a >= 0, over exp(-a^2 / 2), as t * polynomial(t) for
// t = 1 / (1 + kRate * a). Minimax fits up to a = 14, highest power first.
template <bool kCoarse>
struct NormalTail {  // Within 1.5e-7 of its value.
  static constexpr float kRate = 0.3F;
  static constexpr std::array<float, 8> Terms() {
    return {0.0356744502F, -0.157201642F, 0.206350882F, -0.0536811098F,
            0.12856023F,   0.0999139306F, 0.120753884F, 0.119629304F};
  }
};

template <>
struct NormalTail<true> {  // Within 4.7e-6, which the float32 dscale and doffset need.
  static constexpr float kRate = 0.31F;
  static constexpr std::array<float, 6> Terms() {
    return {-0.0739291975F, 0.180450508F, 0.0157445348F, 0.133429874F, 0.120441254F, 0.123860704F};
  }
};

// Both go by the tail at |v|, so that neither cancels. kCoarse is for results in 16 bits.
template <bool kCoarse>
struct Gelu {
  static constexpr float kReach = 40;  // Beyond it the tail is 0, in float64 too.
  static constexpr double kDensityAtZero = 0.3989422804014327;

  template <class Real>
  FBN_HOST_DEVICE Real Value(Real v) const {
    const Real a = AtMost(std::abs(v), kReach);
    return AtLeast(v, 0) - a * Tail(a, QuickExp(a * a * Real{-0.5}));
  }
  template <class Real>
  FBN_HOST_DEVICE Real Slope(Real v) const {
    const Real a = AtMost(std::abs(v), kReach);
    const Real bell = QuickExp(a * a * Real{-0.5});
    const Real at_minus_a = Tail(a, bell) - a * static_cast<Real>(kDensityAtZero) * bell;
    return v < 0 ? at_minus_a : 1 - at_minus_a;
  }

  static FBN_HOST_DEVICE double Tail(double a, double /*bell*/) {
    return 0.5 * std::erfc(a * 0.7071067811865476);
  }
  static FBN_HOST_DEVICE float Tail(float a, float bell) {
    constexpr auto kTerms = NormalTail<kCoarse>::Terms();
    const float t = QuickReciprocal(1 + NormalTail<kCoarse>::kRate * a);
    float sum = kTerms[0];
    FBN_UNROLLED(i, static_cast<int>(kTerms.size()) - 1) sum = sum * t + kTerms[i + 1];
    return sum * t * bell;
  }
};

// v * sigmoid(kLinear * v + kCubic * v^3), which is the usual form with its tanh written out.
struct GeluTanh {
  static constexpr double kLinear = 2 * 0.7978845608028654;
  static constexpr double kCubic = 0.044715 * kLinear;
  static constexpr float kReach = 30;  // Beyond it the sigmoid is 0 or 1, in float64 too.

  template <class Real>
  FBN_HOST_DEVICE Real Value(Real v) const {
    v = AtLeast(v, -kReach);
    return v * Sigmoid(v * (static_cast<Real>(kLinear) + static_cast<Real>(kCubic) * (v * v)));
  }
  template <class Real>
  FBN_HOST_DEVICE Real Slope(Real v) const {
    v = AtMost(AtLeast(v, -kReach), kReach);
    const auto linear = static_cast<Real>(kLinear);
    const Real gate = Sigmoid(v * (linear + static_cast<Real>(kCubic) * (v * v)));
    return gate + v * (linear + static_cast<Real>(3 * kCubic) * (v * v)) * (gate - gate * gate);
  }
};

// v * tanh(softplus(v)) = v * n / (n + 2), for n = e^v * (e^v + 2).
struct Mish {
  static constexpr float kLeast = -1000;  // Below it e^v is 0, in float64 too.
  static constexpr float kMost = 22;      // Above it the slope is 1, and n must stay finite.

  template <class Real>
  FBN_HOST_DEVICE Real Value(Real v) const {
    const Real e = QuickExp(AtMost(v, kMost));
    const Real n = e * (e + 2);
    return AtLeast(v, kLeast) * AtMost(n * QuickReciprocal(n + 2), 1);
  }
  template <class Real>
  FBN_HOST_DEVICE Real Slope(Real v) const {
    v = AtMost(AtLeast(v, kLeast), kMost);
    const Real e = QuickExp(v);
    const Real n = e * (e + 2);
    const Real reciprocal = QuickReciprocal(n + 2);
    return (n + 4 * v * (n - e) * reciprocal) * reciprocal;
  }
};

template <bool kCoarse>
struct Elu {
  template <class Real>
  FBN_HOST_DEVICE Real Value(Real v) const {
    // Near 0, e^v - 1 would cancel. In the coarse form, each side is within 2e-5.
    const Real coarse = v > Real{-0.0078125} ? v + Real{0.5} * v * v : QuickExp(v) - 1;
    return v > 0 ? v : (kCoarse ? coarse : std::expm1(v));
  }
  template <class Real>
  FBN_HOST_DEVICE Real Slope(Real v) const {
    return QuickExp(AtMost(v, 0));
  }
};

// dy times the slope at v. ReLU and ReLU6 select, so that an infinite dy stops where they are flat.
template <class Activation, class Real>
FBN_HOST_DEVICE Real Gradient(const Activation& activation, Real v, Real dy) {
  if constexpr (std::is_same_v<Activation, Relu> || std::is_same_v<Activation, Relu6>) {
    return activation.Slope(v) > 0 ? dy : 0;
  } else {
    return dy * activation.Slope(v);
  }
}

// Calls function(the chosen activation, for tensors of T), so that one branch serves many elements.
template <class T, class Function>
FBN_HOST_DEVICE void WithActivation(const ActivationChoice& choice, const Function& function) {
  constexpr bool kCoarse = sizeof(T) == 2;
  if (choice.kind == FBN_ACTIVATION_RELU) return function(Relu());
  switch (choice.kind) {
    case FBN_ACTIVATION_RELU:
      return;  // Above, where it costs one branch.
    case FBN_ACTIVATION_NONE:
      return function(Identity());
    case FBN_ACTIVATION_RELU6:
      return function(Relu6());
    case FBN_ACTIVATION_LEAKY_RELU:
      return function(LeakyRelu{choice.negative_slope});
    case FBN_ACTIVATION_SILU:
      return function(Silu());
    case FBN_ACTIVATION_HARD_SILU:
      return function(HardSilu());
    case FBN_ACTIVATION_GELU:
      return function(Gelu<kCoarse>());
    case FBN_ACTIVATION_GELU_TANH:
      return function(GeluTanh());
    case FBN_ACTIVATION_MISH:
      return function(Mish());
    case FBN_ACTIVATION_ELU:
      return function(Elu<kCoarse>());
  }
}

}  // namespace fbn
