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

extern const KernelTable kKernels = {KernelsFor<float>(), KernelsFor<hwy::float16_t>(),
                                     KernelsFor<hwy::bfloat16_t>(), KernelsFor<double>()};

}  // namespace fbn::cpu::HWY_NAMESPACE
