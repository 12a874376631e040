// One op as a call of the C API. TensorFlow's kernels and XLA's handlers only find its buffers.
#pragma once

#include "cc/adapters/operands.h"
#include "cc/include/private.h"

namespace fbn {

enum class Step : int32_t { kForward, kMoments, kBackward, kGradientSums };

constexpr bool IsBackward(Step step) {
  return step == Step::kBackward || step == Step::kGradientSums;
}

// All of a call but its buffers.
struct Call {
  Step step = Step::kForward;
  fbn_problem problem = FBN_PROBLEM_INIT;
  fbn_private_pooling pooling{};
};

// Calls function(name, member) for what XLA carries from the compiler to the handler.
template <class AnyCall, class Function>
void ForEachMember(AnyCall& call, const Function& function) {
  auto& p = call.problem;
  function("step", call.step);
  function("dtype", p.dtype);
  function("outer", p.outer);
  function("channels", p.channels);
  function("inner", p.inner);
  function("epsilon", p.epsilon);
  function("factor", p.factor);
  function("negative_slope", p.negative_slope);
  function("training", p.training);
  function("bessel", p.bessel);
  function("activation", p.activation);
  function("has_side_input", p.has_side_input);
  function("add_after_activation", p.add_after_activation);
  function("shares_device", p.shares_device);
  auto& w = call.pooling;
  function("window", w.window);
  if (w.window == 0) return;
  function("height", w.height);
  function("width", w.width);
  function("pooled_height", w.pooled_height);
  function("pooled_width", w.pooled_width);
  function("top", w.top);
  function("left", w.left);
  function("pads_with_zeros", w.pads_with_zeros);
  function("nan_rule", w.nan_rule);
}

struct Buffer {
  void* data = nullptr;  // Null if it is absent or empty.
  size_t bytes = 0;
};

// The buffers have the sizes that the problem needs. `on` lacks only the workspace.
fbn_status Run(const Call& call, const ByOperand<Buffer>& buffers, fbn_execution on);

}  // namespace fbn
