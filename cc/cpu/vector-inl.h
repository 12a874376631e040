// Moves vectors between a tensor's storage type and the type of its arithmetic.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "cc/core/reserve.h"
#include "cc/cpu/kernels.h"
#include "hwy/cache_control.h"
#include "hwy/highway.h"

// After highway.h.
#include "hwy/contrib/math/math-inl.h"

// For a lambda. Were it called, all that it captures would pass through memory.
#define FBN_LOOP_BODY HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using RealOf = std::conditional_t<sizeof(T) == 8, double, float>;
template <class T>
using TagOf = hn::ScalableTag<RealOf<T>>;
template <class T>
using VecOf = hn::Vec<TagOf<T>>;
template <class T>
inline constexpr int64_t kLanes = HWY_LANES(RealOf<T>);

// How far along a stream to fetch.
constexpr size_t PrefetchBytes(bool many_streams) { return many_streams ? 256 : 1024; }

template <class T>
HWY_INLINE VecOf<T> Load(const T* from) {
  const TagOf<T> d;
  if constexpr (sizeof(T) > 2) {
    return hn::LoadU(d, from);
  } else {
    const hn::Rebind<T, TagOf<T>> narrow;
    const auto stored = hn::LoadU(narrow, from);
    const auto value = hn::PromoteTo(d, stored);
#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2
    if constexpr (std::is_same_v<T, hwy::float16_t>) {
      // Without F16C, Highway reads infinity and NaN as numbers past the largest float16.
      const auto special = hn::Ge(hn::Abs(value), hn::Set(d, 65536.0F));
      return hn::Or(value, hn::IfThenElseZero(special, hn::Inf(d)));
    }
#endif
    return value;
  }
}

template <class T>
HWY_INLINE void Store(VecOf<T> value, T* to) {
  const hn::Rebind<T, TagOf<T>> narrow;
  if constexpr (sizeof(T) > 2) {
    hn::StoreU(value, narrow, to);
  } else {
    hn::StoreU(hn::DemoteTo(narrow, value), narrow, to);
  }
}

template <class T>
double Element(const void* tensor, int64_t index) {
  T lanes[kLanes<T>] = {};
  lanes[0] = static_cast<const T*>(tensor)[index];
  return hn::GetLane(Load(lanes));
}

using Wide = hn::ScalableTag<double>;

// Half `kHalf` of a float vector, or all of a double vector.
template <int kHalf, class V>
HWY_INLINE hn::Vec<Wide> Widen(V v) {
  if constexpr (sizeof(hn::TFromV<V>) == 8) {
    return v;
  } else if constexpr (kHalf == 0) {
    return hn::PromoteLowerTo(Wide(), v);
  } else {
    return hn::PromoteUpperTo(Wide(), v);
  }
}

HWY_INLINE void AddTo(double* sums, hn::Vec<Wide> v) {
  hn::StoreU(hn::Add(hn::LoadU(Wide(), sums), v), Wide(), sums);
}

template <class V>
HWY_INLINE void AddWidened(double* sums, V v) {
  AddTo(sums, Widen<0>(v));
  if constexpr (sizeof(hn::TFromV<V>) == 4) AddTo(sums + kLanes<double>, Widen<1>(v));
}

// `v` in the lanes whose bit is set, and 0 in the others.
template <class D>
HWY_INLINE hn::Vec<D> KeptAt(D d, uint64_t bits, hn::Vec<D> v) {
  return hn::IfThenElseZero(hn::LoadMaskBits(d, reinterpret_cast<const uint8_t*>(&bits)), v);
}

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
