// How the two-pass path is launched.
#pragma once

#include "cc/core/reserve.h"
#include "cc/cuda/common/tiling.h"

namespace fbn::cuda {

inline constexpr int kTwoPassThreads = 512;
inline constexpr int kPoolingThreads = 256;  // Each holds a whole window in its registers.
// That share a multiprocessor.
constexpr int TwoPassBlocks(bool backward) { return backward ? 1 : 2; }
constexpr int PoolingBlocks(int vector) { return vector == 1 ? 4 : 2; }

// Whether backward reads only x, dy and the mask, and dz is what passes the activation.
constexpr bool IsUsual(const Problem& p, const BackwardArgs& args) {
  return p.training && !Pools(p) && !RereadsSideInput(p) && !(AddsAfter(p) && args.dz);
}

// `alignment` is as in tiling.h. The tensors are not empty. For a group norm, `p` is the problem of
// one of its `samples`.
Tiling PlanSums(const Problem& p, int64_t samples, bool backward, uintptr_t alignment,
                const Device& device);
Tiling PlanElementwise(const Problem& p, int64_t samples, bool backward, uintptr_t alignment,
                       const Device& device);
// Its rows are y's in forward, and the cells of cc/core/pooling.h in backward.
Tiling PlanPooled(const Problem& p, bool backward, uintptr_t alignment, const Device& device);
// Of one sample, for a warp.
Tiling PlanSampleSums(const Problem& p, uintptr_t alignment, const Device& device);
Tiling PlanGated(const Problem& p, uintptr_t alignment, const Device& device);

}  // namespace fbn::cuda
