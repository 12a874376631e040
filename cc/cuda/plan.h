// How a tensor is dealt out to blocks and threads. Host code plans it; tiles.cuh follows it.
//
// The channels are cut into slices, and each channel's values into parts. A block takes one part
// of one slice, in steps. In each step a thread takes one item: a vector of adjacent elements.
#pragma once

#include <optional>

#include "cc/core/problem.h"
#include "cc/cuda/device.h"

namespace fbn::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 512;
inline constexpr int kWarps = kThreads / kWarp;
inline constexpr int kMostWidth = 64;  // Channels per slice.
inline constexpr int kVectorBytes = 16;

// Divides numbers below 2^31 by a multiply and a shift.
struct Divisor {
  static constexpr Divisor Of(uint32_t value) {
    uint32_t shift = 31;
    while ((uint64_t{1} << (shift - 31)) < value) ++shift;
    return {static_cast<uint32_t>(CeilDiv<uint64_t>(uint64_t{1} << shift, value)), shift};
  }

  constexpr uint32_t Divide(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * reciprocal >> shift);
  }

  uint32_t reciprocal;
  uint32_t shift;
};

struct Tiling {
  bool planar;  // An item holds values of one channel, and not one value of each of several.
  int vector;   // Elements per item.
  int spread;   // Planar: warps per channel. Otherwise: lanes per row.
  int width;    // Channels per slice.
  int step;     // Units per step. A unit is an item if planar, and otherwise a row.
  int parts;
  int64_t slices;
  int64_t units;  // Per channel.
  // Planar parts are runs of `chunk` units. Parts of rows take turns, a step each, so that the
  // blocks sweep through memory together: those from `first_short` on have a step fewer.
  int chunk;
  int first_short;
  int final_part;  // It has the channel's last unit, and lacks `missing` more.
  int missing;
  uint32_t plane_units;  // Planar: units per plane, capped.
  Divisor per_plane;
  Divisor per_spread;
  Divisor per_step;
  // Whether a thread, or two neighbours, fill a byte of the ReLU mask. If not, it starts as zeros.
  bool fills_mask_bytes;

  constexpr int UnitsIn(int part) const {
    return chunk - (part >= first_short ? step : 0) - (part == final_part ? missing : 0);
  }
  constexpr int StepsFor(int count) const {
    return static_cast<int>(per_step.Divide(count + step - 1));
  }
};

// What the one-kernel path keeps on chip, in items per thread.
struct RingShape {
  int slots;       // In shared memory, at most.
  int side_slots;  // For forward's side input, which is read once.
  int registers;
  int depth;   // Loads in flight. More would only delay the first arithmetic, and every exchange.
  int inputs;  // Tensors in an item.
  bool has_mask;
  int scratch_bytes;  // Other shared memory.

  constexpr int SlotBytes(int item_bytes) const {
    return kThreads * (inputs * item_bytes + (has_mask ? 4 : 0));
  }
};

// The slots fill Hopper's shared memory, and the registers what the arithmetic leaves free: a
// spill goes to L2, and cost forward 10% at 16.
constexpr RingShape RingShapeFor(bool backward, bool adds) {
  if (backward) return {adds ? 12 : 13, 0, 5, 3, 2, adds, 10 << 10};
  return {adds ? 22 : 26, adds ? 4 : 0, adds ? 12 : 14, 5, 1, false, 15 << 10};
}

struct RingPlan {
  Tiling tiling;
  int groups;  // Slices in flight. The grid is groups x parts.
  int slots;
  int l2_items;  // Of the items that a thread reads twice, how many L2 is asked to keep.
  int shared_bytes;
  bool delegates;  // See exchange.cuh.
};

// The rows of the workspace's PartialTable. Depends on the problem alone.
int64_t MostParts(const Problem& p);

// `alignment` is the bitwise or of the tensors' addresses. The tensors are not empty.
Tiling PlanSums(const Problem& p, uintptr_t alignment, const Device& device);
Tiling PlanElementwise(const Problem& p, uintptr_t alignment, const Device& device);
std::optional<RingPlan> PlanRing(const Problem& p, bool backward, uintptr_t alignment,
                                 const Device& device);

}  // namespace fbn::cuda
