#pragma once

#include <string_view>
#include <vector>

#include "cc/cpu/kernels.h"

namespace fbn::cpu {

struct Target {
  std::string_view name;
  KernelsOf kernels;
  // Whether to read many places in turn. A core does that faster than it reads one in order,
  // unless they overflow the ways of its L2 cache.
  bool many_streams;
};

// The instruction sets that this CPU runs, best first. Never empty.
std::vector<Target> SupportedTargets();

}  // namespace fbn::cpu
