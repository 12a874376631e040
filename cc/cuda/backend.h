#pragma once

#include "cc/core/backend.h"

namespace fbn::cuda {

const Backend& GetBackend();

}  // namespace fbn::cuda
