#include "cc/cuda/common/tiling.h"

#include <algorithm>
#include <numeric>

#include "cc/core/reserve.h"

namespace fbn::cuda {
namespace {

// With one channel, the planes join up.
int64_t PlaneElements(const Problem& p) { return p.channels == 1 ? Elements(p) : p.inner; }

int FullVector(const Problem& p) { return static_cast<int>(kVectorBytes / ElementBytes(p.dtype)); }

int Folds(const Problem& p, int vector) {
  return IsPlanar(p) ? 1 : static_cast<int>(vector / std::gcd(p.channels, vector));
}

// The vectors that a plane reaches into, at most.
int64_t VectorsPerPlane(const Problem& p, int vector) {
  const int64_t plane = PlaneElements(p);
  return CeilDiv<int64_t>(plane + vector - std::gcd(plane, vector), vector);
}

// Whether whole vectors can cover the tensor, wherever its rows or planes end.
bool HasOddVectors(const Problem& p) {
  constexpr int64_t kMaskWordBits = 32;  // No word may have bits of a channel's next plane.
  const int vector = FullVector(p);
  if (Elements(p) % vector != 0) return false;
  if (!IsPlanar(p)) return p.channels * vector <= kMostChunk;
  return p.dtype != FBN_FLOAT64 && p.inner >= int64_t{2} * vector &&
         (p.channels - 1) * p.inner >= kMaskWordBits &&
         p.outer * VectorsPerPlane(p, vector) <= kMostChunk;
}

int64_t MostFolds(const Problem& p) { return HasOddVectors(p) ? Folds(p, FullVector(p)) : 1; }

}  // namespace

int ChooseVector(const Problem& p, uintptr_t alignment) {
  const auto element = static_cast<int>(ElementBytes(p.dtype));
  const int64_t run = IsPlanar(p) ? PlaneElements(p) : p.channels;
  const auto fits = [&](int bytes) { return (alignment | run * element) % bytes == 0; };
  if (fits(kVectorBytes)) return kVectorBytes / element;
  // For planes such as 14 x 14.
  return IsPlanar(p) && element == 2 && fits(8) ? 4 : 1;
}

int ChooseAnyVector(const Problem& p, uintptr_t alignment) {
  const bool fits = HasOddVectors(p) ? alignment % kVectorBytes == 0
                                     : ChooseVector(p, alignment) == FullVector(p);
  return fits ? FullVector(p) : 1;
}

Tiling SliceRows(const Problem& p, int vector, int threads, int64_t most_lanes) {
  Tiling t{};
  t.folds = Folds(p, vector);
  t.columns = p.channels * t.folds;
  const int64_t vectors = t.columns / vector;
  const int64_t slices = CeilDiv(vectors, most_lanes);
  t.vector = vector;
  t.spread =
      static_cast<int>(slices == 1 ? vectors : RoundUp<int64_t>(CeilDiv(vectors, slices), 2));
  t.width = t.spread * vector;
  t.rows_per_warp = kWarp / t.spread;
  t.step = t.rows_per_warp * threads / kWarp;
  t.slices = CeilDiv<int64_t>(t.columns, t.width);
  t.units = p.outer / t.folds;
  t.fills_mask_bytes = vector >= 4 && t.columns % 8 == 0;
  return t;
}

Tiling SlicePlanes(const Problem& p, int vector, int threads, int warps_per_channel) {
  Tiling t{};
  t.layout = Layout::kPlanes;
  t.vector = vector;
  t.spread = warps_per_channel;
  t.width = threads / kWarp / warps_per_channel;
  t.step = kWarp * warps_per_channel;
  t.slices = CeilDiv<int64_t>(p.channels, t.width);
  t.folds = 1;
  t.columns = p.channels;
  t.is_ragged = PlaneElements(p) % vector != 0;
  t.units = t.is_ragged ? p.outer * VectorsPerPlane(p, vector) : ValuesPerChannel(p) / vector;
  t.plane_units = static_cast<uint32_t>(std::min(VectorsPerPlane(p, vector), kMostChunk));
  t.per_plane = Divisor::Of(t.plane_units);
  t.fills_mask_bytes = vector >= 4 && PlaneElements(p) % 8 == 0;
  return t;
}

Tiling SliceShortPlanes(const Problem& p, int vector, int threads, int width) {
  Tiling t{};
  t.layout = Layout::kShortPlanes;
  t.vector = vector;
  t.spread = static_cast<int>(width * p.inner / vector);
  t.width = width;
  t.folds = 1;
  t.columns = p.channels;
  t.step = threads / t.spread;
  t.slices = CeilDiv<int64_t>(p.channels, width);
  t.units = p.outer;
  t.per_plane = Divisor::Of(p.inner);
  t.fills_mask_bytes = true;
  return t;
}

Tiling Split(Tiling t, int64_t parts) {
  const int64_t steps = CeilDiv<int64_t>(t.units, t.step);
  const int64_t most_steps =
      std::min(CeilDiv(steps, std::max<int64_t>(parts, 1)), kMostChunk / t.step);
  t.chunk = static_cast<int>(most_steps * t.step);
  t.parts = static_cast<int>(CeilDiv(steps, most_steps));
  if (t.layout == Layout::kPlanes) {
    t.first_short = t.parts;
    t.missing = static_cast<int>(t.parts * int64_t{t.chunk} - t.units);
  } else {
    t.first_short = static_cast<int>((steps - 1) % t.parts + 1);
    t.missing = static_cast<int>(steps * t.step - t.units);
  }
  t.final_part = t.first_short - 1;
  t.per_spread = Divisor::Of(t.spread);
  t.per_step = Divisor::Of(t.step);
  return t;
}

int64_t MostParts(const Problem& p, int64_t samples) {
  constexpr int64_t kTableBytes = 8 << 20;
  // With a table for each sample, short parts would make them as large as the tensor.
  const int64_t least_values = IsGrouped(p) ? 256 : kRingThreads / kWarp;
  const int64_t values = ValuesPerChannel(p);
  const int64_t columns = std::max<int64_t>(samples, 1) * p.channels * MostFolds(p);
  const int64_t affordable = kTableBytes / (3 * int64_t{sizeof(double)}) / columns;
  return std::max(
      {std::min({CeilDiv(values, least_values * MostFolds(p)), int64_t{512}, affordable}),
       CeilDiv(values, kMostChunk / 2), int64_t{1}});
}

int64_t MostTableRows(const Problem& p, int64_t samples) {
  return MostParts(p, samples) * MostFolds(p);
}

}  // namespace fbn::cuda
