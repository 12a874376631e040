// What the cpu and cuda back ends both keep in their workspace.
#pragma once

#include <algorithm>

#include "cc/core/samples.h"

namespace fbn {

// The float64 values that hold a call's partial sums, given how many parts the back end cuts x and
// the pool's winners into. Only a skip's gradient needs both at once.
constexpr int64_t PartialValues(const Problem& p, int64_t whole, int64_t of_winners) {
  const int64_t parts = p.keeps_unpooled ? whole + of_winners : std::max(whole, of_winners);
  return std::max(parts * 3 * p.channels, SamplePieceValues(p));
}

}  // namespace fbn
