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
  static constexpr bool kIsRagged = false;
  static constexpr int kChannels = kSize;  // Per item.

  FBN_DEVICE RowTile(const Problem& p, const Tiling& t, Int slice, int part) {
    const int lane = threadIdx.x % kWarp;
    const int row_in_warp = t.per_spread.Divide(lane);
    const int row = threadIdx.x / kWarp * t.rows_per_warp + row_in_warp;
    const int rows = t.UnitsIn(part);
    const Int first_row = part * t.step + row;
    channel_ = (lane - row_in_warp * t.spread) * kSize;
    const Int channel = slice * t.width + channel_;
    const bool active = row_in_warp < t.rows_per_warp && channel < t.columns;
    items_ = active ? t.StepsFor(rows - row) : 0;
    first_row_ = first_row;
    row_stride_ = t.parts * t.step;
    stride_ = t.parts * t.step * t.columns;
    start_ = first_row * t.columns + channel;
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
  static constexpr bool kIsRagged = false;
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

// As PlaneTile, where a plane is no whole number of vectors. Its items are the aligned vectors that
// it reaches into, and the first and the last also hold elements of other channels.
template <class Element, int kSize, class Int>
class RaggedPlaneTile {
 public:
  using T = Element;
  static constexpr Layout kLayout = Layout::kPlanes;
  static constexpr int kVector = kSize;
  static constexpr bool kIsRagged = true;
  static constexpr int kChannels = 1;

  FBN_DEVICE RaggedPlaneTile(const Problem& p, const Tiling& t, Int slice, int part)
      : t_(t), inner_(p.inner), sample_(p.channels * p.inner) {
    const int unit = threadIdx.x & (t.step - 1);
    channel_ = t.per_step.Divide(threadIdx.x);
    const Int channel = slice * t.width + channel_;
    items_ = channel < p.channels ? t.StepsFor(t.UnitsIn(part) - unit) : 0;
    unit_ = part * t.chunk + unit;
    start_ = channel * inner_;
  }

  FBN_DEVICE bool Has(int item) const { return unsigned(item) < items_; }
  // A plane that needs a vector fewer than others has its last one twice, and then owns none of it.
  FBN_DEVICE Int Index(int item) const {
    const auto [begin, unit] = Find(item);
    return min(begin + Int{unit} * kSize, begin + inner_ - 1) & ~Int{kSize - 1};
  }
  // A bit for each element that is the channel's.
  FBN_DEVICE unsigned Owned(int item) const {
    const auto [begin, unit] = Find(item);
    const int head = begin & (kSize - 1);
    const Int end = inner_ + head, before = Int{unit} * kSize;
    const int count = min(end - min(before, end), Int{kSize});
    return ((1U << count) - 1) & (~0U << (unit == 0 ? head : 0));
  }
  FBN_DEVICE Int MaskBit(int item) const { return Index(item); }
  FBN_DEVICE int channel() const { return channel_; }

 private:
  struct InPlane {
    Int begin;  // The plane's first element.
    uint32_t unit;
  };

  FBN_DEVICE InPlane Find(int item) const {
    const uint32_t unit = unit_ + item * t_.step;
    const uint32_t plane = t_.per_plane.Divide(unit);
    return {start_ + plane * sample_, unit - plane * t_.plane_units};
  }

  const Tiling& t_;
  Int inner_;
  Int sample_;
  int channel_;
  unsigned items_;
  uint32_t unit_;
  Int start_;
};

template <class Tile>
inline constexpr unsigned kWholeItem = (1U << Tile::kVector) - 1;

template <class Tile>
FBN_DEVICE unsigned Owned(const Tile& tile, int item) {
  if constexpr (Tile::kIsRagged) return tile.Owned(item);
  return kWholeItem<Tile>;
}

// Channels first, where planes are short and no whole number of vectors. The block takes whole
// rows.
template <class Element, int kSize, class Int>
class ShortPlaneTile {
 public:
  using T = Element;
  static constexpr Layout kLayout = Layout::kShortPlanes;
  static constexpr int kVector = kSize;
  static constexpr bool kIsRagged = false;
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

// The tiles that a kernel has, beside rows and planes of full vectors.
enum TileKinds : unsigned { kScalars = 1, kHalfVectors = 2, kShortPlanes = 4, kRaggedPlanes = 8 };

// Calls function(Tag<the tiling's tile>). Int holds an element's index.
template <class T, class Int, unsigned kKinds, class Function>
cudaError_t WithTile(const Tiling& t, const Function& function) {
  constexpr int kFull = kVectorBytes / sizeof(T);
  const bool planar = t.layout == Layout::kPlanes;
  if constexpr (kKinds & kScalars) {
    if (t.vector == 1) {
      return planar ? function(Tag<PlaneTile<T, 1, Int>>()) : function(Tag<RowTile<T, 1, Int>>());
    }
  }
  if constexpr (kKinds & kShortPlanes) {
    if (t.layout == Layout::kShortPlanes) return function(Tag<ShortPlaneTile<T, kFull, Int>>());
  }
  if constexpr ((kKinds & kRaggedPlanes) && sizeof(T) < 8) {
    if (t.is_ragged) return function(Tag<RaggedPlaneTile<T, kFull, Int>>());
  }
  if constexpr ((kKinds & kHalfVectors) && sizeof(T) == 2) {
    if (t.vector == 4) return function(Tag<PlaneTile<T, 4, Int>>());
  }
  return planar ? function(Tag<PlaneTile<T, kFull, Int>>())
                : function(Tag<RowTile<T, kFull, Int>>());
}

}  // namespace fbn::cuda
