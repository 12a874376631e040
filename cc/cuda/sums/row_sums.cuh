// BlockSums for rows.
#pragma once

#include "cc/cuda/sums/sums.cuh"

namespace fbn::cuda {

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

  FBN_DEVICE void Add(const Values& u, const Values& v) {
    ++count_;
    FBN_UNROLLED(i, kVector) AddTerms<kBackward>(u[i], v[i], shift_[i], first_[i], second_[i]);
  }

  FBN_DEVICE void Flush(bool is_last) {
    FoldRows();
    Publish();
    __syncthreads();
    if (const int channel = Crew::Channel(); channel < t_.width) {
      constexpr int kShifts = kBackward ? 0 : 2;
      if (total_.count == 0) total_.pivot = shared_.sums[kShifts][0][channel];
      FBN_UNROLLED(i, kWarps / Crew::kSize) {
        const int from = i * Crew::kSize + Crew::Member();
        total_.AddShifted(shared_.counts[from], shared_.sums[kShifts][from][channel],
                          shared_.sums[0][from][channel], shared_.sums[1][from][channel]);
      }
    }
    if (is_last) return;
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
  Values shift_;  // The same in all of a warp's rows.
  Values first_;
  Values second_;
  SumsOf<kBackward> total_;
};

}  // namespace fbn::cuda
