// One op as a call of the C API. TensorFlow's kernels and XLA's handlers only find its buffers.
#pragma once

#include "cc/adapters/operands.h"
#include "cc/include/private.h"

namespace fbn {

enum class Step : int64_t {
  kForward,
  kReplay,
  kSqueeze,
  kMoments,
  kBackward,
  kGradientSums,
  kGateGradient
};

constexpr bool IsBackward(Step step) {
  return step == Step::kBackward || step == Step::kGradientSums || step == Step::kGateGradient;
}

// All of a call but its buffers. XLA hashes its bytes, so it must have no padding.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
struct Call {
  fbn_problem problem = FBN_PROBLEM_INIT;
  fbn_private_neighbours neighbours{};
  Step step = Step::kForward;
};
#pragma GCC diagnostic pop

struct Buffer {
  void* data = nullptr;  // Null if it is absent or empty.
  size_t bytes = 0;
};

// The buffers have the sizes that the problem needs. `on` lacks only the workspace.
fbn_status Run(const Call& call, const ByOperand<Buffer>& buffers, fbn_execution on);

}  // namespace fbn
