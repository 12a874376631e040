// The GPU's plans are host code, so what the kernel assumes of them is tested without a GPU.
#include "cc/cuda/ring/plan.h"

#include <array>
#include <random>

#include "tests/cc/expect.h"
#include "tests/cc/trial.h"

namespace fbn::test {
namespace {

using cuda::Device;
using cuda::Layout;
using cuda::RingPlan;

// Hopper, an A100, a consumer Ampere, a small share of a GPU, and more multiprocessors than parts.
constexpr std::array<Device, 5> kDevices = {{{132, 227 << 10, 50 << 20, 1000, true, true},
                                             {108, 163 << 10, 40 << 20, 1000, true, true},
                                             {82, 99 << 10, 6 << 20, 1000, true, true},
                                             {3, 227 << 10, 1 << 20, 1000, true, true},
                                             {188, 99 << 10, 128 << 20, 1000, true, true}}};

void ExpectSound(const Problem& p, bool backward, const Device& device, const RingPlan& plan) {
  const cuda::Tiling& t = plan.tiling;
  const std::string where = Concat(ToString(p), backward, " on ", device.multiprocessors);
  EXPECT(plan.groups * t.parts <= device.multiprocessors && plan.groups <= t.slices, where);
  EXPECT(plan.shared_bytes + cuda::kRingScratchBytes <= device.shared_bytes, where);
  const cuda::RingShape shape = cuda::RingShapeFor(backward, cuda::RingExtraFor(p, backward));
  EXPECT(plan.slots >= shape.depth && plan.slots >= shape.second_depth, where);
  EXPECT(t.width <= cuda::kMostWidth && CeilDiv<int64_t>(p.channels, t.width) == t.slices, where);

  int64_t units = 0;
  for (int part = 0; part < t.parts; ++part) {
    EXPECT(t.UnitsIn(part) > 0, where);
    units += t.UnitsIn(part);
  }
  EXPECT(units * (t.layout == Layout::kPlanes ? t.vector : p.inner) == ValuesPerChannel(p), where);

  const int mergers = 1 << plan.log_mergers;
  const int merged = cuda::kRingThreads / mergers * (plan.delegates ? t.parts : 1);
  EXPECT(t.parts <= mergers * cuda::kMostMessagesPerMerger && merged >= t.width, where);
  EXPECT(t.parts == 1 || 2 * (t.parts + 1) <= 3 * cuda::MostParts(p), "mailboxes: ", where);
}

void PlansHoldOnEveryDevice() {
  constexpr std::array<int64_t, 7> kOuters = {1, 2, 8, 33, 128, 6272, 401408};
  constexpr std::array<int64_t, 11> kChannels = {1, 3, 8, 12, 24, 64, 96, 144, 256, 2048, 9000};
  constexpr std::array<int64_t, 9> kInners = {1, 1, 1, 4, 9, 49, 196, 783, 3136};
  std::mt19937 random(0);  // NOLINT(cert-msc51-cpp,bugprone-random-generator-seed)
  const auto below = [&](size_t count) { return static_cast<int>(random() % count); };
  const auto any = [&](const auto& choices) { return choices[below(choices.size())]; };
  std::array<int, 3> plans_by_layout{};
  for (int trial = 0; trial < 5000; ++trial) {
    const Problem p =
        MakeProblem(any(kOuters), any(kChannels), any(kInners), below(3), below(3), below(2), true);
    const bool backward = below(2);
    const Device device = any(kDevices);
    if (const auto plan = cuda::PlanRing(p, backward, 0, device)) {
      ExpectSound(p, backward, device, *plan);
      ++plans_by_layout[static_cast<int>(plan->tiling.layout)];
    }
  }
  for (const int plans : plans_by_layout) EXPECT(plans > 100, plans);
}

void OtherCallsTakeTwoPasses() {
  const Problem p = MakeProblem(128, 64, 49, FBN_FLOAT16, FBN_ACTIVATION_RELU, true, true);
  Device device = kDevices[0];
  EXPECT(cuda::PlanRing(p, false, 0, device), "aligned");
  EXPECT(!cuda::PlanRing(p, false, 8, device), "misaligned");
  device.copies_async = false;
  EXPECT(!cuda::PlanRing(p, false, 0, device), "an old GPU");
}

}  // namespace
}  // namespace fbn::test

int main() {
  using namespace fbn::test;
  return RunAll({TEST(PlansHoldOnEveryDevice), TEST(OtherCallsTakeTwoPasses)});
}
