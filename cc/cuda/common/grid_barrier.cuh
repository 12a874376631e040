// A barrier among all the blocks of a cooperative launch.
#pragma once

#include <cooperative_groups.h>

#include "cc/cuda/common/item.cuh"

namespace fbn::cuda {

// In two halves, where CUDA has them.
class GridBarrier {
 public:
#if CUDART_VERSION >= 12030
  FBN_DEVICE void Arrive() { token_ = cooperative_groups::this_grid().barrier_arrive(); }
  FBN_DEVICE void Wait() { cooperative_groups::this_grid().barrier_wait(std::move(token_)); }

 private:
  cooperative_groups::grid_group::arrival_token token_{};
#else
  FBN_DEVICE void Arrive() { __syncthreads(); }
  FBN_DEVICE void Wait() { cooperative_groups::this_grid().sync(); }
#endif
};

}  // namespace fbn::cuda
