// What only a kernel can find out about the current GPU.
#pragma once

#include <cuda_runtime_api.h>

namespace fbn::cuda {

// The compute capability that its code was compiled for, such as 80.
cudaError_t CompiledArchitecture(int* architecture);

// Whether it grants a cooperative launch of this size, which it may not when it is shared.
bool GrantsCooperativeLaunch(int blocks, int shared_bytes);

}  // namespace fbn::cuda
