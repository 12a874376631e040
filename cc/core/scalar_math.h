// What the scalar activations are made of, each one instruction on the GPU in float.
#pragma once

#include <cmath>

#include "cc/core/problem.h"

namespace fbn {

// These two are then within a few ulp, and flush to zero.
template <class Real>
FBN_HOST_DEVICE Real QuickExp(Real v) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) {
    v *= 1.44269504F;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
    return v;
  }
#endif
  return std::exp(v);
}

template <class Real>
FBN_HOST_DEVICE Real QuickReciprocal(Real v) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
    return v;
  }
#endif
  return 1 / v;
}

// These two let a NaN in `v` through.
template <class Real>
FBN_HOST_DEVICE Real AtLeast(Real v, float least) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Real) == 4) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(v) : "f"(least));
    return v;
  }
#endif
  return v <= least ? least : v;
}

template <class Real>
FBN_HOST_DEVICE Real AtMost(Real v, float most) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Real) == 4) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(v) : "f"(most));
    return v;
  }
#endif
  return v > most ? most : v;
}

template <class Real>
FBN_HOST_DEVICE Real Sigmoid(Real v) {
  return QuickReciprocal(1 + QuickExp(-v));
}

}  // namespace fbn
