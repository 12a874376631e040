#include "cc/cuda/two_pass/joined_plan.h"

#include <algorithm>

#include "cc/core/groups.h"
#include "cc/cuda/two_pass/plan.h"

namespace fbn::cuda {
namespace {

constexpr int kStepBytes = kTwoPassThreads * kVectorBytes;  // Of one tensor.
// Loads in flight need room in L1, which is what shared memory leaves. Only GPUs that offer more
// than this have memory so fast that they would run short.
constexpr int kMostSharedBytes = 195 << 10;
constexpr int kPrefetchedSteps = 8;
constexpr int kLeastHintedPart =
    4;  // Hints pay if L2 holds one part in this many of what is reread.
// Beyond the fewest. It bounds the search, and each round costs an exchange.
constexpr int kMostExtraRounds = 31;

// The cost model's constants were fitted on an H200, where its choices take at most 2% longer than
// the fastest, over a network's sites.

constexpr double kL2Share = 0.45;         // Of L2, what can hold data to read again.
constexpr double kL2ReadCost = 0.2;       // Of a read from memory.
constexpr double kSaturatingShare = 0.9;  // This many of the multiprocessors keep memory busy.

// How much slower memory is where a slice's rows are one cache line, half of one, or less.
constexpr double kOneLine = 1.04;
constexpr double kHalfLine = 1.13;
constexpr double kQuarterLine = 1.35;

// The step between the passes, in microseconds: within one block, among blocks that each merge
// all of their slice's Partials, and among blocks that delegate that.
constexpr double kBlockExchange = 3.6;
constexpr double kDirectExchange = 5.4;
constexpr double kPerPartial = 0.0009;
constexpr double kDelegatedExchange = 7.4;
// And what separate kernels cost: three launches, and in backward fewer loads in flight.
constexpr double kThreeLaunches = 11.5;
constexpr double kSeparateForward = 1.02;
constexpr double kSeparateBackward = 1.2;

// Estimates time. Its unit is one step of one tensor on every multiprocessor.
class JoinedModel {
 public:
  JoinedModel(const Problem& p, int64_t samples, bool backward, const Device& device)
      : p_(p),
        samples_(samples),
        backward_(backward),
        device_(device),
        inputs_(backward ? 2 : 1),
        transfers_(inputs_ + 1 + (backward ? AddsBefore(p) : p.has_side_input)) {}

  // With `at_once` slices in each round.
  JoinedPlan Plan(const Tiling& t, int64_t at_once, bool delegates) const {
    JoinedPlan plan{t, samples_ * t.slices};
    plan.delegates = delegates;
    plan.cooperates = delegates || t.parts > 1;
    plan.slices_at_once = static_cast<int>(plan.cooperates ? at_once : plan.slices);
    plan.most_shared_bytes = std::min(device_.shared_bytes, kMostSharedBytes) - kJoinedScratchBytes;
    plan.kept_steps = std::min(Steps(t), plan.most_shared_bytes / (inputs_ * kStepBytes));
    plan.shared_bytes = plan.kept_steps * inputs_ * kStepBytes;
    plan.prefetched_steps = kPrefetchedSteps / inputs_;
    plan.streams = Reread(plan) > kLeastHintedPart * StepsInL2(Blocks(plan));
    return plan;
  }

  // The steps that shared memory does not hold.
  static int Reread(const JoinedPlan& plan) { return Steps(plan.tiling) - plan.kept_steps; }

  double Cost(const JoinedPlan& plan) const {
    const double blocks = Blocks(plan);
    const double moved = Steps(plan.tiling) * transfers_ + RereadCost(Reread(plan), blocks);
    const double busy = std::max(blocks / device_.multiprocessors, kSaturatingShare);
    return Rounds(plan) * (moved * busy * Slowness(plan.tiling) + InSteps(ExchangeCost(plan)));
  }

  double CostOfSeparateKernels() const {
    const double blocks = device_.multiprocessors;
    const double steps = static_cast<double>(samples_ * TensorBytes(p_)) / kStepBytes / blocks;
    const double moved = steps * transfers_ + RereadCost(steps, blocks);
    return moved * (backward_ ? kSeparateBackward : kSeparateForward) + InSteps(kThreeLaunches);
  }

 private:
  static int Steps(const Tiling& t) { return t.StepsFor(t.chunk); }

  // Where memory is slower, waiting costs fewer of them, and more rounds pay.
  double InSteps(double microseconds) const {
    return microseconds * device_.gigabytes_per_second * 1e3 / device_.multiprocessors / kStepBytes;
  }

  // Blocks that are on their own take turns likewise.
  double Rounds(const JoinedPlan& plan) const {
    const int at_once = std::min(plan.slices_at_once, device_.multiprocessors);
    return static_cast<double>(CeilDiv<int64_t>(plan.slices, at_once));
  }

