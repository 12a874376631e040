// The C API's answers to bad arguments.
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>

#include "tests/cc/expect.h"
#include "tests/cc/trial.h"

namespace fbn::test {
namespace {

// A valid forward call and backward call, all of whose buffers lie in one array.
struct Calls {
  Calls() {
    char* next = memory.data();
    const auto take = [&] { return std::exchange(next, next + 256); };
    size_t reserve_bytes = 0;
    EXPECT(fbn_query_sizes(&p, nullptr, nullptr, &on.workspace_bytes, &reserve_bytes) == FBN_OK,
           fbn_last_error());
    b.x = f.x = take(), b.side_input = f.side_input = take(), b.scale = f.scale = take(),
    b.offset = f.offset = take();
    b.mean = f.mean = take(), b.variance = f.variance = take(), b.y = f.y = take();
    f.running_mean = take(), f.running_variance = take();
    b.saved_mean = f.saved_mean = take(), b.saved_inv_variance = f.saved_inv_variance = take();
    b.reserve = f.reserve = take();
    b.reserve_bytes = f.reserve_bytes = reserve_bytes;
    b.dy = take(), b.dx = take(), b.dz = take(), b.dscale = take(), b.doffset = take();
    on.workspace = take();
  }

  fbn_status Run(bool backward) {
    return backward ? fbn_backward(&p, &b, &on) : fbn_forward(&p, &f, &on);
  }
  bool WroteNothing() const { return memory == std::vector<char>(memory.size(), 1); }

