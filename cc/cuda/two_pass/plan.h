// How the two-pass path is launched.
#pragma once

#include <optional>

#include "cc/cuda/common/tiling.h"

namespace fbn::cuda {

inline constexpr int kTwoPassThreads = 512;
inline constexpr int kPoolingThreads = 256;  // Each holds a whole window in its registers.
// That share a multiprocessor.
constexpr int PoolingBlocks(int vector) { return vector == 1 ? 4 : 2; }

// `alignment` is as in tiling.h. The tensors are not empty.
Tiling PlanSums(const Problem& p, uintptr_t alignment, const Device& device);
Tiling PlanElementwise(const Problem& p, bool backward, uintptr_t alignment, const Device& device);
// For both passes in one kernel. Empty unless whole channels keep every multiprocessor busy.
std::optional<Tiling> PlanWholeChannels(const Problem& p, uintptr_t alignment,
                                        const Device& device);
// Its rows are y's in forward, and the cells of cc/core/pooling.h in backward.
Tiling PlanPooled(const Problem& p, bool backward, uintptr_t alignment, const Device& device);
// Of one sample, for a warp.
Tiling PlanSampleSums(const Problem& p, uintptr_t alignment, const Device& device);
Tiling PlanGated(const Problem& p, uintptr_t alignment, const Device& device);

}  // namespace fbn::cuda
