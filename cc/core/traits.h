// How back ends differ for their callers, and what follows from that for backward.
#pragma once

#include "cc/core/reserve.h"
#include "cc/include/private.h"

namespace fbn {

using BackendTraits = fbn_private_traits;
using Needs = fbn_private_needs;

inline constexpr BackendTraits kNativeTraits = [] {
  BackendTraits traits{};
  traits.is_native = traits.runs_under_xla = traits.writes_in_place = true;
  return traits;
}();

constexpr Needs BackwardNeeds(const Problem& p, const BackendTraits& traits) {
  Needs needs{};
  needs.mask = traits.is_native && KeepsMask(p);
  needs.side_input = RereadsSideInput(p) || (KeepsMask(p) && !needs.mask);
  const bool ends_in_relu = p.activation == FBN_ACTIVATION_RELU && !AddsAfter(p);
  needs.y = traits.gates_relu_by_y && p.training && ends_in_relu;
  // Not for ReLU6: in 16 bits, values well below 6 round to it.
  needs.y_suffices =
      !p.training && !HasNeighbours(p) && (ends_in_relu || p.activation == FBN_ACTIVATION_NONE);
  return needs;
}

}  // namespace fbn
