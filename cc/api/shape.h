#pragma once

#include "cc/core/problem.h"
#include "cc/core/status.h"

namespace fbn {

// As fbn_set_shape.
Status SetShape(fbn_problem* p, int32_t rank, const int64_t* dims, int32_t layout, int32_t mode,
                int64_t* parameter_dims);

}  // namespace fbn
