// What the two-pass kernels assume of their plans, above all on the GPUs that we have only
// imitated.
#include <array>
#include <random>

#include "cc/core/groups.h"
#include "cc/cuda/two_pass/joined_plan.h"
#include "cc/cuda/two_pass/plan.h"
#include "tests/cc/expect.h"
#include "tests/cc/trial.h"

namespace fbn::test {
namespace {

using cuda::Device;
using cuda::JoinedPlan;
using cuda::Layout;
using cuda::Tiling;

constexpr Device kT4{40, 64 << 10, 4 << 20, 320, true};
constexpr Device kV100{80, 96 << 10, 6 << 20, 900, true};
constexpr Device kH200{132, 227 << 10, 60 << 20, 4800, true};
// Also one beside an all-reduce, and a small share of a GPU.
constexpr std::array<Device, 5> kDevices = {
    {kT4, kV100, kH200, {40, 64 << 10, 4 << 20, 320, false}, {3, 227 << 10, 1 << 20, 100, true}}};

void ExpectCovers(const Problem& p, int64_t samples, const Tiling& t, const std::string& where) {
  EXPECT(t.width <= cuda::kMostWidth && CeilDiv<int64_t>(t.columns, t.width) == t.slices, where);
  EXPECT(t.columns == p.channels * t.folds, where);
  EXPECT(t.TableRows() <= cuda::MostTableRows(p, samples), "the workspace: ", where);
  int64_t units = 0;
  for (int part = 0; part < t.parts; ++part) {
    EXPECT(t.UnitsIn(part) > 0, where);
    units += t.UnitsIn(part);
  }
  if (t.is_ragged) {
    EXPECT(units == p.outer * t.plane_units, where);
    for (int64_t plane = 0; plane < t.vector; ++plane)
      EXPECT(plane * p.inner % t.vector + p.inner <= int64_t{t.plane_units} * t.vector, where);
  } else {
    EXPECT(units * (t.layout == Layout::kPlanes ? t.vector : t.folds) == ValuesPerChannel(p),
           where);
  }
}

void ExpectSound(const Problem& p, int64_t samples, const Device& device, const JoinedPlan& plan,
                 const std::string& where) {
  const Tiling& t = plan.tiling;
  ExpectCovers(p, samples, t, where);
  EXPECT(plan.shared_bytes <= plan.most_shared_bytes && plan.kept_steps > 0, where);
  EXPECT(plan.most_shared_bytes + cuda::kJoinedScratchBytes <= device.shared_bytes, where);
  if (plan.cooperates) {
    EXPECT(device.cooperates && plan.slices_at_once * t.parts <= device.multiprocessors, where);
  } else {
    EXPECT(t.parts == 1 && !plan.delegates && plan.slices_at_once == samples * t.slices, where);
  }
  if (t.folds > 1 || (IsGrouped(p) && t.width % GroupWidth(p) != 0)) EXPECT(plan.delegates, where);
  if (plan.delegates && (t.folds > 1 || IsGrouped(p)))
    EXPECT(plan.slices_at_once % t.slices == 0, "whole samples: ", where);
}

void PlansHoldOnEveryDevice() {
  constexpr std::array<int64_t, 7> kOuters = {1, 2, 8, 33, 128, 6272, 401408};
  constexpr std::array<int64_t, 10> kChannels = {1, 3, 8, 24, 50, 64, 96, 320, 2048, 9000};
  constexpr std::array<int64_t, 9> kInners = {1, 1, 1, 4, 9, 49, 196, 289, 3136};
  constexpr std::array<int64_t, 6> kGroups = {0, 0, 0, 1, 8, 32};
  std::mt19937 random(0);  // NOLINT(cert-msc51-cpp,bugprone-random-generator-seed)
  const auto below = [&](size_t count) { return static_cast<int>(random() % count); };
  const auto any = [&](const auto& choices) { return choices[below(choices.size())]; };
  int folded = 0, ragged = 0, grouped = 0, alone = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    Problem p =
        MakeProblem(any(kOuters), any(kChannels), any(kInners), below(3), below(3), below(2), true);
    if (const int64_t groups = any(kGroups); groups && p.channels % groups == 0)
      p.grouping = {groups, 1};
    const int64_t samples = IsGrouped(p) ? 1 + below(70) : 1;
    const bool backward = below(2);
    const Device device = any(kDevices);
    const std::string where = Concat(ToString(p), backward, " ", p.grouping.groups, " groups of ",
                                     samples, " on ", device.multiprocessors);
    ExpectCovers(p, samples, cuda::PlanSums(p, samples, backward, 0, device), where);
    if (const auto plan = cuda::PlanJoined(p, samples, backward, 0, device)) {
      ExpectSound(p, samples, device, *plan, where);
      folded += plan->tiling.folds > 1, ragged += plan->tiling.is_ragged;
      grouped += IsGrouped(p), alone += !plan->cooperates;
    }
  }
  for (const int plans : {folded, ragged, grouped, alone}) EXPECT(plans > 100, plans);
}

// In float32 with channels first, as XLA runs them there.
void ResNetSitesAreReadOnceOnOlderGpus() {
  constexpr std::array<std::array<int64_t, 2>, 4> kSites = {
      {{64, 56}, {512, 28}, {256, 14}, {2048, 7}}};
  for (const Device& device : {kT4, kV100}) {
    for (const auto& [channels, side] : kSites) {
      const Problem p =
          MakeProblem(32, channels, side * side, FBN_FLOAT32, FBN_ACTIVATION_RELU, false, true);
      const auto plan = cuda::PlanJoined(p, 1, false, 0, device);
      const std::string where = Concat(ToString(p), " on ", device.multiprocessors);
      EXPECT(plan, where);
      if (!plan) continue;
      const Tiling& t = plan->tiling;
      const int blocks = std::min(plan->slices_at_once * t.parts, device.multiprocessors);
      const int reread = t.StepsFor(t.chunk) - plan->kept_steps;
      EXPECT(4 * blocks >= 3 * device.multiprocessors, where);
      EXPECT(blocks * reread * cuda::kTwoPassThreads * cuda::kVectorBytes <= device.l2_bytes, where,
             " rereads ", reread);
    }
  }
}

void OddSizesHaveVectors() {
  for (const int dtype : {FBN_FLOAT32, FBN_FLOAT16}) {
    for (const auto& [channels, inner] :
         {std::pair{48, 35 * 35}, {192, 17 * 17}, {32, 149 * 149}, {50, 1}, {3, 1}}) {
      const Problem p = MakeProblem(32, channels, inner, dtype, FBN_ACTIVATION_RELU, false, true);
      EXPECT(cuda::ChooseAnyVector(p, 0) * ElementBytes(dtype) == cuda::kVectorBytes, ToString(p));
      EXPECT(cuda::ChooseAnyVector(p, 4) == 1, "misaligned: ", ToString(p));
    }
  }
  const Problem ends_inside = MakeProblem(33, 3, 49, FBN_FLOAT32, FBN_ACTIVATION_RELU, false, true);
  EXPECT(cuda::ChooseAnyVector(ends_inside, 0) == 1, "a vector would reach past the tensor");
}

}  // namespace
}  // namespace fbn::test

int main() {
  using namespace fbn::test;
  return RunAll({TEST(PlansHoldOnEveryDevice), TEST(ResNetSitesAreReadOnceOnOlderGpus),
                 TEST(OddSizesHaveVectors)});
}
