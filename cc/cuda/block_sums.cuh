// Sums a block's items per channel: a stretch of steps in Real, and those sums in float64.
//
// Every thread calls Start with its first item, present or not, then Add with each that is present,
// and Flush whenever due() more steps have passed, and after the last. Finish then gives each
// thread of a channel's team its share of the sums, about one pivot.
#pragma once

#include <limits>

#include "cc/core/partials.h"
#include "cc/cuda/tiles.cuh"

namespace fbn::cuda {

// The adjacent threads that finish one channel of a slice.
template <int kThreads>
struct Team {
  static constexpr int kSize = kThreads / kMostWidth;

  static FBN_DEVICE int Channel() { return threadIdx.x / kSize; }
  static FBN_DEVICE int Member() { return threadIdx.x % kSize; }
};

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

template <class Tile, bool kBackward, int kThreads>
class RowSums {
  using Real = RealOf<typename Tile::T>;
  using Values = Real[Tile::kVector];
  using Crew = Team<kThreads>;
  static constexpr int kVector = Tile::kVector;
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kMostSteps = 64;
  static constexpr int kGrowth = 8;

 public:
  struct Shared {
    // The padding puts a team's reads in different banks.
    alignas(16) Real sums[kBackward ? 2 : 3][kWarps][kMostWidth + kWarp / Crew::kSize];
    int counts[kWarps];
  };

  FBN_DEVICE RowSums(const Problem& /*p*/, const Tiling& t, const Tile& tile, Shared& shared)
      : t_(t), shared_(shared), channel_(tile.channel()) {
    const int steps =
        t.per_step.Divide(kValuesInFirstStretch<typename Tile::T, kBackward> * kWarps);
    due_ = kBackward ? kMostSteps : min(max(steps & ~1, 2), kMostSteps);
    Reset();
  }

  FBN_DEVICE int due() const { return due_; }  // Even.

  FBN_DEVICE void Start(const Values& x) {
    if (!kBackward) FBN_UNROLLED(i, kVector) shift_[i] = FromFirstRow(x[i]);
  }

  // Adds u and u * v; for moments, both are x.
  FBN_DEVICE void Add(const Values& u, const Values& v) {
    ++count_;
    FBN_UNROLLED(i, kVector) {
      const Real term = kBackward ? u[i] : u[i] - shift_[i];
      first_[i] += term;
      second_[i] = fma(term, kBackward ? v[i] : term, second_[i]);
    }
  }

  FBN_DEVICE void Flush(bool is_last) {
    FoldRows();
    Publish();
    __syncthreads();
    if (const int channel = Crew::Channel(); channel < t_.width) {
      constexpr int kShifts = kBackward ? 0 : 2;
      if (!has_pivot_) total_.pivot = shared_.sums[kShifts][0][channel];
      FBN_UNROLLED(i, kWarps / Crew::kSize) {
        const int from = i * Crew::kSize + Crew::Member();
        total_.AddShifted(shared_.counts[from], shared_.sums[kShifts][from][channel],
                          shared_.sums[0][from][channel], shared_.sums[1][from][channel]);
      }
    }
    if (is_last) return;
    has_pivot_ = true;
    if (!kBackward) {
      FBN_UNROLLED(i, kVector)
      shift_[i] = FromFirstRow(NextShift(shift_[i], first_[i], second_[i], count_));
      due_ = min(due_ * kGrowth, kMostSteps);
    }
    Reset();
    __syncthreads();
  }

  FBN_DEVICE SumsOf<kBackward> Finish() const { return total_; }

 private:
  FBN_DEVICE void Reset() {
    FBN_UNROLLED(i, kVector) first_[i] = second_[i] = 0;
    count_ = 0;
  }

  FBN_DEVICE Real FromFirstRow(Real value) const {
    return __shfl_sync(kAllLanes, value, channel_ / kVector);
  }

