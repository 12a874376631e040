// The reserve that `cpu` and `cuda` share. Training has:
//   double[channels]  what rounding the mean to Real lost
//   the ReLU mask     for add + ReLU: one bit per element, padded with zeros to 32 bits
// With pooling, training and inference then have two tensors like y, each aligned to 16 bytes:
//   the winners       the x that each maximum came from
//   the taps          its place in the window, row by row, or kNoTap
#pragma once

#include "cc/core/problem.h"

namespace fbn {

inline constexpr int64_t kMaskTileChannels = 64;

constexpr bool KeepsMask(const Problem& p) {
  return p.training && AddsBefore(p) && p.activation == FBN_ACTIVATION_RELU;
}

// Whether backward needs the side input to find the activation's slope.
constexpr bool RereadsSideInput(const Problem& p) {
  return AddsBefore(p) && p.activation != FBN_ACTIVATION_NONE && !KeepsMask(p);
}

constexpr size_t MaskBytes(const Problem& p) {
  return KeepsMask(p) ? CeilDiv<int64_t>(Elements(p), 32) * 4 : 0;
}

constexpr size_t ResidualBytes(const Problem& p) {
  return p.training ? p.channels * sizeof(double) : 0;
}

// Where padding won.
inline constexpr int kNoTap = -1;

constexpr size_t WinnersOffset(const Problem& p) { return RoundUp<size_t>(ResidualBytes(p), 16); }
constexpr size_t TapsOffset(const Problem& p) {
  return WinnersOffset(p) + RoundUp<size_t>(ResultBytes(p), 16);
}

constexpr size_t ReserveBytes(const Problem& p) {
  return Pools(p) ? TapsOffset(p) + ResultBytes(p) : ResidualBytes(p) + MaskBytes(p);
}

// Bits follow the elements' order, lowest first, unless the mask is tiled: then they are
// [channels / 64, outer, 64], so that a GPU working on 64 channels writes whole sectors.
constexpr bool MaskIsTiled(const Problem& p) {
  return p.inner == 1 && p.channels % kMaskTileChannels == 0;
}

constexpr int64_t TiledMaskBit(int64_t outer, int64_t row, int64_t channel) {
  return (channel / kMaskTileChannels * outer + row) * kMaskTileChannels +
         channel % kMaskTileChannels;
}

// Null if the problem keeps no mask, or the caller gave no reserve.
constexpr uint8_t* MaskIn(const Problem& p, void* reserve) {
  return KeepsMask(p) && reserve ? static_cast<uint8_t*>(reserve) + ResidualBytes(p) : nullptr;
}

constexpr const uint8_t* MaskIn(const Problem& p, const void* reserve) {
  return MaskIn(p, const_cast<void*>(reserve));
}

}  // namespace fbn
