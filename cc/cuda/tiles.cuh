// Where a thread's items lie, in the two layouts of plan.h.
#pragma once

#include "cc/core/reserve.h"
#include "cc/cuda/item.cuh"
#include "cc/cuda/plan.h"

namespace fbn::cuda {

// Channels last. Each warp takes 32 / spread whole rows of the slice.
template <class Element, int kSize>
class RowTile {
 public:
  using T = Element;
  static constexpr bool kPlanar = false;
  static constexpr int kVector = kSize;
  static constexpr int kChannels = kSize;  // Per item.

  FBN_DEVICE RowTile(const Problem& p, const Tiling& t, int64_t slice, int part) {
    const int lane = threadIdx.x % kWarp;
    const int rows_per_warp = t.step / kWarps;
    const int row = threadIdx.x / kWarp * rows_per_warp + lane / t.spread;
    const int rows = static_cast<int>(t.UnitsIn(part));
    const int64_t first_row = part * t.chunk + row;
    channel_ = lane % t.spread * kSize;
    const int64_t channel = slice * t.width + channel_;
    const bool active = lane / t.spread < rows_per_warp && channel < p.channels;
    items_ = active ? CeilDiv(rows - row, t.step) : 0;
    stride_ = t.step * p.channels;
    start_ = first_row * p.channels + channel;
    bit_stride_ = MaskIsTiled(p) ? t.step * kMaskTileChannels : stride_;
    first_bit_ = MaskIsTiled(p) ? TiledMaskBit(p.outer, first_row, channel) : start_;
  }

  FBN_DEVICE bool Has(int item) const { return item < items_; }
  FBN_DEVICE int64_t Index(int item) const { return start_ + unsigned(item) * stride_; }
  FBN_DEVICE int64_t MaskBit(int item) const { return first_bit_ + unsigned(item) * bit_stride_; }
  FBN_DEVICE int channel() const { return channel_; }  // The first, within the slice.

 private:
  int channel_;
  int items_;
  int64_t start_;
  int64_t stride_;
  int64_t first_bit_;
  int64_t bit_stride_;
};

// Channels first. `spread` warps take one channel, whose planes count as one run of items.
template <class Element, int kSize>
class PlaneTile {
 public:
  using T = Element;
  static constexpr bool kPlanar = true;
  static constexpr int kVector = kSize;
  static constexpr int kChannels = 1;

  FBN_DEVICE PlaneTile(const Problem& p, const Tiling& t, int64_t slice, int part) : t_(t) {
    const int unit = threadIdx.x & (t.step - 1);
    channel_ = threadIdx.x / t.step;
    const int64_t channel = slice * t.width + channel_;
    items_ = channel < p.channels ? CeilDiv(static_cast<int>(t.UnitsIn(part)) - unit, t.step) : 0;
    const int64_t first = part * t.chunk * kSize;
    const int64_t plane = first / p.inner;
    const int64_t to_next_plane = ((plane + 1) * p.inner - first) / kSize;
    // Shifted so that dividing by plane_units counts the planes crossed, even where it is capped.
    const auto phase = static_cast<uint32_t>(t.plane_units - min(to_next_plane, int64_t{t.plane_units}));
    unit_ = phase + unit;
    gap_ = (p.channels - 1) * p.inner;
    start_ = first + plane * gap_ + channel * p.inner - int64_t{phase} * kSize;
  }

  FBN_DEVICE bool Has(int item) const { return item < items_; }
  FBN_DEVICE int64_t Index(int item) const {
    const uint32_t unit = unit_ + item * t_.step;
    const auto planes = static_cast<uint32_t>(uint64_t{unit} * t_.reciprocal >> t_.reciprocal_shift);
    return start_ + int64_t{unit} * kSize + planes * gap_;
  }
  FBN_DEVICE int64_t MaskBit(int item) const { return Index(item); }
  FBN_DEVICE int channel() const { return channel_; }

 private:
  const Tiling& t_;
  int channel_;
  int items_;
  uint32_t unit_;
  int64_t start_;
  int64_t gap_;
};

FBN_DEVICE int StepsIn(const Tiling& t, int part) {
  return CeilDiv(static_cast<int>(t.UnitsIn(part)), t.step);
}

template <class Type>
struct Tag {
  using type = Type;
};

// Calls function(Tag<the tiling's tile>). The tiling has vectors, unless kScalars.
template <class T, bool kScalars, class Function>
cudaError_t WithTile(const Tiling& t, const Function& function) {
  constexpr int kFull = kVectorBytes / sizeof(T);
  if constexpr (kScalars) {
    if (t.vector == 1) {
      return t.planar ? function(Tag<PlaneTile<T, 1>>()) : function(Tag<RowTile<T, 1>>());
    }
  }
  if constexpr (sizeof(T) == 2) {
    if (t.vector == 4) return function(Tag<PlaneTile<T, 4>>());
  }
  return t.planar ? function(Tag<PlaneTile<T, kFull>>()) : function(Tag<RowTile<T, kFull>>());
}

}  // namespace fbn::cuda
