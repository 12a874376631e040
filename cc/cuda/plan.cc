#include "cc/cuda/plan.h"

#include <algorithm>

#include "cc/core/reserve.h"

namespace fbn::cuda {
namespace {

// Keeps the index of a unit within its part below 2^31.
constexpr int64_t kMostChunk = int64_t{1} << 30;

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

Tiling SliceRows(const Problem& p, int vector) {
  // 128 bytes of a row: half of that measured 19% slower.
  const int64_t most_lanes = vector == 1 ? kWarp : 8;
  const int64_t vectors = p.channels / vector;
  const int64_t slices = CeilDiv(vectors, most_lanes);
  Tiling t{};
  t.vector = vector;
  t.spread =
      static_cast<int>(slices == 1 ? vectors : RoundUp<int64_t>(CeilDiv(vectors, slices), 2));
  t.width = t.spread * vector;
  t.step = kWarp / t.spread * kWarps;
  t.slices = CeilDiv<int64_t>(p.channels, t.width);
  t.units = p.outer;
  t.fills_mask_bytes = vector >= 4 && p.channels % 8 == 0;
  return t;
}

Tiling SlicePlanes(const Problem& p, int vector, int warps_per_channel) {
  Tiling t{};
  t.planar = true;
  t.vector = vector;
  t.spread = warps_per_channel;
  t.width = kWarps / warps_per_channel;
  t.step = kWarp * warps_per_channel;
  t.slices = CeilDiv<int64_t>(p.channels, t.width);
  t.units = ValuesPerChannel(p) / vector;
  t.plane_units = static_cast<uint32_t>(std::min(PlaneElements(p) / vector, kMostChunk));
  t.per_plane = Divisor::Of(t.plane_units);
  t.fills_mask_bytes = vector >= 4 && PlaneElements(p) % 8 == 0;
  return t;
}

// Into at most `parts`, none of them empty.
Tiling Split(Tiling t, int64_t parts) {
  const int64_t steps = CeilDiv<int64_t>(t.units, t.step);
  const int64_t most_steps =
      std::min(CeilDiv(steps, std::max<int64_t>(parts, 1)), kMostChunk / t.step);
  t.chunk = static_cast<int>(most_steps * t.step);
  t.parts = static_cast<int>(CeilDiv(steps, most_steps));
  if (t.planar) {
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

Tiling Slice(const Problem& p, uintptr_t alignment) {
  const int vector = ChooseVector(p, alignment);
  if (!IsPlanar(p)) return SliceRows(p, vector);
  constexpr int kLeastSteps = 16;
  int warps = kWarps;
  while (warps > 1 && kWarps / warps < p.channels &&
         ValuesPerChannel(p) / vector < int64_t{kLeastSteps} * kWarp * warps) {
    warps /= 2;
  }
  return SlicePlanes(p, vector, warps);
}

// Estimates time, in steps of moving one 16-byte item per thread on every multiprocessor.
class RingModel {
 public:
  RingModel(const Problem& p, bool backward, int vector, const Device& device)
      : shape_(RingShapeFor(backward, p.has_side_input)),
        device_(device),
        item_bytes_(vector * static_cast<int>(ElementBytes(p.dtype))),
        transfers_(shape_.inputs + 1 + p.has_side_input),
        side_bytes_(shape_.side_slots * kThreads * item_bytes_),
        slots_(std::min(shape_.slots, (device.shared_bytes - shape_.scratch_bytes - side_bytes_) /
                                          shape_.SlotBytes(item_bytes_))) {}

  bool fits() const { return slots_ >= shape_.depth; }

  RingPlan Plan(const Tiling& t, int groups) const {
    const double bytes_per_step = 1.0 * groups * t.parts * kThreads * item_bytes_ * shape_.inputs;
    return {t,
            groups,
            slots_,
            static_cast<int>(kL2Share * device_.l2_bytes / bytes_per_step),
            slots_ * shape_.SlotBytes(item_bytes_) + side_bytes_,
            t.parts > kMostPartsMergedByAll};
  }

  double Cost(const RingPlan& plan) const {
    const Tiling& t = plan.tiling;
    const auto steps = static_cast<double>(t.StepsFor(t.chunk));
    const double reread = std::max(0.0, steps - slots_ - shape_.registers);
    const double from_l2 = std::min<double>(reread, plan.l2_items);
    const double moved =
        steps * transfers_ + (reread - from_l2 * (1 - kL2ReadCost)) * shape_.inputs;
    const double busy = 1.0 * plan.groups * t.parts / device_.multiprocessors;
    const double exchange = kExchangeCost + kCostPerPart * t.parts * t.width / kMostWidth;
    const auto rounds = static_cast<double>(CeilDiv<int64_t>(t.slices, plan.groups));
    return rounds *
           (moved * item_bytes_ / kVectorBytes * std::max(busy, kSaturatingShare) + exchange);
  }

 private:
  // Measured on an H100, where the time is flat within 1% around each.
  static constexpr double kL2Share = 0.45;  // Data read across its two halves is held in both.
  static constexpr double kL2ReadCost = 0.3;
  static constexpr double kExchangeCost = 7;
  static constexpr double kCostPerPart = 0.03;
  static constexpr double kSaturatingShare = 0.9;  // Of the multiprocessors.
  static constexpr int kMostPartsMergedByAll = 16;

  RingShape shape_;
  const Device& device_;
  int item_bytes_;
  int transfers_;
  int side_bytes_;
  int slots_;
};

}  // namespace

int64_t MostParts(const Problem& p) {
  constexpr int64_t kTableBytes = 8 << 20;
  const int64_t values = ValuesPerChannel(p);
  const int64_t affordable = kTableBytes / (3 * int64_t{sizeof(double)} * p.channels);
  return std::max({std::min({CeilDiv<int64_t>(values, kWarps), int64_t{512}, affordable}),
                   CeilDiv(values, kMostChunk / 2), int64_t{1}});
}

Tiling PlanSums(const Problem& p, uintptr_t alignment, const Device& device) {
  const Tiling t = Slice(p, alignment);
  return Split(t, std::min(int64_t{2} * device.multiprocessors / t.slices, MostParts(p)));
}

Tiling PlanElementwise(const Problem& p, uintptr_t alignment, const Device& device) {
  constexpr int64_t kStepsPerBlock = 12;
  constexpr int64_t kMostGridHeight = 65535;
  const Tiling t = Slice(p, alignment);
  const int64_t wave = int64_t{2} * device.multiprocessors;
  const int64_t blocks = CeilDiv(CeilDiv<int64_t>(t.units, t.step) * t.slices, kStepsPerBlock);
  return Split(t, std::min(RoundUp(blocks, wave) / t.slices, kMostGridHeight));
}

std::optional<RingPlan> PlanRing(const Problem& p, bool backward, uintptr_t alignment,
                                 const Device& device) {
  const int vector = ChooseVector(p, alignment);
  const RingModel model(p, backward, vector, device);
  const bool unmasked_side = backward && p.has_side_input && !KeepsMask(p);
  if (!device.runs_ring || !model.fits() || !p.training || vector < 4 || unmasked_side ||
      ValuesPerChannel(p) > kMostChunk || p.channels > kMostChunk || Elements(p) > UINT32_MAX) {
    return std::nullopt;
  }

  std::optional<RingPlan> best;
  const auto consider = [&](const Tiling& t) {
    // Slices that share cache lines must run together, or memory delivers those lines twice.
    const bool separable = t.planar || (t.spread == 8 && p.channels % t.width == 0);
    const int64_t fewest = CeilDiv<int64_t>(t.slices, device.multiprocessors);
    const int64_t most = separable ? std::min(t.slices, fewest + 31) : fewest;
    for (int64_t rounds = fewest; rounds <= most; ++rounds) {
      const auto groups = static_cast<int>(CeilDiv(t.slices, rounds));
      const int64_t parts = std::min<int64_t>(device.multiprocessors / groups, MostParts(p));
      const RingPlan plan = model.Plan(Split(t, parts), groups);
      if (!best || model.Cost(plan) < model.Cost(*best)) best = plan;
    }
  };
  if (IsPlanar(p)) {
    for (int warps = kWarps; warps >= 1; warps /= 2) consider(SlicePlanes(p, vector, warps));
  } else {
    consider(SliceRows(p, vector));
  }
  return best;
}

}  // namespace fbn::cuda
