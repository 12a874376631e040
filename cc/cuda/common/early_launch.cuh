// From compute capability 9.0, a kernel's launch can overlap the end of the kernel before it.
#pragma once

#include "cc/cuda/common/item.cuh"
#include "cc/cuda/common/queue.h"

namespace fbn::cuda {

// In a kernel that may launch early, this must precede every access to global memory.
FBN_DEVICE void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Launch {
  template <class... Arguments>
  cudaError_t operator()(void (*kernel)(Arguments...), std::decay_t<Arguments>... arguments) const {
    cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeCooperative},
                                         {cudaLaunchAttributeProgrammaticStreamSerialization}};
    attributes[0].val.cooperative = is_cooperative;
    attributes[1].val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{grid,         threads,    shared_bytes,
                                    queue.stream, attributes, 1U + queue.launches_early};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  }

  dim3 grid;
  dim3 threads;
  Queue queue;
  bool is_cooperative = false;
  size_t shared_bytes = 0;
};

}  // namespace fbn::cuda
