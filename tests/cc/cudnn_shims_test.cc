// The cuDNN back end against a double of each version, with the CPU back end as its own kernels.
#include <thread>

#include "cc/core/calls.h"
#include "cc/cpu/backend.h"
#include "cc/cudnn/backend.h"
#include "cc/cudnn/context.h"
#include "tests/cc/cudnn_double.h"
#include "tests/cc/expect.h"
#include "tests/cc/trial.h"

namespace fbn::test {
namespace {

using cudnn::Library;

static_assert(cudnn::FromReported(4004) == 40004 && cudnn::FromReported(5110) == 50110 &&
              cudnn::FromReported(8907) == 80907 && cudnn::FromReported(91002) == 91002);

constexpr std::array kVersions = {40004, 40005, 50005, 50110, 60021, 70005, 70401,
                                  70402, 70500, 80005, 80101, 80200, 80907, 90100};

Library LibraryOf(int version) {
  const cudnn::Traits traits = cudnn::TraitsOf(version);
  return {version, 0, traits.interface, traits.features, InstallCudnnDouble(version)};
}

std::unique_ptr<Backend> BackendOn(const Library& library) {
  const cudnn::Platform host = {cpu::GetBackend(),
                                [](int* device) { return *device = 0, Status(); },
                                [](const cudnn::ChannelStep& step, void* /*stream*/) {
                                  for (int64_t c = 0; c < step.p.channels; ++c) step(c);
                                  return Status();
                                }};
  return cudnn::MakeBackend(host, library, {});
}

std::vector<Problem> Problems() {
  std::vector<Problem> problems;
  for (const auto& [outer, channels, inner] :
       {std::array{9, 4, 1}, {9, 3, 1}, {3, 4, 5}, {1, 4, 1}, {0, 4, 1}}) {
    for (int kind = 0; kind < 4 * 3 * 2 * 2; ++kind) {
      const int activation =
          std::array{FBN_ACTIVATION_NONE, FBN_ACTIVATION_RELU, FBN_ACTIVATION_SILU}[kind / 4 % 3];
      problems.push_back(
          MakeProblem(outer, channels, inner, kind % 4, activation, kind / 12 % 2, kind / 24));
    }
  }
  const Problem fusable = MakeProblem(9, 4, 1, FBN_FLOAT16, FBN_ACTIVATION_RELU, true, true);
  for (const int mode : {FBN_MODE_SPATIAL, FBN_MODE_PER_ACTIVATION})
    problems.emplace_back(fusable).mode = mode;
  for (const double epsilon : {0.0, double{1e-5F}})
    problems.emplace_back(fusable).epsilon = epsilon;
  problems.emplace_back(fusable).bessel = 0;
  for (const int activation : {FBN_ACTIVATION_RELU, FBN_ACTIVATION_GELU}) {
    for (const bool training : {true, false}) {
      problems.push_back(MakeProblem(9, 4, 1, FBN_FLOAT16, activation, true, training));
      problems.back().add_after_activation = 1;
    }
  }
  problems.push_back(MakeProblem(65536, 1, 2, FBN_FLOAT32, FBN_ACTIVATION_NONE, false, false));
  return problems;
}

// What goes wrong with the library, or nothing.
std::string Faults(const Library& library) {
  const auto backend = BackendOn(library);
  fbn_context context;
  for (const bool refuses : {false, true}) {
    CudnnDouble().refuses_ex_calls = refuses;
    for (const Problem& p : Problems()) {
      for (int style = 0; style < (p.outer > 100 || refuses ? 1 : 5); ++style) {
        const Outcome outcome = RunTrial(
            *backend, p, {style == 1, style == 2, style == 3, style == 4, 3, nullptr, &context});
        const bool impossible = (p.dtype == FBN_BFLOAT16 && library.version < 80100) ||
                                (p.epsilon == 0 && library.version < 70500) ||
                                (style == 4 && Elements(p) > 0);
        if (outcome.status.code() != (impossible ? FBN_UNSUPPORTED : FBN_OK) ||
            !outcome.faults.empty() || CudnnDouble().misuses) {
          return Concat(ToString(p), "style ", style, ", ", CudnnDouble().misuses, " misuses ",
                        outcome.status.message(), outcome.faults);
        }
      }
    }
  }
  return (CudnnDouble().fused_calls > 0) == (library.version >= 70402)
             ? ""
             : "fuses in the wrong versions";
}

void EveryVersionGivesTheSameResults() {
  for (const int version : kVersions) {
    const std::string faults = Faults(LibraryOf(version));
    EXPECT(faults.empty(), version, ": ", faults);
  }
  EXPECT(CudnnDouble().live_objects == 0, CudnnDouble().live_objects);
}

void EveryShimIsNeeded() {
  const std::initializer_list<std::pair<int, void (*)(Library&)>> removals = {
      {40005, [](Library& l) { l.interface.takes_inv_variance = false; }},
      {40004, [](Library& l) { l.interface.one_blend_pair = false; }},
      {80907,
       [](Library& l) {
         l.interface.first_unsupported = 3000, l.interface.last_unsupported = 3999;
       }},
      {90100, [](Library& l) { l.interface.first_unsupported = l.interface.last_unsupported = 9; }},
      {60021, [](Library& l) { l.features.persistent = true; }},
      {70401, [](Library& l) { l.features.ex = true; }},
      {80101, [](Library& l) { l.features.ex_any_channels = true; }},
      {80907, [](Library& l) { l.features.ex_any_dtype = true; }},
      {80005, [](Library& l) { l.features.bfloat16 = true; }},
      {70402, [](Library& l) { l.features.min_epsilon = 0; }},
      {50005, [](Library& l) { l.features.most_inference_batch = 65535; }},
      {90100, [](Library& l) { l.features.most_inference_batch = INT32_MAX; }},
  };
  int index = 0;
  for (const auto& [version, remove] : removals) {
    Library library = LibraryOf(version);
    remove(library);
    EXPECT(!Faults(library).empty(), "removal ", index);
    ++index;
  }
}

void DeclinesWithTheReason() {
  const auto backend = BackendOn(LibraryOf(90100));
  const auto declines = [&](const Problem& p, const char* reason) {
    const Status status = backend->Accepts(p);
    EXPECT(status.code() == FBN_UNSUPPORTED && status.message().find(reason) != std::string::npos,
           reason);
  };
  declines(MakeProblem(1 << 16, 1 << 15, 1, FBN_FLOAT16, 0, false, true), "2147483648 elements");
  Problem p = MakeProblem(1, 4, 1, FBN_FLOAT16, 0, false, true);
  p.epsilon = 0;
  declines(p, "one value per channel");
  p.deterministic = 1;
  declines(p, "repeatable");
}

void ThreadsShareABoundedContext() {
  const auto backend = BackendOn(LibraryOf(90100));
  fbn_context context;
  std::vector<std::thread> threads(4);
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (int outer = 2; outer < 600; ++outer) {
        const Problem p = MakeProblem(outer, 2, 1, FBN_FLOAT32, FBN_ACTIVATION_RELU, false, true);
        const Outcome outcome =
            RunTrial(*backend, p, {false, false, false, 0, 3, nullptr, &context});
        EXPECT(outcome.status.ok() && outcome.faults.empty(), ToString(p), outcome.status.message(),
               outcome.faults);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  constexpr size_t kDescriptorsPerShape = 5;
  const size_t live = CudnnDouble().live_objects;
  EXPECT(live <= cudnn::Context::kMostCachedShapes * kDescriptorsPerShape + threads.size(), live);
}

}  // namespace
}  // namespace fbn::test

int main() {
  using namespace fbn::test;
  return RunAll({TEST(EveryVersionGivesTheSameResults), TEST(EveryShimIsNeeded),
                 TEST(DeclinesWithTheReason), TEST(ThreadsShareABoundedContext)});
}
