// Writes a warp's bits of the ReLU mask.
#pragma once

#include "cc/cuda/common/tiles.cuh"

namespace fbn::cuda {

// One block calls it. With Tiling::fills_mask_bytes, nothing else writes it. `mask` may be null.
FBN_DEVICE void ClearMaskPadding(const Problem& p, const Tiling& t, uint8_t* mask) {
  if (!mask || !t.fills_mask_bytes || threadIdx.x != 0) return;
  for (size_t byte = Elements(p) / 8; byte < MaskBytes(p); ++byte) mask[byte] = 0;
}

// Every lane calls it, with or without an item.
template <class Tile>
FBN_DEVICE void WriteMask(const Tiling& t, const Tile& tile, int item, uint8_t* mask,
                          unsigned bits) {
  constexpr int kVector = Tile::kVector;
  __builtin_assume(__isGlobal(mask));
  const auto first_bit = tile.MaskBit(item);
  const bool present = tile.Has(item);
  if constexpr (Tile::kIsRagged) bits &= tile.Owned(item);
  if constexpr (kVector == 8 && Tile::kIsRagged) {
    if (present && tile.Owned(item) == kWholeItem<Tile>) {
      mask[first_bit >> 3] = bits;
    } else if (present) {
      atomicOr(reinterpret_cast<unsigned*>(mask) + (first_bit >> 5), bits << (first_bit & 31));
    }
  } else if constexpr (kVector == 8) {
    if (present) mask[first_bit >> 3] = bits;
  } else if (kVector == 4 && t.fills_mask_bytes) {
    bits |= __shfl_down_sync(kAllLanes, bits, 1) << 4;
    if (present && threadIdx.x % 2 == 0) mask[first_bit >> 3] = bits;
  } else {
    // The first of each run of lanes that share a word writes for them all.
    const int64_t word = present ? int64_t{first_bit >> 5} : -1;
    bits <<= first_bit & 31;
    const int lane = threadIdx.x % kWarp;
    const bool leads = __shfl_up_sync(kAllLanes, word, 1) != word || lane == 0;
    const unsigned later_leaders = __ballot_sync(kAllLanes, leads) >> lane >> 1;
    const int followers = later_leaders ? __ffs(later_leaders) - 1 : kWarp - 1 - lane;
#pragma unroll
    for (int distance = 1; distance < kWarp / kVector; distance *= 2) {
      const unsigned other = __shfl_down_sync(kAllLanes, bits, distance);
      if (distance <= followers) bits |= other;
    }
    if (present && leads) atomicOr(reinterpret_cast<unsigned*>(mask) + word, bits);
  }
}

}  // namespace fbn::cuda