  double Blocks(const JoinedPlan& plan) const {
    return plan.cooperates ? plan.slices_at_once * plan.tiling.parts
                           : static_cast<double>(plan.slices) / Rounds(plan);
  }

  double StepsInL2(double blocks) const {
    return kL2Share * device_.l2_bytes / (blocks * inputs_ * kStepBytes);
  }

  double RereadCost(double steps, double blocks) const {
    return inputs_ * (steps - (1 - kL2ReadCost) * std::min(steps, StepsInL2(blocks)));
  }

  static double Slowness(const Tiling& t) {
    if (t.layout != Layout::kRows || t.slices == 1 || t.spread > kLineLanes) return 1;
    if (t.spread > kLineLanes / 2) return kOneLine;
    return t.spread > kLineLanes / 4 ? kHalfLine : kQuarterLine;
  }

  static double ExchangeCost(const JoinedPlan& plan) {
    if (!plan.cooperates) return kBlockExchange;
    const Tiling& t = plan.tiling;
    return plan.delegates ? kDelegatedExchange : kDirectExchange + kPerPartial * t.parts * t.width;
  }

  const Problem& p_;
  int64_t samples_;
  bool backward_;
  const Device& device_;
  int inputs_;
  int transfers_;
};

// The cheapest of the plans that it is shown, unless separate kernels are cheaper.
class Search {
 public:
  Search(const Problem& p, int64_t samples, bool backward, const Device& device)
      : p_(p),
        samples_(samples),
        device_(device),
        model_(p, samples, backward, device),
        least_cost_(model_.CostOfSeparateKernels()) {}

  void TrySlicing(const Tiling& t) {
    // Or else statistics lie in several slices. Then a round takes whole samples, and delegates.
    const bool stands_alone = t.folds == 1 && (!IsGrouped(p_) || t.width % GroupWidth(p_) == 0);
    if (stands_alone) Try(model_.Plan(Split(t, 1), 1, false));
    const int64_t bundle = stands_alone ? 1 : t.slices;
    if (!device_.cooperates || bundle > device_.multiprocessors) return;

    // Slices that share cache lines must run together, or memory delivers those lines twice.
    const bool separable = t.layout != Layout::kRows || IsGrouped(p_) ||
                           (t.spread % kLineLanes == 0 && p_.channels % t.width == 0);
    const int64_t bundles = samples_ * t.slices / bundle;
    const int64_t fewest = CeilDiv(bundles, device_.multiprocessors / bundle);
    const int64_t most = separable ? std::min(bundles, fewest + kMostExtraRounds) : fewest;
    const int64_t most_parts = MostParts(p_, samples_);
    for (int64_t rounds = fewest; rounds <= most; ++rounds) {
      const int64_t at_once = CeilDiv(bundles, rounds) * bundle;
      const Tiling split = Split(t, std::min(device_.multiprocessors / at_once, most_parts));
      const JoinedPlan delegating = model_.Plan(split, at_once, true);
      Try(delegating);
      if (stands_alone) Try(model_.Plan(split, at_once, false));
      // Once all fits on chip, further rounds only add exchanges.
      if (JoinedModel::Reread(delegating) == 0) break;
    }
  }

  const std::optional<JoinedPlan>& best() const { return best_; }

 private:
  void Try(const JoinedPlan& plan) {
    if (const double cost = model_.Cost(plan); cost < least_cost_) best_ = plan, least_cost_ = cost;
  }

  const Problem& p_;
  int64_t samples_;
  const Device& device_;
  JoinedModel model_;
  double least_cost_;
  std::optional<JoinedPlan> best_;
};

}  // namespace

std::optional<JoinedPlan> PlanJoined(const Problem& p, int64_t samples, bool backward,
                                     uintptr_t alignment, const Device& device) {
  const int vector = ChooseAnyVector(p, alignment);
  const bool is_small = ValuesPerChannel(p) <= kMostChunk && Elements(p) <= INT32_MAX &&
                        samples * p.channels <= kMostChunk;
  if (!p.training || p.dtype == FBN_FLOAT64 || vector == 1 || HasNeighbours(p) || !is_small ||
      (backward && RereadsSideInput(p))) {
    return std::nullopt;
  }
  Search search(p, samples, backward, device);
  if (IsPlanar(p)) {
    for (int warps = kTwoPassThreads / kWarp; warps >= 1; warps /= 2)
      search.TrySlicing(SlicePlanes(p, vector, kTwoPassThreads, warps));
  } else {
    for (int lanes = kMostWidth / vector; lanes >= 2; lanes /= 2)
      search.TrySlicing(SliceRows(p, vector, kTwoPassThreads, lanes));
  }
  return search.best();
}

}  // namespace fbn::cuda
