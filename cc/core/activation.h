// The activations on scalars, for the GPU. cc/cpu/activation-inl.h has them on vectors.
// Each lets NaN through, and has TensorFlow's slope at its kinks.
#pragma once

#include <cmath>

#include "cc/core/problem.h"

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
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Real) == 4) {
      asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(v));
      return v;
    }
#endif
    return v <= 0 ? 0 : v;
  }
  template <class Real>
  FBN_HOST_DEVICE Real Slope(Real v) const {
    return v > 0 ? 1 : 0;
  }
};

struct Relu6 {
  template <class Real>
  FBN_HOST_DEVICE Real Value(Real v) const {
    return v > 6 ? 6 : Relu().Value(v);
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
  static FBN_HOST_DEVICE Real Sigmoid(Real v) {
#ifdef __CUDA_ARCH__
    // Within a few ulp, and several times cheaper than the exact forms.
    if constexpr (sizeof(Real) == 4) return __fdividef(1, 1 + __expf(-v));
#endif
    return 1 / (1 + std::exp(-v));
  }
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

// Calls function(the problem's activation), so that one branch serves many elements.
template <class Function>
FBN_HOST_DEVICE void WithActivation(const Problem& p, const Function& function) {
  if (p.activation == FBN_ACTIVATION_RELU) return function(Relu());
  switch (ActivationOf(p)) {
    case FBN_ACTIVATION_RELU:
      return;  // Above, where it costs one branch.
    case FBN_ACTIVATION_RELU6:
      return function(Relu6());
    case FBN_ACTIVATION_LEAKY_RELU:
      return function(LeakyRelu{p.negative_slope});
    case FBN_ACTIVATION_SILU:
      return function(Silu());
    case FBN_ACTIVATION_HARD_SILU:
      return function(HardSilu());
    case FBN_ACTIVATION_NONE:
      return function(Identity());
  }
}

}  // namespace fbn