  // Into the lanes of the warp's first row.
  FBN_DEVICE void FoldRows() {
#pragma unroll 1
    for (int distance = t_.spread; distance < kWarp; distance *= 2) {
      const auto fold = [&](auto& value) {
        const auto other = __shfl_down_sync(kAllLanes, value, distance);
        if (threadIdx.x % kWarp + distance < kWarp) value += other;
      };
      FBN_UNROLLED(i, kVector) fold(first_[i]), fold(second_[i]);
      fold(count_);
    }
  }

  FBN_DEVICE void Publish() const {
    const int lane = threadIdx.x % kWarp;
    const int warp = threadIdx.x / kWarp;
    if (lane >= t_.spread) return;
    const auto put = [&](int row, const Values& values) {
      Real* to = static_cast<Real*>(__builtin_assume_aligned(&shared_.sums[row][warp][channel_],
                                                             kVector > 1 ? 16 : sizeof(Real)));
      FBN_UNROLLED(i, kVector) to[i] = values[i];
    };
    put(0, first_);
    put(1, second_);
    if constexpr (!kBackward) put(2, shift_);
    if (lane == 0) shared_.counts[warp] = count_;
  }

  const Tiling& t_;
  Shared& shared_;
  int channel_;
  int due_;
  int count_;
  bool has_pivot_ = false;
  Values shift_;  // The same in all of a warp's rows.
  Values first_;
  Values second_;
  SumsOf<kBackward> total_;
};

template <class Tile, bool kBackward, int kThreads>
class PlaneSums {
  using Real = RealOf<typename Tile::T>;
  using Values = Real[Tile::kVector];
  using Crew = Team<kThreads>;
  static constexpr int kVector = Tile::kVector;

 public:
  struct Shared {
    double sums[kThreads / kWarp][4];
  };

  FBN_DEVICE PlaneSums(const Problem& /*p*/, const Tiling& t, const Tile& /*tile*/, Shared& shared)
      : t_(t), shared_(shared) {}

  FBN_DEVICE int due() const {
    return kValuesInFirstStretch<typename Tile::T, kBackward> / kVector;
  }

  FBN_DEVICE void Start(const Values& x) {
    if (!kBackward) total_.pivot = shift_ = x[0];
  }

  FBN_DEVICE void Add(const Values& u, const Values& v) {
    count_ += kVector;
    FBN_UNROLLED(i, kVector) {
      const Real term = kBackward ? u[i] : u[i] - shift_;
      first_ += term;
      second_ = fma(term, kBackward ? v[i] : term, second_);
    }
  }

  FBN_DEVICE void Flush(bool /*is_last*/) {
    total_.AddShifted(count_, shift_, first_, second_);
    if (!kBackward) shift_ = NextShift(shift_, first_, second_, count_);
    first_ = second_ = count_ = 0;
  }

  FBN_DEVICE SumsOf<kBackward> Finish() const {
    SumsOf<kBackward> warp{__shfl_sync(kAllLanes, total_.pivot, 0)};
    warp.AddShifted(total_.count, total_.pivot, total_.first, total_.second);
    AddAcrossLanes<kWarp>(warp);
    if (threadIdx.x % kWarp == 0) {
      double* to = shared_.sums[threadIdx.x / kWarp];
      to[0] = warp.count, to[1] = warp.pivot, to[2] = warp.first, to[3] = warp.second;
    }
    __syncthreads();
    SumsOf<kBackward> share;
    if (Crew::Channel() < t_.width) {
      const auto* warps = shared_.sums + Crew::Channel() * t_.spread;
      share.pivot = warps[0][1];
      for (int i = Crew::Member(); i < t_.spread; i += Crew::kSize) {
        share.AddShifted(warps[i][0], warps[i][1], warps[i][2], warps[i][3]);
      }
    }
    return share;
  }

 private:
  const Tiling& t_;
  Shared& shared_;
  int count_ = 0;
  Real shift_ = 0;
  Real first_ = 0;
  Real second_ = 0;
  SumsOf<kBackward> total_;
};

// A thread sums two channels: that of its items' first element, and that of any others.
template <class Tile, bool kBackward, int kThreads>
class ShortPlaneSums {
  using Real = RealOf<typename Tile::T>;
  using Values = Real[Tile::kVector];
  using Crew = Team<kThreads>;
  static constexpr int kVector = Tile::kVector;

