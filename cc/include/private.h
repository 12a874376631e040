// What libfused_bn.so exports for this project's own callers. It is not shipped, and may change.
#pragma once

#include "cc/include/fused_bn.h"

struct fbn_private_traits {
  // Has our arithmetic and the reserve of reserve.h, whose sizes follow from the problem alone.
  // Takes every problem, and runs the phases of synchronized training.
  bool is_native;
  bool runs_under_xla;
  bool writes_in_place;  // At no cost.
  bool gates_relu_by_y;  // In training.
};

// What backward reads besides dy, x and the vectors.
struct fbn_private_needs {
  bool side_input;
  bool y;
  bool mask;  // The ReLU mask of reserve.h.
};

extern "C" {

// These take the names of names.h, and need no device. For any other name, all is false.
FBN_EXPORT fbn_private_traits fbn_private_traits_of(const char* backend);
FBN_EXPORT fbn_private_needs fbn_private_backward_needs(const char* backend, const char* activation,
                                                        bool training, bool has_side_input);
}
