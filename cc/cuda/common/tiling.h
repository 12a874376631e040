// How a tensor is dealt out to blocks and threads. Host code plans it; tiles.cuh follows it.
//
// The channels are cut into slices, and each channel's values into parts. A block takes one part
// of one slice, in steps. In each step a thread takes one item: a vector of adjacent elements.
#pragma once

#include "cc/core/problem.h"

namespace fbn::cuda {

inline constexpr int kWarp = 32;
// Few threads with many registers each: those that the arithmetic leaves free hold data.
inline constexpr int kRingThreads = 256;
inline constexpr int kMostWidth = 64;  // Channels per slice.
inline constexpr int kVectorBytes = 16;
inline constexpr int kLineLanes = 8;  // The vectors in a cache line.
// Keeps the index of a unit within its part below 2^31.
inline constexpr int64_t kMostChunk = int64_t{1} << 30;

// What launch sizes are chosen from.
struct Device {
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that one block can have.
  int l2_bytes = 0;
  int gigabytes_per_second = 0;       // Of its memory, in theory.
  bool cooperates = false;            // A launch can be sure that all of its blocks run at once.
  bool copies_async = false;          // Our code for it has cp.async.
  bool cooperates_in_graphs = false;  // Under MPS, a conditional CUDA graph must not hold that.
  bool launches_early = false;        // A launch may overlap the kernel before.
};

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

// What an item holds.
enum class Layout {
  kRows,         // One value of each of several channels.
  kPlanes,       // Values of one channel.
  kShortPlanes,  // Values of one or two. A row is the slice's planes of one sample.
};

struct Tiling {
  Layout layout;
  int vector;  // Elements per item.
  int spread;  // For kPlanes, warps per channel. Otherwise, threads per row.
  int width;   // Columns per slice.
  int step;    // Units per step. A unit is an item for kPlanes, and otherwise a row.
  int rows_per_warp;
  int parts;
  // Where a row is no whole number of vectors, `folds` of them count as one. So a channel is that
  // many columns, and has that many Partials in each part.
  int folds;
  int64_t columns;
  bool is_ragged;  // Planes begin and end inside vectors, of which they take only their share.
  int64_t slices;
  int64_t units;  // Per column.
  // Parts of planes are runs of `chunk` units. Parts of rows take turns, a step each, so that the
  // blocks sweep through memory together: those from `first_short` on have a step fewer.
  int chunk;
  int first_short;
  int final_part;  // It has the channel's last unit, and lacks `missing` more.
  int missing;
  uint32_t plane_units;  // For kPlanes, capped.
  Divisor per_plane;     // By plane_units, or for kShortPlanes by the plane's elements.
  Divisor per_spread;
  Divisor per_step;
  // Whether a thread, or two neighbours, fill a byte of the ReLU mask. If not, it starts as zeros.
  bool fills_mask_bytes;

  constexpr int64_t TableRows() const { return int64_t{parts} * folds; }
  constexpr int UnitsIn(int part) const {
    return chunk - (part >= first_short ? step : 0) - (part == final_part ? missing : 0);
  }
  constexpr int StepsFor(int count) const {
    return static_cast<int>(per_step.Divide(count + step - 1));
  }
};

// These depend on the problem alone. For a group norm they are one sample's, of `samples`.
int64_t MostParts(const Problem& p, int64_t samples = 1);
int64_t MostTableRows(const Problem& p, int64_t samples = 1);  // Of the workspace's PartialTable.

// Whether a channel's values lie side by side.
constexpr bool IsPlanar(const Problem& p) { return p.inner > 1 || p.channels == 1; }

// Elements per item. `alignment` is the bitwise or of the tensors' addresses.
int ChooseVector(const Problem& p, uintptr_t alignment);
// The same for kernels that can fold rows, and have ragged planes.
int ChooseAnyVector(const Problem& p, uintptr_t alignment);

// The ways to slice a tensor that is not empty, for a block of `threads`. Each awaits Split.
Tiling SliceRows(const Problem& p, int vector, int threads, int64_t most_lanes);
Tiling SlicePlanes(const Problem& p, int vector, int threads, int warps_per_channel);
// `width` planes are a whole number of mask bytes.
Tiling SliceShortPlanes(const Problem& p, int vector, int threads, int width);

// Into at most `parts`, none of them empty.
Tiling Split(Tiling t, int64_t parts);

}  // namespace fbn::cuda
