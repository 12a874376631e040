#pragma once

#include <cuda_runtime_api.h>

#include "cc/core/status.h"
#include "cc/cuda/common/tiling.h"

namespace fbn::cuda {

Status FromCuda(cudaError_t error, const char* action);

Status CheckForDevices();

// The calling thread's current GPU.
Status CurrentDevice(Device* device);

std::string DescribeDevices();

}  // namespace fbn::cuda
