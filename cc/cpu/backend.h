#pragma once

#include <memory>

#include "cc/core/backend.h"
#include "cc/cpu/targets.h"

namespace fbn::cpu {

// On the best instruction set, or the one that FUSED_BN_CPU_TARGET names.
const Backend& GetBackend();

std::unique_ptr<Backend> MakeBackend(const Target& target);

}  // namespace fbn::cpu
