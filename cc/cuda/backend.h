#pragma once

#include "cc/core/backend.h"

namespace fbn::cuda {

const Backend& GetBackend();

// PTX needs a driver as new as the toolkit that made it.
bool DriverTakesPtx();

}  // namespace fbn::cuda
