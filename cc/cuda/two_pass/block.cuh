// What the two-pass kernels' blocks have in common.
#pragma once

#include "cc/cuda/common/arithmetic.cuh"

namespace fbn::cuda {

inline dim3 Grid(const Tiling& t) { return dim3(t.slices, t.parts); }

// From `coefficients`, or if that is null from the vectors in args.
template <class Tile, class Args, class Real>
FBN_DEVICE ItemArithmetic<Tile> LoadArithmetic(const Problem& p, const Args& args, const Tiling& t,
                                               const Tile& tile, const Real* coefficients) {
  __shared__ SliceCoefficients<Real> slice;
  constexpr int kUsed = kIsBackward<Args> ? kCoefficients : kSlope;
  const int64_t channel = int64_t{blockIdx.x} * t.width + threadIdx.x;
  if (threadIdx.x < t.width && channel < p.channels) {
    if (coefficients) {
      FBN_UNROLLED(row, kUsed)
      slice.values[row][threadIdx.x] = coefficients[row * p.channels + channel];
    } else if constexpr (kIsBackward<Args>) {
      slice.Set(threadIdx.x, BackwardChannel<Real>(p, args, channel).affine());
    } else {
      slice.Set(threadIdx.x, GivenNormalization<Real>(p, args, channel).affine());
    }
  }
  __syncthreads();
  return {tile, slice};
}

}  // namespace fbn::cuda
