#include "cc/cuda/ring/plan.h"

#include <algorithm>

namespace fbn::cuda {
namespace {

// The cost model's constants were measured on an H100, where the time is flat within 1% around
// each.

// Of L2, what can hold data to read again. Data read across its two halves is held in both.
constexpr double kL2Share = 0.45;
// Of a read from memory.
constexpr double kL2ReadCost = 0.3;
// This share of the multiprocessors already keeps memory busy, and so does this share of a block's
// threads, which rows of short planes can leave idle.
constexpr double kSaturatingShare = 0.9;
constexpr double kSaturatingThreads = 0.75;
// Pairs that memory delivers in the time of one exchange.
constexpr int kPrefetched = 8;
// Cache hints slow memory by 2%. They pay only if L2 holds one part in this many of what is reread.
constexpr int kLeastHintedPart = 4;

// How much slower memory is than in long, aligned runs:
constexpr double kSplitSectors = 1.15;  // where runs end inside a sector, or mask bytes are shared;
constexpr double kSplitLines = 1.04;    // where they end inside a cache line;
constexpr double kOneLineRuns = 1.04;   // where each row of the only slice in flight is one line;
constexpr double kAdjacentLines = 1.02;   // the same, with other slices reading the lines between;
constexpr double kSharedLines = 1.035;    // where two blocks share each line, and stay in step;
constexpr double kRefetchedLines = 1.22;  // where blocks that share lines drift apart.

// An exchange, in the model's unit: within one block, among blocks that each add up all messages,
// and among blocks that delegate that. Each message that a thread must wait for adds to it.
constexpr double kBlockExchange = 3;
constexpr double kDirectExchange = 7;
constexpr double kDelegatedExchange = 9.5;
constexpr double kPerMessage = 0.5;

// Beyond the fewest. It bounds the search, and each round costs an exchange.
constexpr int kMostExtraRounds = 31;

// Estimates time. Its unit is moving one pair of 16-byte items per thread on every multiprocessor.
class RingModel {
 public:
  RingModel(const Problem& p, bool backward, int vector, const Device& device)
      : shape_(RingShapeFor(backward, RingExtraFor(p, backward))),
        device_(device),
        item_bytes_(vector * static_cast<int>(ElementBytes(p.dtype))),
        transfers_(shape_.inputs + 1 + (backward ? AddsBefore(p) : p.has_side_input)),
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
    const int in_l2 = PairsInL2(plan);
    plan.streams = Reread(t) > kLeastHintedPart * in_l2;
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
  static int Pairs(const Tiling& t) { return CeilDiv(t.StepsFor(t.chunk), kPair); }

  int PairsInL2(const RingPlan& plan) const {
    const double threads = 1.0 * plan.groups * plan.tiling.parts * kRingThreads;
    return static_cast<int>(kL2Share * device_.l2_bytes /
                            (threads * kPair * item_bytes_ * shape_.inputs));
  }

  static double ShareOfThreads(const Tiling& t) {
    if (t.layout != Layout::kShortPlanes) return 1;
    return std::max(1.0 * t.spread * t.step / kRingThreads, kSaturatingThreads);
  }

  static double Slowness(const RingPlan& plan, bool is_long) {
    const Tiling& t = plan.tiling;
    if (t.layout == Layout::kPlanes) return t.fills_mask_bytes ? 1 : kSplitSectors;
    if (t.layout == Layout::kShortPlanes) {
      if (t.spread % 4 == 0) return 1;
      return t.spread % 2 == 0 ? kSplitLines : kSplitSectors;
    }
    if (t.slices == 1 || t.spread > kLineLanes) return 1;
    if (t.spread > kLineLanes / 2) return plan.groups == 1 ? kOneLineRuns : kAdjacentLines;
    return is_long || t.spread <= kLineLanes / 4 ? kRefetchedLines : kSharedLines;
  }

  static double ExchangeCost(const RingPlan& plan) {
    if (plan.tiling.parts == 1) return kBlockExchange;
    const int messages = CeilDiv(plan.tiling.parts, 1 << plan.log_mergers);
    return (plan.delegates ? kDelegatedExchange : kDirectExchange) + kPerMessage * messages;
  }

  RingShape shape_;
  const Device& device_;
  int item_bytes_;
  int transfers_;
  int slot_bytes_;
  int slots_;
};

// Calls function(tiling) for each way to slice the tensor. The ring needs whole vectors.
template <class Function>
void ForEachSlicing(const Problem& p, uintptr_t alignment, const Function& function) {
  const int vector = ChooseVector(p, alignment);
  if (vector > 1 && IsPlanar(p)) {
    for (int warps = kRingThreads / kWarp; warps >= 1; warps /= 2) {
      function(SlicePlanes(p, vector, kRingThreads, warps));
    }
  } else if (vector > 1) {
    for (int lanes = kMostWidth / vector; lanes >= 2; lanes /= 2) {
      function(SliceRows(p, vector, kRingThreads, lanes));
    }
  }
  const auto full = static_cast<int>(kVectorBytes / ElementBytes(p.dtype));
  if (p.inner >= full && p.inner % 8 != 0 && p.channels * p.inner % 8 == 0 &&
      alignment % kVectorBytes == 0) {
    const int64_t most = std::min<int64_t>(kMostWidth, int64_t{kRingThreads} * full / p.inner);
    for (int width = 2; width <= most; width += 2) {
      if (width * p.inner % 8 == 0) function(SliceShortPlanes(p, full, kRingThreads, width));
    }
  }
}

}  // namespace

std::optional<RingPlan> PlanRing(const Problem& p, bool backward, uintptr_t alignment,
                                 const Device& device) {
  if (!device.cooperates || !device.copies_async || !p.training || p.dtype == FBN_FLOAT64 ||
      HasNeighbours(p) || IsGrouped(p) || ValuesPerChannel(p) > kMostChunk ||
      p.channels > kMostChunk || Elements(p) > UINT32_MAX) {
    return std::nullopt;
  }

  const int64_t most_parts = std::min<int64_t>(MostParts(p), kWarp * kMostMessagesPerMerger);
  std::optional<RingPlan> best;
  double least_cost = 0;
  ForEachSlicing(p, alignment, [&](const Tiling& t) {
    const RingModel model(p, backward, t.vector, device);
    if (!model.fits()) return;
    // Slices that share most cache lines must run together, or memory delivers those lines twice.
    const bool separable =
        t.layout != Layout::kRows || (t.spread % kLineLanes == 0 && p.channels % t.width == 0);
    const int64_t fewest = CeilDiv<int64_t>(t.slices, device.multiprocessors);
    const int64_t most = separable ? std::min(t.slices, fewest + kMostExtraRounds) : fewest;
    for (int64_t rounds = fewest; rounds <= most; ++rounds) {
      const auto groups = static_cast<int>(CeilDiv(t.slices, rounds));
      const int64_t parts = std::min<int64_t>(device.multiprocessors / groups, most_parts);
      const RingPlan plan = model.Plan(Split(t, parts), groups);
      const double cost = model.Cost(plan);
      if (!best || cost < least_cost) best = plan, least_cost = cost;
      // Once all fits on chip, further rounds mostly add exchanges.
      if (model.Reread(plan.tiling) == 0 && cost > least_cost) break;
    }
  });
  return best;
}

}  // namespace fbn::cuda
