// What the one-kernel path keeps on chip, and how it is launched.
#pragma once

#include <optional>

#include "cc/core/reserve.h"
#include "cc/cuda/common/tiling.h"

namespace fbn::cuda {

inline constexpr int kPair = 2;
inline constexpr int kRingScratchBytes = 10 << 10;  // Shared memory besides the slots.
inline constexpr int kMostMessagesPerMerger = 5;

// What the one-kernel path keeps on chip, in pairs of items per thread.
struct RingShape {
  int slots;       // In shared memory, at most.
  int side_slots;  // For forward's side input, which is read once.
  int registers;
  int depth;  // Loads in flight. More would only delay the first arithmetic, and every exchange.
  int second_depth;  // The same in the second pass.
  int inputs;        // Tensors in an item.
  bool has_mask;

  constexpr int SlotBytes(int item_bytes) const {
    return kPair * kRingThreads * (inputs * item_bytes + (has_mask ? 4 : 0));
  }
};

// What the ring holds for an add.
enum class RingExtra { kNothing, kSideInput, kMask };

constexpr RingExtra RingExtraFor(const Problem& p, bool backward) {
  if (backward && KeepsMask(p)) return RingExtra::kMask;
  const bool reads_side = backward ? RereadsSideInput(p) : p.has_side_input;
  return reads_side ? RingExtra::kSideInput : RingExtra::kNothing;
}

// The slots fill Hopper's shared memory, and the registers what the arithmetic leaves free.
constexpr RingShape RingShapeFor(bool backward, RingExtra extra) {
  const bool has_side = extra == RingExtra::kSideInput;
  RingShape shape{};
  if (backward && has_side) {
    shape.inputs = 3;
    shape.slots = 9;
    shape.registers = 5;
    shape.depth = 2;
    shape.second_depth = 3;
  } else if (backward) {
    shape.inputs = 2;
    shape.has_mask = extra == RingExtra::kMask;
    shape.slots = shape.has_mask ? 12 : 13;  // The mask's words take the room of one.
    shape.registers = 9;
    shape.depth = 3;
    shape.second_depth = 5;
  } else {
    shape.inputs = 1;
    shape.side_slots = has_side ? 4 : 0;
    shape.slots = 27 - shape.side_slots;
    shape.registers = has_side ? 19 : 21;
    shape.depth = 5;
    shape.second_depth = has_side ? shape.side_slots : 8;  // Each load in flight needs its slot.
  }
  return shape;
}

struct RingPlan {
  Tiling tiling;
  int groups;  // Slices in flight. The grid is groups x parts.
  int slots;
  int l2_pairs;    // Of the pairs that a thread reads twice, how many L2 is asked to keep.
  int prefetched;  // Pairs fetched to L2 during the exchange.
  bool streams;    // So little stays in L2 that hints, which slow memory by 2%, do not pay.
  int shared_bytes;
  int log_mergers;  // Of the threads that add up one channel's messages. See exchange.cuh.
  bool delegates;
};

// Empty if the problem is one for the two-pass path. `alignment` is as in tiling.h.
std::optional<RingPlan> PlanRing(const Problem& p, bool backward, uintptr_t alignment,
                                 const Device& device);

}  // namespace fbn::cuda
