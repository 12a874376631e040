#pragma once

#include <cuda_runtime_api.h>

#include "cc/core/status.h"
#include "cc/cuda/common/tiling.h"

namespace fbn::cuda {

Status FromCuda(cudaError_t error, const char* action);

Status CheckForDevices();

// The calling thread's current GPU. Asking whether it cooperates waits for other streams, once.
Status CurrentDevice(bool may_cooperate, Device* device);

// Lets a kernel have that much dynamic shared memory. Each kernel must always ask for the same.
cudaError_t AllowSharedBytes(const void* kernel, int bytes);

bool IsCapturing(cudaStream_t stream);

std::string DescribeDevices();

}  // namespace fbn::cuda
