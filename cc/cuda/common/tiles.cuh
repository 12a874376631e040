// Where a thread's items lie, in the layouts of tiling.h.
#pragma once

#include "cc/core/reserve.h"
#include "cc/cuda/common/item.cuh"
#include "cc/cuda/common/tiling.h"

namespace fbn::cuda {

// Channels last. Each warp takes 32 / spread whole rows of the slice.
template <class Element, int kSize, class Int>
class RowTile {
 public:
  using T = Element;
  static constexpr Layout kLayout = Layout::kRows;
  static constexpr int kVector = kSize;
  static constexpr int kChannels = kSize;  // Per item.

  FBN_DEVICE RowTile(const Problem& p, const Tiling& t, Int slice, int part) {
    const int lane = threadIdx.x % kWarp;
    const int row_in_warp = t.per_spread.Divide(lane);
    const int row = threadIdx.x / kWarp * t.rows_per_warp + row_in_warp;
    const int rows = t.UnitsIn(part);
    const Int first_row = part * t.step + row;
    channel_ = (lane - row_in_warp * t.spread) * kSize;
    const Int channel = slice * t.width + channel_;
    const bool active = row_in_warp < t.rows_per_warp && channel < p.channels;
    items_ = active ? t.StepsFor(rows - row) : 0;
    first_row_ = first_row;
    row_stride_ = t.parts * t.step;
    stride_ = t.parts * t.step * p.channels;
    start_ = first_row * p.channels + channel;
    bit_stride_ = MaskIsTiled(p) ? t.parts * t.step * kMaskTileChannels : stride_;
    first_bit_ = MaskIsTiled(p) ? TiledMaskBit(p.outer, first_row, channel) : start_;
  }

  FBN_DEVICE bool Has(int item) const { return unsigned(item) < items_; }
  FBN_DEVICE Int Index(int item) const { return start_ + unsigned(item) * stride_; }
  FBN_DEVICE Int MaskBit(int item) const { return first_bit_ + unsigned(item) * bit_stride_; }
  FBN_DEVICE Int Row(int item) const { return first_row_ + unsigned(item) * row_stride_; }
  FBN_DEVICE int channel() const { return channel_; }  // The first, within the slice.

 private:
  int channel_;
  unsigned items_;
  Int first_row_;
  Int row_stride_;
  Int start_;
  Int stride_;
  Int first_bit_;
  Int bit_stride_;
};

// Channels first. `spread` warps take one channel, whose planes count as one run of items.
template <class Element, int kSize, class Int>
class PlaneTile {
 public:
  using T = Element;
  static constexpr Layout kLayout = Layout::kPlanes;
  static constexpr int kVector = kSize;
  static constexpr int kChannels = 1;

  FBN_DEVICE PlaneTile(const Problem& p, const Tiling& t, Int slice, int part) : t_(t) {
    const int unit = threadIdx.x & (t.step - 1);
    channel_ = t.per_step.Divide(threadIdx.x);
    const Int channel = slice * t.width + channel_;
    items_ = channel < p.channels ? t.StepsFor(t.UnitsIn(part) - unit) : 0;
    const Int first = part * Int(t.chunk) * kSize;
    const Int plane = first / Int(p.inner);
    const Int to_next_plane = ((plane + 1) * Int(p.inner) - first) / kSize;
    // Shifted so that dividing by plane_units counts the planes crossed, even where it is capped.
    const auto phase =
        static_cast<uint32_t>(t.plane_units - min(to_next_plane, Int{t.plane_units}));
    unit_ = phase + unit;
    gap_ = (p.channels - 1) * p.inner;
    start_ = first + plane * gap_ + channel * p.inner - Int{phase} * kSize;
  }

  FBN_DEVICE bool Has(int item) const { return unsigned(item) < items_; }
  FBN_DEVICE Int Index(int item) const {
    const uint32_t unit = unit_ + item * t_.step;
    const auto planes = t_.per_plane.Divide(unit);
    return start_ + Int{unit} * kSize + planes * gap_;
  }
  FBN_DEVICE Int MaskBit(int item) const { return Index(item); }
  FBN_DEVICE int channel() const { return channel_; }

 private:
  const Tiling& t_;
  int channel_;
  unsigned items_;
  uint32_t unit_;
  Int start_;
  Int gap_;
};

// Channels first, where a plane is no whole number of vectors. The block takes whole rows.
template <class Element, int kSize, class Int>
class ShortPlaneTile {
 public:
  using T = Element;
  static constexpr Layout kLayout = Layout::kShortPlanes;
  static constexpr int kVector = kSize;
  static constexpr int kChannels = kSize;

  FBN_DEVICE ShortPlaneTile(const Problem& p, const Tiling& t, Int slice, int part) : t_(t) {
    const int row = t.per_spread.Divide(threadIdx.x);
    column_ = (threadIdx.x - row * t.spread) * kSize;
    const Int columns = p.channels * p.inner;
    const Int column = slice * t.spread * kSize + column_;
    rows_ = t.UnitsIn(part);
    items_ = row < t.step && column < columns ? t.StepsFor(rows_ - row) : 0;
    stride_ = t.parts * t.step * columns;
    start_ = (part * t.step + row) * columns + column;
  }

  FBN_DEVICE bool Has(int item) const { return unsigned(item) < items_; }
  FBN_DEVICE Int Index(int item) const { return start_ + unsigned(item) * stride_; }
  FBN_DEVICE Int MaskBit(int item) const { return Index(item); }
  FBN_DEVICE int channel(int element) const { return t_.per_plane.Divide(column_ + element); }
  FBN_DEVICE int rows() const { return rows_; }  // The whole block's.

 private:
  const Tiling& t_;
  int column_;  // Within the slice.
  int rows_;
  unsigned items_;
  Int start_;
  Int stride_;
};

FBN_DEVICE int StepsIn(const Tiling& t, int part) { return t.StepsFor(t.UnitsIn(part)); }

template <class Type>
struct Tag {
  using type = Type;
};

// Calls function(Tag<the tiling's tile>). Only the two-pass path has scalars, and only the ring
// short planes.
// Int holds an element's index.
template <class T, class Int, bool kTwoPass, class Function>
cudaError_t WithTile(const Tiling& t, const Function& function) {
  constexpr int kFull = kVectorBytes / sizeof(T);
  const bool planar = t.layout == Layout::kPlanes;
  if constexpr (kTwoPass) {
    if (t.vector == 1) {
      return planar ? function(Tag<PlaneTile<T, 1, Int>>()) : function(Tag<RowTile<T, 1, Int>>());
    }
  } else if (t.layout == Layout::kShortPlanes) {
    return function(Tag<ShortPlaneTile<T, kFull, Int>>());
  }
  if constexpr (sizeof(T) == 2) {
    if (t.vector == 4) return function(Tag<PlaneTile<T, 4, Int>>());
  }
  return planar ? function(Tag<PlaneTile<T, kFull, Int>>())
                : function(Tag<RowTile<T, kFull, Int>>());
}

}  // namespace fbn::cuda
