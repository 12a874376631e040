// What the layouts' sums have in common. See block_sums.cuh.
#pragma once

#include <limits>

#include "cc/core/partials.h"
#include "cc/cuda/common/tiles.cuh"

namespace fbn::cuda {

// The adjacent threads that finish one channel of a slice.
template <int kThreads>
struct Team {
  static constexpr int kSize = kThreads / kMostWidth;

  static FBN_DEVICE int Channel() { return threadIdx.x / kSize; }
  static FBN_DEVICE int Member() { return threadIdx.x % kSize; }
};

// Adds up each value within aligned groups of `lanes`, a power of two.
template <class... Doubles>
FBN_DEVICE void AddAcrossLanes(int lanes, Doubles&... values) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) break;
    ((values += __shfl_xor_sync(kAllLanes, values, distance)), ...);
  }
}

// Adds u and u * v; for moments, both are x, less the shift.
template <bool kBackward, class Real>
FBN_DEVICE void AddTerms(const Real& u, const Real& v, const Real& shift, Real& first,
                         Real& second) {
  const Real term = kBackward ? u : u - shift;
  first += term;
  second = fma(term, kBackward ? v : term, second);
}

// Moments are shifted by one of the first stretch's values. If that is an outlier, rounding errors
// grow by this factor, until NextShift moves it.
template <class T, bool kBackward>
inline constexpr int kValuesInFirstStretch = kBackward || sizeof(T) == 2 ? 256 : 32;

// Moves a shift that lay three deviations from a stretch's mean most of the way there. The move has
// four bits, so that sums of values with few bits stay exact.
template <class Real>
FBN_DEVICE Real NextShift(Real shift, Real sum, Real squares, int count) {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  Real move = sum * __fdividef(1, count);
  const bool misled = move * sum > static_cast<Real>(0.9) * squares;
  Bits bits;
  memcpy(&bits, &move, sizeof(bits));
  bits &= ~Bits{0} << (std::numeric_limits<Real>::digits - 4);
  memcpy(&move, &bits, sizeof(bits));
  return misled ? shift + move : shift;
}

}  // namespace fbn::cuda
