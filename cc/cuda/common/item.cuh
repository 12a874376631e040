// A thread's vector of elements, as stored and as computed on.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cc/core/problem.h"

#define FBN_DEVICE __device__ __forceinline__

namespace fbn::cuda {

inline constexpr unsigned kAllLanes = ~0U;

template <class T>
using RealOf = std::conditional_t<sizeof(T) == 8, double, float>;

FBN_DEVICE void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// 16-bit elements stay paired in words, or each would take a register.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize) Pack {
  using Element = T;
  using Real = RealOf<T>;
  static constexpr bool kPaired = sizeof(T) == 2 && kSize > 1;
  static constexpr int kWords = kPaired ? kSize / 2 : kSize;

  std::conditional_t<kPaired, uint32_t, T> words[kWords];

  // An address that was chosen at run time would otherwise take the slower, generic instructions.
  static FBN_DEVICE Pack Load(const void* tensor, int64_t index) {
    __builtin_assume(__isGlobal(tensor));
    return *reinterpret_cast<const Pack*>(static_cast<const T*>(tensor) + index);
  }

  FBN_DEVICE void Store(void* tensor, int64_t index) const {
    __builtin_assume(__isGlobal(tensor));
    *reinterpret_cast<Pack*>(static_cast<T*>(tensor) + index) = *this;
  }

  // Only the elements whose bits are set.
  FBN_DEVICE void StoreSome(void* tensor, int64_t index, unsigned chosen) const {
    __builtin_assume(__isGlobal(tensor));
    using Bits = std::conditional_t<kPaired, uint16_t, T>;
    auto* const to = static_cast<Bits*>(tensor) + index;
    Bits elements[kSize];
    memcpy(elements, this, sizeof(elements));
    FBN_UNROLLED(i, kSize) {
      if (chosen & 1U << i) to[i] = elements[i];
    }
  }

  FBN_DEVICE Real operator[](int i) const {
    if constexpr (!kPaired) {
      return static_cast<Real>(words[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      const __half2 pair = *reinterpret_cast<const __half2*>(&words[i / 2]);
      return i % 2 ? __high2float(pair) : __low2float(pair);
    } else {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000U : words[i / 2] << 16);
    }
  }

  static FBN_DEVICE Pack All(Real value) {
    Real values[kSize];
    FBN_UNROLLED(i, kSize) values[i] = value;
    return Round(values);
  }

  static FBN_DEVICE Pack Round(const Real (&values)[kSize]) {
    Pack pack;
    FBN_UNROLLED(i, kWords) {
      if constexpr (!kPaired) {
        pack.words[i] = static_cast<T>(values[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        const __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
        pack.words[i] = *reinterpret_cast<const uint32_t*>(&pair);
      } else {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
        pack.words[i] = *reinterpret_cast<const uint32_t*>(&pair);
      }
    }
    return pack;
  }
};

}  // namespace fbn::cuda
