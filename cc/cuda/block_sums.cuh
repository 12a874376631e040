// Sums a block's items per channel: a few at a time in Real, and those sums in float64.
// The result goes to the channel's team: kTeam adjacent threads, which all get the same bits.
#pragma once

#include "cc/core/partials.h"
#include "cc/cuda/tiles.cuh"

namespace fbn::cuda {

inline constexpr int kTeam = kThreads / kMostWidth;

FBN_DEVICE int TeamChannel() { return threadIdx.x / kTeam; }  // Within the slice.
FBN_DEVICE int TeamMember() { return threadIdx.x % kTeam; }

template <bool kBackward>
using SumsOf = std::conditional_t<kBackward, GradientSums, MomentSums>;

// The lanes' sums have one pivot.
template <int kLanes, class Sums>
FBN_DEVICE void AddAcrossLanes(Sums& sums) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    sums.count += __shfl_xor_sync(kAllLanes, sums.count, distance);
    sums.first += __shfl_xor_sync(kAllLanes, sums.first, distance);
    sums.second += __shfl_xor_sync(kAllLanes, sums.second, distance);
  }
}

// How many values are summed in Real. Moments are shifted by one of those values; if it is an
// outlier, rounding errors grow by this factor.
template <class T, bool kBackward>
inline constexpr int kValuesPerFlush = kBackward        ? 256
                                       : sizeof(T) == 2 ? 256
                                                        : 32;

// Every thread of the block makes the same calls, with or without an item.
template <class Tile, bool kBackward>
class RowSums {
  using Real = RealOf<typename Tile::T>;
  static constexpr int kVector = Tile::kVector;

 public:
  struct Shared {
    // The padding puts a team's reads in different banks.
    alignas(16) Real sums[kBackward ? 2 : 3][kWarps][kMostWidth + 4];
    int counts[kWarps];
  };

  FBN_DEVICE RowSums(const Tiling& t, const Tile& tile, Shared& shared)
      : t_(t),
        shared_(shared),
        channel_(tile.channel()),
        interval_(
            max(t.per_step.Divide(kValuesPerFlush<typename Tile::T, kBackward> * kWarps), 2U)) {
    Reset();
  }

  // Adds u and u * v; for moments, both are x.
  FBN_DEVICE void Add(const Real (&u)[kVector], const Real (&v)[kVector], bool present) {
    if (--until_flush_ <= 0) {
      if (until_flush_ == 0) Flush();  // It is below 0 only the first time.
      until_flush_ = interval_;
      if (!kBackward)
        FBN_UNROLLED(i, kVector) shift_[i] = __shfl_sync(kAllLanes, u[i], channel_ / kVector);
    }
    if (!present) return;
    ++count_;
    FBN_UNROLLED(i, kVector) {
      const Real term = kBackward ? u[i] : u[i] - shift_[i];
      first_[i] += term;
      second_[i] = fma(term, kBackward ? v[i] : term, second_[i]);
    }
  }

  FBN_DEVICE Partial Finish() {
    Flush();
    AddAcrossLanes<kTeam>(total_);
    return total_.Finish();
  }

 private:
  FBN_DEVICE void Reset() {
    FBN_UNROLLED(i, kVector) first_[i] = second_[i] = 0;
    count_ = 0;
  }

