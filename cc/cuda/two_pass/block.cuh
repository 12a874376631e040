// What the two-pass kernels' blocks have in common.
#pragma once

#include "cc/cuda/common/arithmetic.cuh"
#include "cc/cuda/sums/block_sums.cuh"

namespace fbn::cuda {

inline dim3 Grid(const Tiling& t) { return dim3(t.slices, t.parts); }

// Loads a few items, then uses them, to have enough loads in flight. What `prepare` waits for
// overlaps the first loads, and `use` gets its result.
template <int kBatch, class Load, class Prepare, class Use>
FBN_DEVICE void ForEachItem(int steps, const Load& load, const Prepare& prepare, const Use& use) {
  decltype(load(0)) items[kBatch];
  FBN_UNROLLED(i, kBatch) items[i] = load(i);
  const auto prepared = prepare();
  for (int first = 0; first < steps; first += kBatch) {
    FBN_UNROLLED(i, kBatch) {
      if (first + i < steps) use(first + i, items[i], prepared);
    }
    FBN_UNROLLED(i, kBatch) items[i] = load(first + kBatch + i);
  }
}

// One channel's, from `coefficients`, or if that is null from the vectors in args.
template <class Args, class Real>
FBN_DEVICE void LoadCoefficients(const Problem& p, const Args& args, int64_t channel,
                                 const Real* coefficients, SliceCoefficients<Real>& slice,
                                 int place) {
  constexpr int kUsed = kIsBackward<Args> ? kCoefficients : kSlope;
  if (coefficients) {
    FBN_UNROLLED(row, kUsed) slice.values[row][place] = coefficients[row * p.channels + channel];
  } else if constexpr (kIsBackward<Args>) {
    slice.Set(place, BackwardChannel<Real>(p, args, channel).affine());
  } else {
    slice.Set(place, GivenNormalization<Real>(p, args, channel).affine());
  }
}

template <class Tile, class Args, class Real>
FBN_DEVICE ItemArithmetic<Tile> LoadArithmetic(const Problem& p, const Args& args, const Tiling& t,
                                               const Tile& tile, const Real* coefficients) {
  __shared__ SliceCoefficients<Real> slice;
  const int64_t channel = int64_t{blockIdx.x} * t.width + threadIdx.x;
  if (threadIdx.x < t.width && channel < p.channels) {
    LoadCoefficients(p, args, channel, coefficients, slice, threadIdx.x);
  }
  __syncthreads();
  return {tile, slice};
}

// After the last Flush: the block's sums for the channel of this thread's team.
template <int kThreads, class Sums>
FBN_DEVICE Partial TeamTotal(const Sums& sums) {
  auto total = sums.Finish();
  AddAcrossLanes(Team<kThreads>::kSize, total.count, total.first, total.second);
  return total.Finish();
}

// Whether this thread leads the team of a channel that exists.
template <int kThreads>
FBN_DEVICE bool LeadsChannel(const Problem& p, const Tiling& t, int64_t* channel) {
  using Crew = Team<kThreads>;
  *channel = int64_t{blockIdx.x} * t.width + Crew::Channel();
  return Crew::Member() == 0 && Crew::Channel() < t.width && *channel < p.channels;
}

template <int kThreads>
FBN_DEVICE void StorePartial(const Problem& p, const Tiling& t, const Partial& sums,
                             double* partials) {
  if (int64_t channel = 0; LeadsChannel<kThreads>(p, t, &channel)) {
    PartialTable<double>{partials, t.parts, p.channels}.Set(blockIdx.y, channel, sums);
  }
}

}  // namespace fbn::cuda
