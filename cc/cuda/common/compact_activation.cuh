// Any activation in little code, which keeps the build short: all but the usual one is a call.
#pragma once

#include "cc/core/activation.h"
#include "cc/cuda/common/item.cuh"

namespace fbn::cuda {

// An item's values, as they are computed on.
template <class T, int kSize>
struct Unpacked {
  FBN_DEVICE RealOf<T> operator[](int i) const { return values[i]; }

  RealOf<T> values[kSize];
};

template <class Activation>
struct InlineActivation {
  template <class T, int kSize>
  FBN_DEVICE Unpacked<T, kSize> Values(Unpacked<T, kSize> v) const {
    FBN_UNROLLED(i, kSize) v.values[i] = activation.Value(v[i]);
    return v;
  }
  template <class T, int kSize>
  FBN_DEVICE Unpacked<T, kSize> Gradients(Unpacked<T, kSize> v, Unpacked<T, kSize> dy) const {
    FBN_UNROLLED(i, kSize) v.values[i] = Gradient(activation, v[i], dy[i]);
    return v;
  }

  Activation activation;
};

template <class T, int kSize>
__device__ __noinline__ Unpacked<T, kSize> AnyValues(ActivationChoice choice,
                                                     Unpacked<T, kSize> v) {
  WithActivation<T>(choice, [&](auto any) { v = InlineActivation<decltype(any)>{any}.Values(v); });
  return v;
}

template <class T, int kSize>
__device__ __noinline__ Unpacked<T, kSize> AnyGradients(ActivationChoice choice,
                                                        Unpacked<T, kSize> v,
                                                        Unpacked<T, kSize> dy) {
  WithActivation<T>(choice,
                    [&](auto any) { v = InlineActivation<decltype(any)>{any}.Gradients(v, dy); });
  return v;
}

struct CalledActivation {
  template <class Vector>
  FBN_DEVICE Vector Values(Vector v) const {
    return AnyValues(choice, v);
  }
  template <class Vector>
  FBN_DEVICE Vector Gradients(Vector v, Vector dy) const {
    return AnyGradients(choice, v, dy);
  }

  ActivationChoice choice;
};

// Returns function(one of the two kinds above).
template <fbn_activation kUsual, class Usual, class Function>
FBN_DEVICE auto WithCompactActivation(const ActivationChoice& choice, const Function& function) {
  if (choice.kind == kUsual) return function(InlineActivation<Usual>());
  return function(CalledActivation{choice});
}

}  // namespace fbn::cuda
