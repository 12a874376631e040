// The ordered list of back ends, and the choice among them.
#pragma once

#include "cc/core/backend.h"

namespace fbn {

// By its fbn_backend value, whether or not it is available.
BackendTraits TraitsOf(int32_t id);

bool DriverTakesPtx();

// Finds an available back end by its fbn_backend value.
Status FindBackend(int32_t id, const Backend** found);

// Checks the problem, and finds the first back end that takes it. `call` names the caller in the
// log. Without it, nothing is logged and `cuda` needs no GPU: the caller only wants sizes.
Status ChooseBackend(const Problem& p, const char* call, const Backend** chosen);

}  // namespace fbn
