// Apart from the back end, since a build without it still answers questions about it.
#pragma once

#include "cc/core/traits.h"

namespace fbn::cudnn {

inline constexpr BackendTraits kTraits = [] {
  BackendTraits traits{};
  traits.gates_relu_by_y = true;
  return traits;
}();

}  // namespace fbn::cudnn
