#include "cc/cuda/plan.h"

#include <algorithm>

#include "cc/core/reserve.h"

namespace fbn::cuda {
namespace {

bool IsPlanar(const Problem& p) { return p.inner > 1 || p.channels == 1; }

// With one channel, the planes join up.
int64_t PlaneElements(const Problem& p) { return p.channels == 1 ? Elements(p) : p.inner; }

int ChooseVector(const Problem& p, uintptr_t alignment) {
  const auto element = static_cast<int>(ElementBytes(p.dtype));
  const int64_t run = IsPlanar(p) ? PlaneElements(p) : p.channels;
  const auto fits = [&](int bytes) { return (alignment | run * element) % bytes == 0; };
  if (fits(kVectorBytes)) return kVectorBytes / element;
  // For planes such as 14 x 14.
  return IsPlanar(p) && element == 2 && fits(8) ? 4 : 1;
}

Tiling SliceRows(const Problem& p, int vector, int threads, int64_t most_lanes) {
  const int64_t vectors = p.channels / vector;
  const int64_t slices = CeilDiv(vectors, most_lanes);
  Tiling t{};
  t.vector = vector;
  t.spread =
      static_cast<int>(slices == 1 ? vectors : RoundUp<int64_t>(CeilDiv(vectors, slices), 2));
  t.width = t.spread * vector;
  t.rows_per_warp = kWarp / t.spread;
  t.step = t.rows_per_warp * threads / kWarp;
  t.slices = CeilDiv<int64_t>(p.channels, t.width);
  t.units = p.outer;
  t.fills_mask_bytes = vector >= 4 && p.channels % 8 == 0;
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
  t.units = ValuesPerChannel(p) / vector;
  t.plane_units = static_cast<uint32_t>(std::min(PlaneElements(p) / vector, kMostChunk));
  t.per_plane = Divisor::Of(t.plane_units);
  t.fills_mask_bytes = vector >= 4 && PlaneElements(p) % 8 == 0;
  return t;
}

// `width` planes are a whole number of mask bytes.
Tiling SliceShortPlanes(const Problem& p, int vector, int width) {
  Tiling t{};
  t.layout = Layout::kShortPlanes;
  t.vector = vector;
  t.spread = static_cast<int>(width * p.inner / vector);
  t.width = width;
  t.step = kRingThreads / t.spread;
  t.slices = CeilDiv<int64_t>(p.channels, width);
  t.units = p.outer;
  t.per_plane = Divisor::Of(p.inner);
  t.fills_mask_bytes = true;
  return t;
}

Tiling Slice(const Problem& p, uintptr_t alignment) {
  const int vector = ChooseVector(p, alignment);
  if (!IsPlanar(p)) return SliceRows(p, vector, kTwoPassThreads, vector == 1 ? kWarp : kLineLanes);
  constexpr int kWarps = kTwoPassThreads / kWarp;
  constexpr int kLeastSteps = 16;
  int warps = kWarps;
  while (warps > 1 && kWarps / warps < p.channels &&
         ValuesPerChannel(p) / vector < int64_t{kLeastSteps} * kWarp * warps) {
    warps /= 2;
  }
  return SlicePlanes(p, vector, kTwoPassThreads, warps);
}

}  // namespace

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

int64_t MostParts(const Problem& p) {
  constexpr int64_t kTableBytes = 8 << 20;
  const int64_t values = ValuesPerChannel(p);
  const int64_t affordable = kTableBytes / (3 * int64_t{sizeof(double)} * p.channels);
  return std::max(
      {std::min({CeilDiv<int64_t>(values, kRingThreads / kWarp), int64_t{512}, affordable}),
       CeilDiv(values, kMostChunk / 2), int64_t{1}});
}

Tiling PlanSums(const Problem& p, uintptr_t alignment, const Device& device) {
  const Tiling t = Slice(p, alignment);
  return Split(t, std::min(int64_t{2} * device.multiprocessors / t.slices, MostParts(p)));
}

Tiling PlanElementwise(const Problem& p, bool backward, uintptr_t alignment, const Device& device) {
  constexpr int64_t kMostGridHeight = 65535;
  const Tiling t = Slice(p, alignment);
  const int64_t wave = int64_t{2} * device.multiprocessors;
  const int64_t steps = CeilDiv<int64_t>(t.units, t.step) * t.slices;
  // Memory likes short blocks, which keep its accesses close together. Each has a start to pay for,
  // and in backward no second block on the multiprocessor to hide it.
  const int64_t blocks = CeilDiv<int64_t>(steps, backward ? 12 : (steps > 16 * wave ? 4 : 8));
  return Split(t, std::min(RoundUp(blocks, wave) / t.slices, kMostGridHeight));
}

std::vector<Tiling> RingSlicings(const Problem& p, uintptr_t alignment) {
  std::vector<Tiling> slicings;
  const int vector = ChooseVector(p, alignment);
  if (vector > 1 && IsPlanar(p)) {
    for (int warps = kRingThreads / kWarp; warps >= 1; warps /= 2) {
      slicings.push_back(SlicePlanes(p, vector, kRingThreads, warps));
    }
  } else if (vector > 1) {
    for (int lanes = kMostWidth / vector; lanes >= 2; lanes /= 2) {
      slicings.push_back(SliceRows(p, vector, kRingThreads, lanes));
    }
  }
  const auto full = static_cast<int>(kVectorBytes / ElementBytes(p.dtype));
  if (p.inner >= full && p.inner % 8 != 0 && p.channels * p.inner % 8 == 0 &&
      alignment % kVectorBytes == 0) {
    const int64_t most = std::min<int64_t>(kMostWidth, int64_t{kRingThreads} * full / p.inner);
    for (int width = 2; width <= most; width += 2) {
      if (width * p.inner % 8 == 0) slicings.push_back(SliceShortPlanes(p, full, width));
    }
  }
  return slicings;
}

}  // namespace fbn::cuda
