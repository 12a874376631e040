#include "cc/cuda/ring_plan.h"

#include <algorithm>

namespace fbn::cuda {
namespace {

// Estimates time. Its unit is moving one pair of 16-byte items per thread on every multiprocessor.
class RingModel {
 public:
  RingModel(const Problem& p, bool backward, int vector, const Device& device)
      : shape_(RingShapeFor(backward, RingAdds(p, backward))),
        device_(device),
        item_bytes_(vector * static_cast<int>(ElementBytes(p.dtype))),
        transfers_(shape_.inputs + 1 + p.has_side_input),
        slot_bytes_(shape_.SlotBytes(item_bytes_)),
        slots_(std::min(shape_.slots, (device.shared_bytes - kRingScratchBytes) / slot_bytes_ -
                                          shape_.side_slots)) {}

  bool fits() const { return slots_ >= std::max(shape_.depth, shape_.second_depth); }

  // The pairs that do not fit on chip.
  int Reread(const Tiling& t) const {
    return std::max(Pairs(t) - slots_ - std::min(shape_.registers, slots_ - shape_.depth), 0);
  }

  RingPlan Plan(const Tiling& t, int groups) const {
    RingPlan plan{t, groups, slots_};
    plan.shared_bytes = (slots_ + shape_.side_slots) * slot_bytes_;
    plan.launches_early = device_.launches_early;
    const int in_l2 = PairsInL2(plan);
    plan.streams = Reread(t) > 4 * in_l2;
    plan.l2_pairs = plan.streams ? Pairs(t) : in_l2;
    // A prefetch would only evict what is to be read again.
    const bool l2_is_full = Reread(t) > in_l2 && shape_.side_slots == 0;
    plan.prefetched = l2_is_full ? 0 : kPrefetched / shape_.inputs;

    int mergers = kRingThreads / kMostWidth;
    while (t.parts > 1 && mergers < kWarp && 2 * mergers * t.width <= kRingThreads) mergers *= 2;
    plan.delegates = t.parts > kMostMessagesPerMerger * mergers;
    plan.log_mergers = __builtin_ctz(plan.delegates ? kWarp : mergers);
    return plan;
  }

  double Cost(const RingPlan& plan) const {
    const Tiling& t = plan.tiling;
    const int from_l2 = std::min(Reread(t), PairsInL2(plan));
    const double reread = Reread(t) - from_l2 * (1 - kL2ReadCost);
    const double moved = 1.0 * t.StepsFor(t.chunk) / kPair * transfers_ + reread * shape_.inputs;
    const double busy = 1.0 * plan.groups * t.parts / device_.multiprocessors;
    const double memory =
        moved * ShareOfThreads(t) * item_bytes_ / kVectorBytes * std::max(busy, kSaturatingShare);
    const auto rounds = static_cast<double>(CeilDiv<int64_t>(t.slices, plan.groups));
    return rounds * (memory * Slowness(plan, Reread(t) > from_l2) + ExchangeCost(plan));
  }

 private:
  // Measured on an H100, where the time is flat within 1% around each.
  static constexpr double kL2Share = 0.45;  // Data read across its two halves is held in both.
  static constexpr double kL2ReadCost = 0.3;
  static constexpr double kSaturatingShare = 0.9;  // Of the multiprocessors.
  static constexpr int kPrefetched = 8;

  static int Pairs(const Tiling& t) { return CeilDiv(t.StepsFor(t.chunk), kPair); }

  int PairsInL2(const RingPlan& plan) const {
    const double threads = 1.0 * plan.groups * plan.tiling.parts * kRingThreads;
    return static_cast<int>(kL2Share * device_.l2_bytes /
                            (threads * kPair * item_bytes_ * shape_.inputs));
  }

  // Rows of short planes leave threads idle, and three quarters of them still keep memory busy.
  static double ShareOfThreads(const Tiling& t) {
    if (t.layout != Layout::kShortPlanes) return 1;
    return std::max(1.0 * t.spread * t.step / kRingThreads, 0.75);
  }

  // Of memory, which is fastest in long, aligned runs.
  static double Slowness(const RingPlan& plan, bool is_long) {
    const Tiling& t = plan.tiling;
    if (t.layout == Layout::kPlanes) return t.fills_mask_bytes ? 1 : 1.15;
    if (t.layout == Layout::kShortPlanes)
      return t.spread % 4 == 0 ? 1 : (t.spread % 2 ? 1.15 : 1.04);
    if (t.slices == 1 || t.spread > kLineLanes) return 1;
    if (t.spread > kLineLanes / 2) return plan.groups == 1 ? 1.04 : 1.02;
    // Blocks that share cache lines must stay in step, and over a long slice they do not.
    return is_long || t.spread <= kLineLanes / 4 ? 1.22 : 1.035;
  }

  static double ExchangeCost(const RingPlan& plan) {
    if (plan.tiling.parts == 1) return 3;
    const int messages = CeilDiv(plan.tiling.parts, 1 << plan.log_mergers);
    return (plan.delegates ? 9.5 : 7) + 0.5 * messages;
  }

  RingShape shape_;
  const Device& device_;
  int item_bytes_;
  int transfers_;
  int slot_bytes_;
  int slots_;
};

}  // namespace

std::optional<RingPlan> PlanRing(const Problem& p, bool backward, uintptr_t alignment,
                                 const Device& device) {
  if (!device.runs_ring || !p.training || p.dtype == FBN_FLOAT64 ||
      (backward && RereadsSideInput(p)) || ValuesPerChannel(p) > kMostChunk ||
      p.channels > kMostChunk || Elements(p) > UINT32_MAX) {
    return std::nullopt;
  }

  const int64_t most_parts = std::min<int64_t>(MostParts(p), kWarp * kMostMessagesPerMerger);
  std::optional<RingPlan> best;
  double least_cost = 0;
  for (const Tiling& t : RingSlicings(p, alignment)) {
    const RingModel model(p, backward, t.vector, device);
    if (!model.fits()) continue;
    // Slices that share most cache lines must run together, or memory delivers those lines twice.
    const bool separable =
        t.layout != Layout::kRows || (t.spread % kLineLanes == 0 && p.channels % t.width == 0);
    const int64_t fewest = CeilDiv<int64_t>(t.slices, device.multiprocessors);
    const int64_t most = separable ? std::min(t.slices, fewest + 31) : fewest;
    for (int64_t rounds = fewest; rounds <= most; ++rounds) {
      const auto groups = static_cast<int>(CeilDiv(t.slices, rounds));
      const int64_t parts = std::min<int64_t>(device.multiprocessors / groups, most_parts);
      const RingPlan plan = model.Plan(Split(t, parts), groups);
      const double cost = model.Cost(plan);
      if (!best || cost < least_cost) best = plan, least_cost = cost;
      // Once all fits on chip, further rounds mostly add exchanges.
      if (model.Reread(plan.tiling) == 0 && cost > least_cost) break;
    }
  }
  return best;
}

}  // namespace fbn::cuda
