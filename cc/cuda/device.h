#pragma once

#include <cuda_runtime_api.h>

#include "cc/core/status.h"

namespace fbn::cuda {

// What launch sizes are chosen from.
struct Device {
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that one block can have.
  int l2_bytes = 0;
  bool runs_ring = false;       // Has cooperative launch, and our code for it has cp.async.
  bool launches_early = false;  // A cooperative launch may overlap the kernel before.
};

Status FromCuda(cudaError_t error, const char* action);

Status CheckForDevices();

// The calling thread's current GPU.
Status CurrentDevice(Device* device);

std::string DescribeDevices();

}  // namespace fbn::cuda
