// Walks a tensor's rows a vector at a time, for kernels that must know each element's row.
#pragma once

#include "cc/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// The same few channels of any row: a whole vector, or what is left at a row's end.
template <class T, bool kWhole>
struct Column {
  static constexpr bool kIsWhole = kWhole;

  HWY_INLINE VecOf<T> Get(const void* tensor, int64_t row,
                          size_t ahead = PrefetchBytes(false)) const {
    const T* from = static_cast<const T*>(tensor) + row * channels + first;
    __builtin_prefetch(reinterpret_cast<const char*>(from) + ahead);
    return At(tensor, row);
  }

  // Without fetching ahead.
  HWY_INLINE VecOf<T> At(const void* tensor, int64_t row) const {
    const T* from = static_cast<const T*>(tensor) + row * channels + first;
    if (kWhole) return Load(from);
    T lanes[kLanes<T>] = {};
    std::copy_n(from, channels - first, lanes);
    return Load(lanes);
  }

  HWY_INLINE void Put(VecOf<T> value, void* tensor, int64_t row, bool around_cache) const {
    T* to = static_cast<T*>(tensor) + row * channels + first;
    if constexpr (kWhole && sizeof(T) > 2) {
      if (around_cache && IsAligned(to, sizeof(value))) return hn::Stream(value, TagOf<T>(), to);
    }
    if (kWhole) return Store(value, to);
    T lanes[kLanes<T>];
    Store(value, lanes);
    std::copy_n(lanes, channels - first, to);
  }

  HWY_INLINE VecOf<T> Of(const void* coefficients) const {
    return Load(static_cast<const RealOf<T>*>(coefficients) + first);
  }

  int64_t channels;
  int64_t first;
};

// From `first` up to `end`, which is a row's end or a whole number of vectors on.
template <class T, class Function>
HWY_INLINE void ForEachColumn(int64_t channels, int64_t first, int64_t end,
                              const Function& function) {
  for (; first + kLanes<T> <= end; first += kLanes<T>) function(Column<T, true>{channels, first});
  if (first < end) function(Column<T, false>{channels, first});
}

template <class T, class Function>
HWY_INLINE void ForEachColumn(int64_t channels, const Function& function) {
  ForEachColumn<T>(channels, 0, channels, function);
}

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
