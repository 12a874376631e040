#include "cc/cuda/two_pass/plan.h"

#include <algorithm>

#include "cc/core/pooling.h"
#include "cc/core/samples.h"

namespace fbn::cuda {
namespace {

constexpr int64_t kMostGridHeight = 65535;

Tiling Slice(const Problem& p, uintptr_t alignment) {
  const int vector = ChooseAnyVector(p, alignment);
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

// Whether each part ends by summing the gradient of the input's bias, into a Partial.
bool SumsBiasGradient(const Problem& p, bool backward) { return backward && ActivatesInput(p); }

int64_t MostWritingParts(const Problem& p, bool backward) {
  return SumsBiasGradient(p, backward) ? MostParts(p) : kMostGridHeight;
}

// Into parts of at least `least_steps`, until there are this many warps for each multiprocessor.
Tiling SplitSample(const Problem& p, uintptr_t alignment, const Device& device, int64_t least_steps,
                   int64_t warps, int64_t most_parts) {
  const Problem one = OneSample(p);
  const int vector = ChooseVector(one, alignment);
  const Tiling t = IsPlanar(one) ? SlicePlanes(one, vector, kWarp, 1)
                                 : SliceRows(one, vector, kWarp, vector == 1 ? kWarp : kLineLanes);
  return Split(t, std::min({t.units / t.step / least_steps,
                            warps * device.multiprocessors / (p.samples * t.slices), most_parts}));
}

int64_t Wave(bool backward, const Device& device) {
  return int64_t{TwoPassBlocks(backward)} * device.multiprocessors;
}

}  // namespace

Tiling PlanSums(const Problem& p, int64_t samples, bool backward, uintptr_t alignment,
                const Device& device) {
  const Tiling t = Slice(p, alignment);
  return Split(t, std::min(Wave(backward, device) / (samples * t.slices), MostParts(p, samples)));
}

Tiling PlanElementwise(const Problem& p, int64_t samples, bool backward, uintptr_t alignment,
                       const Device& device) {
  const Tiling t = Slice(p, alignment);
  const int64_t wave = int64_t{2} * device.multiprocessors;
  const int64_t steps = CeilDiv<int64_t>(t.units, t.step) * samples * t.slices;
  // Memory likes short blocks, which keep its accesses close together. Each has a start to pay for,
  // and in backward no second block on the multiprocessor to hide it.
  const int64_t blocks = CeilDiv<int64_t>(steps, backward ? 12 : (steps > 16 * wave ? 4 : 8));
  // After sums, one wave meets what they left in the cache. A bias' gradient gives each block an
  // end to pay for too.
  const bool is_one_wave = backward && (p.training || ActivatesInput(p));
  const int64_t wanted = is_one_wave ? Wave(backward, device) : RoundUp(blocks, wave);
  return Split(t, std::min(wanted / (samples * t.slices), MostWritingParts(p, backward)));
}

Tiling PlanPooled(const Problem& p, bool backward, uintptr_t alignment, const Device& device) {
  const Pooling& w = p.pooling;
  const Problem rows = backward ? Resized(p, CellsDown(w), CellsAcross(w)) : WinnersProblem(p);
  const int vector = w.channels_first || p.channels == 1 ? 1 : ChooseVector(p, alignment);
  const Tiling t = w.channels_first
                       ? SlicePlanes(rows, 1, kPoolingThreads, kPoolingThreads / kWarp)
                       : SliceRows(rows, vector, kPoolingThreads, vector == 1 ? kWarp : kLineLanes);
  // One wave, which sweeps through memory together: windows that overlap then meet in the cache.
  const int64_t wave = int64_t{PoolingBlocks(vector)} * device.multiprocessors;
  return Split(t, std::min(wave / t.slices, MostWritingParts(p, backward)));
}

// On an H200, the times are flat within a few percent around these numbers.
Tiling PlanSampleSums(const Problem& p, uintptr_t alignment, const Device& device) {
  return SplitSample(p, alignment, device, 48, 16, MostSampleParts(p));
}

Tiling PlanGated(const Problem& p, uintptr_t alignment, const Device& device) {
  return SplitSample(p, alignment, device, 24, 64, kMostGridHeight);
}

}  // namespace fbn::cuda