  std::vector<char> memory = std::vector<char>(1 << 14, 1);
  Problem p = MakeProblem(4, 3, 2, FBN_FLOAT32, FBN_ACTIVATION_RELU, true, true);
  ForwardArgs f = FBN_FORWARD_ARGS_INIT;
  BackwardArgs b = FBN_BACKWARD_ARGS_INIT;
  Execution on = FBN_EXECUTION_INIT;
};

template <class Void>
void Move(Void*& pointer, int bytes) {
  pointer =
      static_cast<std::conditional_t<std::is_const_v<Void>, const char, char>*>(pointer) + bytes;
}

enum Direction { kForward = 1, kBackward = 2, kBoth = 3 };

struct Fault {
  Direction direction;
  const char* message;
  void (*apply)(Calls&);
};

constexpr fbn_thread_pool kPoolWithoutThreads{};

const std::vector<Fault>& Faults() {
  static const std::vector<Fault> faults = {
      {kBoth, "problem->struct_size is 0", [](Calls& c) { c.p.struct_size = 0; }},
      {kBoth, "args->struct_size is 8", [](Calls& c) { c.f.struct_size = c.b.struct_size = 8; }},
      {kBoth, "execution->struct_size is 1", [](Calls& c) { c.on.struct_size = 1; }},
      {kBoth, "outer is -1", [](Calls& c) { c.p.outer = -1; }},
      {kBoth, "channels is 9223372036854775807", [](Calls& c) { c.p.channels = INT64_MAX; }},
      {kBoth, "inner is 4294967296", [](Calls& c) { c.p.outer = c.p.inner = int64_t{1} << 32; }},
      {kBoth, "dtype is 4", [](Calls& c) { c.p.dtype = 4; }},
      {kBoth, "mode is -1", [](Calls& c) { c.p.mode = -1; }},
      {kBoth, "activation is 10", [](Calls& c) { c.p.activation = 10; }},
      {kBoth, "add_after_activation is 2", [](Calls& c) { c.p.add_after_activation = 2; }},
      {kBoth, "shares_device is -1", [](Calls& c) { c.p.shares_device = -1; }},
      {kBoth, "recompile with the fused_bn.h", [](Calls& c) { c.p.struct_size -= 8; }},
      {kBoth, "problem->struct_size is 4096", [](Calls& c) { c.p.struct_size = 4096; }},
      {kBoth, "device is 2", [](Calls& c) { c.p.device = 2; }},
      {kBoth, "backend is 9", [](Calls& c) { c.p.backend = 9; }},
      {kBoth, "it runs on a GPU", [](Calls& c) { c.p.backend = FBN_BACKEND_CUDNN; }},
      {kBoth, "epsilon is nan", [](Calls& c) { c.p.epsilon = NAN; }},
      {kBoth, "factor is 1.5", [](Calls& c) { c.p.factor = 1.5; }},
      {kBoth, "negative_slope is inf", [](Calls& c) { c.p.negative_slope = INFINITY; }},
      {kBoth, "x is NULL", [](Calls& c) { c.f.x = c.b.x = nullptr; }},
      {kBoth, "scale is at", [](Calls& c) { Move(c.f.scale, 1), Move(c.b.scale, 1); }},
      {kBoth, "variance is NULL", [](Calls& c) { c.f.variance = c.b.variance = nullptr; }},
      {kBoth, "saved_mean is NULL", [](Calls& c) { c.b.saved_mean = c.f.saved_mean = nullptr; }},
      {kBoth, "reserve has 27 bytes", [](Calls& c) { c.f.reserve_bytes = c.b.reserve_bytes = 27; }},
      {kBoth, "reserve is NULL", [](Calls& c) { c.b.reserve = c.f.reserve = nullptr; }},
      {kBoth, "workspace has 9 bytes", [](Calls& c) { c.on.workspace_bytes = 9; }},
      {kBoth, "workspace is NULL", [](Calls& c) { c.on.workspace = nullptr; }},
      {kBoth, "pool has 0 threads", [](Calls& c) { c.on.pool = &kPoolWithoutThreads; }},
      {kBoth, "replicas is -2", [](Calls& c) { c.f.replicas = c.b.replicas = -2; }},
      {kForward, "y is NULL", [](Calls& c) { c.f.y = nullptr; }},
      {kForward, "side_input is NULL", [](Calls& c) { c.f.side_input = nullptr; }},
      {kForward, "overlaps x", [](Calls& c) { c.f.y = c.memory.data() + 4; }},
      {kForward, "blend is {nan, 0}", [](Calls& c) { c.f.blend.alpha = NAN; }},
      {kBackward, "dy is NULL", [](Calls& c) { c.b.dy = nullptr; }},
      {kBackward, "dx is NULL", [](Calls& c) { c.b.dx = nullptr; }},
      {kBackward, "dz is at", [](Calls& c) { Move(c.b.dz, 1); }},
      {kBackward, "parameter_blend is {1, inf}",
       [](Calls& c) { c.b.parameter_blend.beta = INFINITY; }},
  };
  return faults;
}

bool Says(const char* text) { return std::strstr(fbn_last_error(), text); }

void EachFaultIsNamed() {
  for (const bool backward : {false, true}) {
    Calls valid;
    EXPECT(valid.Run(backward) == FBN_OK && !valid.WroteNothing(), fbn_last_error());
    for (const Fault& fault : Faults()) {
      if (!(fault.direction & (backward ? kBackward : kForward))) continue;
      Calls calls;
      fault.apply(calls);
      EXPECT(calls.Run(backward) != FBN_OK && Says(fault.message) && calls.WroteNothing(),
             fault.message, " / ", fbn_last_error());
    }
  }
}

// Shapes may shrink, or grow past the limit; each pointer may be null.
void RandomArgumentsRunOrWriteNothing() {
  std::mt19937 random(0);  // NOLINT(cert-msc51-cpp,bugprone-random-generator-seed)
  const auto rarely = [&] { return random() % 12 == 0; };
  int accepted = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    Calls c;
    for (int64_t* size : {&c.p.outer, &c.p.channels, &c.p.inner, &c.f.replicas, &c.b.replicas}) {
      if (rarely())
        *size = std::array<int64_t, 6>{
            0, 1, -1, INT64_MIN, INT64_MAX, FBN_MAX_ELEMENTS + 1}[random() % 6];
    }
    for (int32_t* value :
         {&c.p.dtype, &c.p.activation, &c.p.training, &c.p.has_side_input, &c.p.mode}) {
      if (rarely()) *value = static_cast<int32_t>(random() % 8) - 1;
    }
    const auto drop = [&](auto&... pointers) { ((pointers = rarely() ? nullptr : pointers), ...); };
    drop(c.f.x, c.f.side_input, c.f.scale, c.f.mean, c.f.y, c.f.running_mean, c.f.saved_mean,
         c.f.reserve);
    drop(c.b.dy, c.b.x, c.b.side_input, c.b.offset, c.b.mean, c.b.saved_mean, c.b.reserve, c.b.dx,
         c.b.dz, c.b.dscale);
    if (random() % 2 &&
        fbn_query_sizes(&c.p, nullptr, nullptr, nullptr, &c.f.reserve_bytes) == FBN_OK)
      c.b.reserve_bytes = c.f.reserve_bytes;
    if (rarely()) Faults()[random() % Faults().size()].apply(c);
    const bool ran = c.Run(random() % 2) == FBN_OK;
    accepted += ran;
    EXPECT(ran || c.WroteNothing(), "trial ", trial, ": ", fbn_last_error());
  }
  EXPECT(accepted > 1000, accepted);
}

void NullStructs() {
  Calls c;
  EXPECT(fbn_forward(nullptr, &c.f, &c.on) && Says("problem is NULL"), fbn_last_error());
  EXPECT(fbn_backward(&c.p, nullptr, &c.on) && Says("args is NULL"), fbn_last_error());
  EXPECT(fbn_moments(&c.p, c.f.x, nullptr, nullptr) && Says("execution is NULL"), fbn_last_error());
  EXPECT(fbn_gradient_sums(&c.p, &c.b, nullptr, &c.on) && Says("sums is NULL"), fbn_last_error());
  EXPECT(fbn_min_epsilon(FBN_BACKEND_CPU, nullptr) && Says("epsilon is NULL"), fbn_last_error());
  EXPECT(fbn_context_create(nullptr) && Says("context is NULL"), fbn_last_error());
  EXPECT(fbn_variance_to_inv_variance(0, FBN_FLOAT32, 1, 0, nullptr, c.f.y, nullptr) &&
             Says("input is NULL"),
         fbn_last_error());
  fbn_thread_pool* pool = nullptr;
  EXPECT(fbn_thread_pool_create(0, &pool) && Says("threads is 0"), fbn_last_error());
}

void ShapesFollowModeAndLayout() {
  using Dims = std::array<int64_t, 4>;
  const Dims dims = {2, 3, 5, 7};
  for (const auto& [layout, mode, shape, parameters] : {
           std::tuple{FBN_CHANNELS_LAST, FBN_MODE_PERSISTENT, Dims{30, 7, 1}, Dims{1, 1, 1, 7}},
           std::tuple{FBN_CHANNELS_FIRST, FBN_MODE_SPATIAL, Dims{2, 3, 35}, Dims{1, 3, 1, 1}},
           std::tuple{FBN_CHANNELS_LAST, FBN_MODE_PER_ACTIVATION, Dims{2, 105, 1},
                      Dims{1, 3, 5, 7}},
       }) {
    Problem p = FBN_PROBLEM_INIT;
    Dims found{};
    EXPECT(fbn_set_shape(&p, 4, dims.data(), layout, mode, found.data()) == FBN_OK,
           fbn_last_error());
    EXPECT(found == parameters && (Dims{p.outer, p.channels, p.inner}) == shape, "mode ", mode);
  }
  Problem p = FBN_PROBLEM_INIT;
  const Dims huge = {0, 1 << 30, 1 << 30, 1 << 30};
  EXPECT(fbn_set_shape(&p, 4, huge.data(), 0, 0, nullptr) && Says("dims[2]") && p.channels == 0,
         fbn_last_error());
}

void WorkspaceIsBounded() {
  for (const int64_t channels : {1, 64, 2048, 1 << 20}) {
    const Problem p =
        MakeProblem(1 << 24, channels, 1, FBN_FLOAT64, FBN_ACTIVATION_RELU, true, true);
    for (const int device : {FBN_DEVICE_CPU, FBN_DEVICE_CUDA}) {
      Problem placed = p;
      placed.device = device;
      size_t bytes = 0;
      if (fbn_query_sizes(&placed, nullptr, nullptr, &bytes, nullptr) != FBN_OK &&
          Says("CPU-only build"))
        continue;
      EXPECT(0 < bytes && bytes <= (16 << 20) + 12 * sizeof(double) * channels, ToString(p), bytes);
    }
  }
}

}  // namespace
}  // namespace fbn::test

int main() {
  using namespace fbn::test;
  return RunAll({TEST(EachFaultIsNamed), TEST(RandomArgumentsRunOrWriteNothing), TEST(NullStructs),
                 TEST(ShapesFollowModeAndLayout), TEST(WorkspaceIsBounded)});
}
