// fused_bn.h promises that a call allocates nothing.
#include <atomic>
#include <cstdlib>

#include "cc/cuda/ring/plan.h"
#include "cc/cuda/two_pass/joined_plan.h"
#include "cc/cuda/two_pass/plan.h"
#include "tests/cc/expect.h"
#include "tests/cc/trial.h"

namespace {
std::atomic<int> allocations = 0;
}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace fbn::test {
namespace {

template <class Function>
int AllocationsIn(const Function& function) {
  const int before = allocations;
  function();
  return allocations - before;
}

void TheCountSeesAllocations() {
  EXPECT(AllocationsIn([] { fbn_backend_available(9); }) > 0, "an error's message");
}

void CpuCallsOnAPool() {
  const Problem p = MakeProblem(8192, 64, 1, FBN_FLOAT32, FBN_ACTIVATION_RELU, false, true);
  std::vector<float> x(Elements(p), 1), y(x.size());
  Execution on = FBN_EXECUTION_INIT;
  fbn_thread_pool* pool = nullptr;
  EXPECT(fbn_thread_pool_create(3, &pool) == FBN_OK &&
             fbn_query_sizes(&p, nullptr, nullptr, &on.workspace_bytes, nullptr) == FBN_OK,
         fbn_last_error());
  std::vector<char> workspace(on.workspace_bytes);
  on.workspace = workspace.data(), on.pool = pool;
  ForwardArgs forward = FBN_FORWARD_ARGS_INIT;
  forward.x = x.data(), forward.y = y.data();
  BackwardArgs backward = FBN_BACKWARD_ARGS_INIT;
  backward.x = x.data(), backward.dy = backward.dx = y.data();
  const int count = AllocationsIn([&] {
    EXPECT(fbn_forward(&p, &forward, &on) == FBN_OK && fbn_backward(&p, &backward, &on) == FBN_OK,
           fbn_last_error());
  });
  EXPECT(count == 0, count);
  fbn_thread_pool_destroy(pool);
}

// They are all that a GPU call computes on the host.
void GpuPlans() {
  const cuda::Device device = {132, 227 << 10, 50 << 20, 1000, true, true};
  for (const int inner : {1, 49, 3136}) {
    const Problem p = MakeProblem(128, 256, inner, FBN_FLOAT16, FBN_ACTIVATION_RELU, true, true);
    const int count = AllocationsIn([&] {
      EXPECT(cuda::PlanRing(p, false, 0, device) && cuda::PlanJoined(p, 1, false, 0, device) &&
                 cuda::PlanSums(p, 1, false, 0, device).parts > 0 &&
                 cuda::PlanElementwise(p, 1, true, 0, device).parts > 0,
             inner);
    });
    EXPECT(count == 0, count);
  }
}

}  // namespace
}  // namespace fbn::test

int main() {
  using namespace fbn::test;
  return RunAll({TEST(TheCountSeesAllocations), TEST(CpuCallsOnAPool), TEST(GpuPlans)});
}
