// Compiled once per instruction set: see BUILD.
#include "cc/cpu/kernels.h"

#include "cc/cpu/elementwise-inl.h"
#include "cc/cpu/sums-inl.h"

namespace fbn::cpu::HWY_NAMESPACE {

template <class T>
constexpr Kernels KernelsFor() {
  return {kManyStreams,        &Element<T>,   &AddMoments<T>,
          &AddGradientSums<T>, &Normalize<T>, &InputGradient<T>};
}

Kernels GetKernels(fbn_dtype dtype) {
  switch (dtype) {
    case FBN_FLOAT32:
      return KernelsFor<float>();
    case FBN_FLOAT16:
      return KernelsFor<hwy::float16_t>();
    case FBN_BFLOAT16:
      return KernelsFor<hwy::bfloat16_t>();
    case FBN_FLOAT64:
      return KernelsFor<double>();
  }
  __builtin_unreachable();
}

}  // namespace fbn::cpu::HWY_NAMESPACE
