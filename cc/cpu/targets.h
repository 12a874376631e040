#pragma once

#include <string_view>
#include <vector>

#include "cc/cpu/kernels.h"

namespace fbn::cpu {

struct Target {
  std::string_view name;
  KernelsOf kernels;
  // Whether to read many places in turn. A Xeon's core does that faster than it reads one in order.
  // That many overflow an EPYC's eight-way caches.
  bool many_streams;
};

// The instruction sets that this CPU runs, best first. Never empty.
std::vector<Target> SupportedTargets();

}  // namespace fbn::cpu
