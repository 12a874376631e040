#pragma once

#include <cuda_runtime_api.h>

namespace fbn::cuda {

// Where a call's kernels go.
struct Queue {
  cudaStream_t stream;
  bool launches_early;  // See early_launch.cuh.
};

}  // namespace fbn::cuda
