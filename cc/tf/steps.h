// The steps that FusedBatchNormExSteps and FusedBatchNormExStepsGrad can do. Only the pass makes
// those two ops, and no export holds them. Python reads this table too, by fbn_private_step.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "cc/adapters/call.h"

namespace fbn {

// What a step appends to an op's lists, in the names of operands.h with spaces between them.
struct StepOperands {
  const char* reads;
  const char* gives;
};

struct StepSpec {
  const char* name;
  StepOperands forward;
  StepOperands backward;
  // The forward and the backward call. An op's first step has them, and the others join it.
  std::optional<std::array<Step, 2>> calls;
  std::array<const char*, 2> attributes;  // As an op definition spells them.
};

// cc/include/private.h explains the operands, and tf_fused_bn/_ops/gating.py the last two steps.
inline constexpr std::array<StepSpec, 9> kSteps = {{
    {"norm",
     {"", "y running_mean running_variance saved_mean saved_inv_variance reserve"},
     {"", "dx dz dscale doffset"},
     {{Step::kForward, Step::kBackward}}},
    {"bias", {"cancelled_bias", ""}, {"cancelled_bias", "dcancelled_bias"}},
    {"input_activation",
     {"input_bias", ""},
     {"input_bias", "dbias"},
     std::nullopt,
     {"input_activation: string = 'none'", "input_negative_slope: float = 0.2"}},
    {"skip", {"", "unpooled"}, {"dunpooled", ""}},
    {"groups", {"", ""}, {"", ""}, std::nullopt, {"groups: int = 0"}},
    {"shift", {"shift", ""}, {"shift", "dshift"}},
    {"replay", {"reserve", "y"}, {"", "dx dz dscale doffset"}, {{Step::kReplay, Step::kBackward}}},
    {"squeeze",
     {"",
      "x_again running_mean running_variance saved_mean saved_inv_variance reserve means "
      "mean_sums"},
     {"gate dmeans gate_sums mean_sums", "dx dz dscale doffset"},
     {{Step::kSqueeze, Step::kBackward}}},
    {"excite",
     {"reserve gate x_again mean_sums", "y"},
     {"", "dgate gate_sums"},
     {{Step::kReplay, Step::kGateGradient}}},
}};

// The call and the two lists that an op's steps add up to.
struct StepLists {
  absl::Status Read(const std::vector<std::string>& steps, bool is_backward);

  Step call = Step::kForward;
  std::vector<Operand> operands;
  std::vector<Operand> results;
};

}  // namespace fbn
