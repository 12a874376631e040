// Every instruction set that this CPU has.
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>
#include <utility>

#include "cc/core/calls.h"
#include "cc/core/names.h"
#include "cc/cpu/backend.h"
#include "tests/cc/expect.h"
#include "tests/cc/trial.h"

namespace fbn::test {
namespace {

using Pool = std::unique_ptr<fbn_thread_pool, decltype(&fbn_thread_pool_destroy)>;

Pool MakePool(int threads) {
  fbn_thread_pool* pool = nullptr;
  EXPECT(fbn_thread_pool_create(threads, &pool) == FBN_OK, fbn_last_error());
  return {pool, &fbn_thread_pool_destroy};
}

template <class Function>
void OnEachTarget(const Function& function) {
  std::vector<cpu::Target> targets = cpu::SupportedTargets();
  // And the best one as another processor would read.
  targets.push_back(targets[0]);
  targets.back().many_streams = !targets[0].many_streams;
  for (const cpu::Target& target : targets) function(*cpu::MakeBackend(target));
}

Outcome ExpectRight(const Backend& backend, const Problem& p, const Usage& usage) {
  Outcome outcome = RunTrial(backend, p, usage);
  EXPECT(outcome.status.ok() && outcome.faults.empty(), backend.Description(), ToString(p),
         outcome.status.message(), outcome.faults);
  return outcome;
}

void SizesAroundEveryWidth() {
  constexpr std::array<int64_t, 22> kSizes = {0,  1,  2,  3,  4,  5,  7,  8,   9,   15,  16,
                                              17, 31, 32, 33, 63, 64, 65, 128, 257, 512, 513};
  OnEachTarget([&](const Backend& backend) {
    std::printf("  on %s\n", backend.Description().c_str());
    std::mt19937 random(0);  // NOLINT(cert-msc51-cpp,bugprone-random-generator-seed)
    const auto below = [&](size_t count) { return static_cast<int>(random() % count); };
    const auto size = [&] { return kSizes[below(kSizes.size())]; };
    for (const int inner : {128, 135, 141})  // Summed across samples.
      ExpectRight(backend, MakeProblem(19, 2, inner, below(4), 1, true, true), {});
    for (const int inner : {1023, 1024})  // Where few streams go over to summing plane by plane.
      ExpectRight(backend, MakeProblem(17, 2, inner, below(4), 1, true, true), {});
    for (int trials = 0; trials < 600;) {
      Problem p = MakeProblem(size(), size(), below(2) ? 1 : size(), below(4),
                              below(2) ? 1 : below(kActivationNames.size()), below(2), below(4));
      if (Elements(p) > 12000) continue;
      p.add_after_activation = below(3) == 0;
      const int style = below(4);
      Usage usage{style == 1, style == 2, below(4) == 0, below(3)};
      usage.by_result = below(2);
      ExpectRight(backend, p, usage);
      ++trials;
    }
  });
}

void PooledWindows() {
  constexpr std::array<int64_t, 8> kChannels = {1, 3, 8, 15, 16, 17, 32, 67};
  OnEachTarget([&](const Backend& backend) {
    std::mt19937 random(0);  // NOLINT(cert-msc51-cpp,bugprone-random-generator-seed)
    const auto below = [&](size_t count) { return static_cast<int>(random() % count); };
    for (int trial = 0; trial < 150; ++trial) {
      Pooling w{};
      w.window = 2 + below(2), w.height = 3 + below(6), w.width = 3 + below(6);
      w.pads_with_zeros = below(2);
      const int paddings = w.pads_with_zeros ? 3 : 2;
      w.top = below(paddings), w.left = below(paddings);
      w.pooled_height = (w.height + w.top + below(paddings) - w.window) / 2 + 1;
      w.pooled_width = (w.width + w.left + below(paddings) - w.window) / 2 + 1;
      Problem p =
          MakeProblem(int64_t{below(4)} * w.height * w.width, kChannels[below(kChannels.size())], 1,
                      below(4), below(2) ? 1 : below(kActivationNames.size()), false, below(3));
      w.channels_first = trial % 4 == 0;
      if (w.channels_first) p.inner = int64_t{w.height} * w.width, p.outer /= p.inner;
      p.pooling = w;
      p.keeps_unpooled = trial % 3 == 0;
      if (trial % 5 == 0) p.input_activation = std::exchange(p.activation, FBN_ACTIVATION_NONE);
      Usage usage;
      usage.shift = below(2);
      ExpectRight(backend, p, usage);
    }
  });
}

void InputActivationsAndGates() {
  constexpr std::array<int64_t, 9> kSizes = {1, 2, 7, 15, 16, 17, 33, 64, 530};
  OnEachTarget([&](const Backend& backend) {
    std::mt19937 random(0);  // NOLINT(cert-msc51-cpp,bugprone-random-generator-seed)
    const auto below = [&](size_t count) { return static_cast<int>(random() % count); };
    const auto size = [&] { return kSizes[below(kSizes.size())]; };
    for (int trials = 0; trials < 160;) {
      const int64_t samples = 1 + below(3), area = size();
      const bool is_planar = below(2), gates = trials % 2 == 0;
      Problem p =
          MakeProblem(is_planar ? samples : samples * area, size(), is_planar ? area : 1, below(4),
                      1 + below(kActivationNames.size() - 1), !gates && below(2), below(4));
      if (Elements(p) > 12000) continue;
      if (gates) p.samples = samples;
      if (!gates) p.input_activation = std::exchange(p.activation, FBN_ACTIVATION_NONE);
      ExpectRight(backend, p, {false, !gates && below(3) == 0, !gates && below(4) == 0, below(3)});
      ++trials;
    }
  });
}

void SameBitsOnAnyThreads() {
  for (const auto& [outer, channels, inner, samples] : {std::array{3000, 3, 30, 0},
                                                        {400, 1088, 1, 0},
                                                        {3, 5, 20001, 0},
                                                        {37, 21, 301, 0},
                                                        {14000, 20, 1, 2}}) {
    Problem p =
        MakeProblem(outer, channels, inner, FBN_FLOAT32,
                    samples ? FBN_ACTIVATION_SILU : FBN_ACTIVATION_RELU, samples == 0, true);
    p.samples = samples;
    const Outcome alone = ExpectRight(cpu::GetBackend(), p, {});
    for (const int threads : {1, 2, 7}) {
      const Pool pool = MakePool(threads);
      Usage usage;
      usage.pool = pool.get();
      std::vector<std::thread> callers(2);
      for (std::thread& caller : callers) {
        caller = std::thread([&] {
          EXPECT(RunTrial(cpu::GetBackend(), p, usage).bits == alone.bits, ToString(p), threads);
        });
      }
      for (std::thread& caller : callers) caller.join();
    }
  }
}

// y = alpha * x.
void Scale(const Backend& backend, int dtype, int64_t count, double alpha, const void* x, void* y) {
  Problem p = MakeProblem(count, 1, 1, dtype, FBN_ACTIVATION_NONE, false, false);
  p.epsilon = 0;
  const float zero = 0, one = 1;
  ForwardArgs args = FBN_FORWARD_ARGS_INIT;
  args.blend.alpha = alpha;
  args.x = x, args.y = y, args.mean = &zero, args.variance = &one;
  std::vector<char> workspace(1 << 16);
  const Execution on = {sizeof(Execution), workspace.data(), workspace.size()};
  EXPECT(Forward(backend, p, args, on).ok(), backend.Description());
}

void EverySixteenBitValue() {
  std::vector<uint16_t> x(1 << 16), y(x.size());
  std::iota(x.begin(), x.end(), 0);
  OnEachTarget([&](const Backend& backend) {
    for (const auto& [dtype, digits, least, most] :
         {std::tuple{FBN_FLOAT16, 11, -24, 65504.0}, {FBN_BFLOAT16, 8, -133, 0x1.fep127}}) {
      // Tripling makes ties, and overflows.
      for (const double alpha : {1.0, 3.0, 0.375}) {
        Scale(backend, dtype, 1 << 16, alpha, x.data(), y.data());
        for (int i = 0; i < 1 << 16; ++i) {
          double wanted = alpha * GetElement(dtype, x.data(), i);
          if (std::isnormal(wanted)) {
            const double unit = std::ldexp(1, std::max(std::ilogb(wanted) + 1 - digits, least));
            wanted = std::nearbyint(wanted / unit) * unit;
            if (std::abs(wanted) > most) wanted *= INFINITY;
          }
          const double found = GetElement(dtype, y.data(), i);
          EXPECT(found == wanted || (std::isnan(found) && std::isnan(wanted)),
                 backend.Description(), " dtype ", dtype, " bits ", i, " times ", alpha, " gives ",
                 found, ", not ", wanted);
        }
      }
    }
  });
}

void LargeOutputsAreStreamed() {
  constexpr int64_t kCount = (9 << 20) / 2 + 5;
  std::vector<uint16_t> x(kCount), storage(kCount + 32);
  for (int64_t i = 0; i < kCount; ++i) x[i] = 0x400 + i % 0x7000;
  uint16_t* y = storage.data() + -reinterpret_cast<uintptr_t>(storage.data()) % 64 / 2;
  OnEachTarget([&](const Backend& backend) {
    std::fill(storage.begin(), storage.end(), 0);
    Scale(backend, FBN_FLOAT16, kCount, 1, x.data(), y);
    EXPECT(std::equal(x.begin(), x.end(), y) && y[kCount] == 0, backend.Description());
  });
}

}  // namespace
}  // namespace fbn::test

int main() {
  using namespace fbn::test;
  return RunAll({TEST(SizesAroundEveryWidth), TEST(SameBitsOnAnyThreads),
                 TEST(EverySixteenBitValue), TEST(PooledWindows), TEST(InputActivationsAndGates),
                 TEST(LargeOutputsAreStreamed)});
}
