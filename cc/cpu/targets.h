#pragma once

#include <string_view>
#include <vector>

#include "cc/cpu/kernels.h"

namespace fbn::cpu {

struct Target {
  std::string_view name;
  KernelsOf kernels;
};

// The instruction sets that this CPU runs, best first. Never empty.
std::vector<Target> SupportedTargets();

}  // namespace fbn::cpu
