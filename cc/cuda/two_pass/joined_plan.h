// How the kernel that joins the two passes is launched.
#pragma once

#include <optional>

#include "cc/cuda/common/tiling.h"

namespace fbn::cuda {

inline constexpr int kJoinedScratchBytes = 19 << 10;  // Shared memory besides the stash.

struct JoinedPlan {
  Tiling tiling;
  int64_t slices;      // Of all samples.
  int slices_at_once;  // The grid is this x parts.
  bool cooperates;     // Or else each block is on its own, and there is one round.
  bool delegates;      // One warp merges each channel or group, and not every block that needs it.
  int kept_steps;      // In shared memory.
  bool streams;  // So little stays in the cache that hints, which slow memory by 3%, do not pay.
  int prefetched_steps;  // Of the next round.
  int shared_bytes;
  int most_shared_bytes;  // Of any plan for this GPU.
};

// Empty where separate kernels are needed, or faster. For a group norm, `p` is the problem of one
// of its `samples`. `alignment` is as in tiling.h.
std::optional<JoinedPlan> PlanJoined(const Problem& p, int64_t samples, bool backward,
                                     uintptr_t alignment, const Device& device);

}  // namespace fbn::cuda
