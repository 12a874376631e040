// Compiled once per instruction set: see BUILD.
#include "cc/cpu/kernels.h"

#include "cc/cpu/elementwise-inl.h"
#include "cc/cpu/pooling-inl.h"
#include "cc/cpu/samples-inl.h"
#include "cc/cpu/sums-inl.h"

namespace fbn::cpu::HWY_NAMESPACE {

template <class T>
constexpr Kernels KernelsFor(bool many_streams) {
  constexpr bool kMayReadMany = HWY_TARGET == HWY_AVX3;  // As in targets.cc.
  return {&Element<T>,
          many_streams ? &AddMoments<T, kMayReadMany> : &AddMoments<T, false>,
          many_streams ? &AddGradientSums<T, kMayReadMany> : &AddGradientSums<T, false>,
          &Normalize<T>,
          &InputGradient<T>,
          &Pool<T>,
          &PooledInputGradient<T>,
          &ApplyGate<T>,
          &GatedInputGradient<T>,
          &SumSamples<T>};
}

Kernels GetKernels(fbn_dtype dtype, bool many_streams) {
  switch (dtype) {
    case FBN_FLOAT32:
      return KernelsFor<float>(many_streams);
    case FBN_FLOAT16:
      return KernelsFor<hwy::float16_t>(many_streams);
    case FBN_BFLOAT16:
      return KernelsFor<hwy::bfloat16_t>(many_streams);
    case FBN_FLOAT64:
      return KernelsFor<double>(many_streams);
  }
  __builtin_unreachable();
}

}  // namespace fbn::cpu::HWY_NAMESPACE
