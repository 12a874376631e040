// BlockSums for planes, and for short planes.
#pragma once

#include "cc/cuda/sums/sums.cuh"

namespace fbn::cuda {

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
    FBN_UNROLLED(i, kVector) AddTerms<kBackward>(u[i], v[i], shift_, first_, second_);
  }

  // These two are for a ragged plane. `owned` has a bit for each element that counts.
  FBN_DEVICE void Start(const Values& x, unsigned owned) {
    const bool begins_late = owned != 0 && owned % 2 == 0;
    if (!kBackward) total_.pivot = shift_ = begins_late ? x[kVector - 1] : x[0];
  }

  FBN_DEVICE void Add(const Values& u, const Values& v, unsigned owned) {
    count_ += __popc(owned);
    FBN_UNROLLED(i, kVector) {
      if (owned & 1U << i) AddTerms<kBackward>(u[i], v[i], shift_, first_, second_);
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
    AddAcrossLanes(kWarp, warp.count, warp.first, warp.second);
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
    FBN_UNROLLED(i, kVector) AddTerms<kBackward>(u[i], v[i], shift_[i], first_[i], second_[i]);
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

}  // namespace fbn::cuda