  FBN_DEVICE void Flush() {
    const int lane = threadIdx.x % kWarp;
    const int warp = threadIdx.x / kWarp;
#pragma unroll 1
    for (int distance = t_.spread; distance < kWarp; distance *= 2) {
      const auto fold = [&](auto& value) {
        const auto other = __shfl_down_sync(kAllLanes, value, distance);
        if (lane + distance < kWarp) value += other;
      };
      FBN_UNROLLED(i, kVector) fold(first_[i]), fold(second_[i]);
      fold(count_);
    }
    if (flushed_) __syncthreads();
    if (lane < t_.spread) {
      const auto put = [&](int row, const Real(&values)[kVector]) {
        Real* to = static_cast<Real*>(__builtin_assume_aligned(&shared_.sums[row][warp][channel_],
                                                               kVector > 1 ? 16 : sizeof(Real)));
        FBN_UNROLLED(i, kVector) to[i] = values[i];
      };
      put(0, first_);
      put(1, second_);
      if constexpr (!kBackward) put(2, shift_);
      if (lane == 0) shared_.counts[warp] = count_;
    }
    __syncthreads();
    const int channel = TeamChannel();
    if (channel < t_.width) {
      constexpr int kShifts = kBackward ? 0 : 2;
      if (!flushed_) total_.pivot = shared_.sums[kShifts][0][channel];
      FBN_UNROLLED(i, kWarps / kTeam) {
        const int from = i * kTeam + TeamMember();
        total_.AddShifted(shared_.counts[from], shared_.sums[kShifts][from][channel],
                          shared_.sums[0][from][channel], shared_.sums[1][from][channel]);
      }
    }
    flushed_ = true;
    Reset();
  }

  const Tiling& t_;
  Shared& shared_;
  int channel_;
  int interval_;
  int until_flush_ = 0;
  int count_;
  bool flushed_ = false;
  Real shift_[kVector];  // The warp's first row since the last flush.
  Real first_[kVector];
  Real second_[kVector];
  SumsOf<kBackward> total_;
};

template <class Tile, bool kBackward>
class PlaneSums {
  using Real = RealOf<typename Tile::T>;
  static constexpr int kVector = Tile::kVector;

 public:
  struct Shared {
    double sums[kWarps][4];
  };

  FBN_DEVICE PlaneSums(const Tiling& t, const Tile& /*tile*/, Shared& shared)
      : t_(t), shared_(shared) {}

  FBN_DEVICE void Add(const Real (&u)[kVector], const Real (&v)[kVector], bool present) {
    if (!present) return;
    if (count_ >= kValuesPerFlush<typename Tile::T, kBackward>) Flush();
    if (count_ == 0) shift_ = u[0];
    count_ += kVector;
    FBN_UNROLLED(i, kVector) {
      const Real term = kBackward ? u[i] : u[i] - shift_;
      first_ += term;
      second_ = fma(term, kBackward ? v[i] : term, second_);
    }
  }

  FBN_DEVICE Partial Finish() {
    Flush();
    SumsOf<kBackward> warp{__shfl_sync(kAllLanes, total_.pivot, 0)};
    warp.AddShifted(total_.count, total_.pivot, total_.first, total_.second);
    AddAcrossLanes<kWarp>(warp);
    if (threadIdx.x % kWarp == 0) {
      double* to = shared_.sums[threadIdx.x / kWarp];
      to[0] = warp.count, to[1] = warp.pivot, to[2] = warp.first, to[3] = warp.second;
    }
    __syncthreads();
    SumsOf<kBackward> team;
    if (TeamChannel() < t_.width) {
      const auto* warps = shared_.sums + TeamChannel() * t_.spread;
      team.pivot = warps[0][1];
      for (int i = TeamMember(); i < t_.spread; i += kTeam) {
        team.AddShifted(warps[i][0], warps[i][1], warps[i][2], warps[i][3]);
      }
    }
    AddAcrossLanes<kTeam>(team);
    return team.Finish();
  }

 private:
  FBN_DEVICE void Flush() {
    if (total_.count == 0) total_.pivot = shift_;
    total_.AddShifted(count_, shift_, first_, second_);
    first_ = second_ = count_ = 0;
  }

  const Tiling& t_;
  Shared& shared_;
  int count_ = 0;
  Real shift_ = 0;
  Real first_ = 0;
  Real second_ = 0;
  SumsOf<kBackward> total_;
};

template <class Tile, bool kBackward>
using BlockSums =
    std::conditional_t<Tile::kPlanar, PlaneSums<Tile, kBackward>, RowSums<Tile, kBackward>>;

}  // namespace fbn::cuda