 public:
  struct Shared {
    double2 sums[2][kThreads];
    Real pivots[kMostWidth];
  };

  FBN_DEVICE ShortPlaneSums(const Problem& p, const Tiling& t, const Tile& tile, Shared& shared)
      : t_(t), shared_(shared), inner_(p.inner), rows_(tile.rows()), channel_(tile.channel(0)) {
    FBN_UNROLLED(i, kVector) leading_ += tile.channel(i) == channel_;
  }

  FBN_DEVICE int due() const {
    return kValuesInFirstStretch<typename Tile::T, kBackward> / kVector;
  }

  FBN_DEVICE void Start(const Values& x) {
    if (kBackward) return;
    FBN_UNROLLED(i, kVector) {
      shift_[i] = i < leading_ ? x[0] : x[kVector - 1];
      const int column = threadIdx.x * kVector + i;
      const int channel = channel_ + (i >= leading_);
      if (threadIdx.x < t_.spread && column == channel * inner_) shared_.pivots[channel] = x[i];
    }
    __syncthreads();
    totals_[0].pivot = shared_.pivots[channel_];
    totals_[1].pivot = shared_.pivots[channel_ + (leading_ < kVector)];
  }

  FBN_DEVICE void Add(const Values& u, const Values& v) {
    ++steps_;
    FBN_UNROLLED(i, kVector) {
      const Real term = kBackward ? u[i] : u[i] - shift_[i];
      first_[i] += term;
      second_[i] = fma(term, kBackward ? v[i] : term, second_[i]);
    }
  }

  FBN_DEVICE void Flush(bool /*is_last*/) {
    FBN_UNROLLED(half, 2) {
      const auto belongs = [&](int i) { return (i >= leading_) == half; };
      const int count = steps_ * (half ? kVector - leading_ : leading_);
      const Real shift = shift_[half ? kVector - 1 : 0];
      Real first = 0, second = 0;
      FBN_UNROLLED(i, kVector) {
        if (belongs(i)) first += first_[i], second += second_[i];
      }
      totals_[half].AddShifted(count, shift, first, second);
      FBN_UNROLLED(i, kVector) {
        if (!kBackward && belongs(i)) shift_[i] = NextShift(shift, first, second, count);
      }
    }
    FBN_UNROLLED(i, kVector) first_[i] = second_[i] = 0;
    steps_ = 0;
  }

  FBN_DEVICE SumsOf<kBackward> Finish() const {
    FBN_UNROLLED(half, 2)
    shared_.sums[half][threadIdx.x] = {totals_[half].first, totals_[half].second};
    __syncthreads();
    SumsOf<kBackward> share;
    if (const int channel = Crew::Channel(); channel < t_.width) {
      if (!kBackward) share.pivot = shared_.pivots[channel];
      const int begin = channel * inner_;
      for (int item = begin / kVector + Crew::Member(); item * kVector < begin + inner_;
           item += Crew::kSize) {
        const double2* sums = shared_.sums[item * kVector < begin] + item;
        for (int row = 0; row < t_.step; ++row) {
          share.first += sums[row * t_.spread].x;
          share.second += sums[row * t_.spread].y;
        }
        const int elements = min((item + 1) * kVector, begin + inner_) - max(item * kVector, begin);
        share.count += elements * rows_;
      }
    }
    return share;
  }

 private:
  const Tiling& t_;
  Shared& shared_;
  int inner_;
  int rows_;
  int channel_;
  int leading_ = 0;  // The elements of an item that are of channel_.
  int steps_ = 0;
  Values shift_ = {};
  Values first_ = {};
  Values second_ = {};
  SumsOf<kBackward> totals_[2];
};

template <class Tile, bool kBackward, int kThreads>
using BlockSums = std::conditional_t<
    Tile::kLayout == Layout::kRows, RowSums<Tile, kBackward, kThreads>,
    std::conditional_t<Tile::kLayout == Layout::kPlanes, PlaneSums<Tile, kBackward, kThreads>,
                       ShortPlaneSums<Tile, kBackward, kThreads>>>;

}  // namespace fbn::cuda
