// What the two-pass kernels' blocks have in common.
#pragma once

#include "cc/core/groups.h"
#include "cc/cuda/common/arithmetic.cuh"
#include "cc/cuda/sums/block_sums.cuh"
#include "cc/cuda/two_pass/workspace.h"

namespace fbn::cuda {

// What a block works on. Only a group norm has more than one sample.
struct Place {
  // In a grid of these dimensions.
  static dim3 Grid(const Tiling& t, int64_t samples = 1) {
    return dim3(samples * t.slices, t.parts);
  }

  static FBN_DEVICE Place OfBlock(const Problem& p, const Tiling& t, unsigned x = blockIdx.x) {
    const unsigned sample = IsGrouped(p) ? x / static_cast<unsigned>(t.slices) : 0;
    return {sample, x - sample * static_cast<unsigned>(t.slices), static_cast<int>(blockIdx.y)};
  }

  template <class Args>
  FBN_DEVICE Args Of(const Problem& p, const Args& args) const {
    return IsGrouped(p) ? ArgsOfSample(p, args, sample) : args;
  }

  // `i` counts within the slice.
  FBN_DEVICE int64_t Column(const Tiling& t, int i) const { return int64_t{slice} * t.width + i; }
  FBN_DEVICE bool Has(const Tiling& t, int i) const {
    return i < t.width && Column(t, i) < t.columns;
  }
  // One that exists.
  FBN_DEVICE int64_t Channel(const Problem& p, const Tiling& t, int i) const {
    const int64_t column = min(Column(t, i), t.columns - 1);
    return t.folds == 1 ? column
                        : static_cast<unsigned>(column) % static_cast<unsigned>(p.channels);
  }

  unsigned sample;
  unsigned slice;
  int part;
};

// Keeps kBatch items loading, from the start. It asks for the next after each kRun that it has
// used.
template <int kBatch, int kRun, class Load>
class ItemQueue {
 public:
  FBN_DEVICE ItemQueue(int steps, const Load& load) : steps_(steps), load_(load) {
    FBN_UNROLLED(i, kBatch) items_[i] = load(i);
  }

  FBN_DEVICE bool IsOver() const { return next_ >= steps_; }

  // Calls use(step, item) for at most `count` more steps, a multiple of kBatch.
  template <class Use>
  FBN_DEVICE void Take(int count, const Use& use) {
#pragma unroll 1
    for (const int end = min(steps_, next_ + count); next_ < end; next_ += kBatch) {
      __builtin_assume(next_ % kBatch == 0);
      FBN_UNROLLED(run, kBatch / kRun) {
        FBN_UNROLLED(j, kRun) {
          if (const int i = run * kRun + j; next_ + i < steps_) use(next_ + i, items_[i]);
        }
        FBN_UNROLLED(j, kRun) items_[run * kRun + j] = load_(next_ + kBatch + run * kRun + j);
      }
    }
  }

  template <class Use>
  FBN_DEVICE void TakeAll(const Use& use) {
    Take(steps_, use);
  }

 private:
  int steps_;
  int next_ = 0;
  const Load& load_;
  decltype(std::declval<Load>()(0)) items_[kBatch];
};

// What `prepare` waits for overlaps the first loads, and `use` gets its result.
template <int kBatch, class Load, class Prepare, class Use>
FBN_DEVICE void ForEachItem(int steps, const Load& load, const Prepare& prepare, const Use& use) {
  ItemQueue<kBatch, kBatch, Load> queue(steps, load);
  const auto prepared = prepare();
  queue.TakeAll([&](int step, const auto& item) { use(step, item, prepared); });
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

// `args` and `coefficients` are the sample's.
template <class Tile, class Args, class Real>
FBN_DEVICE ItemArithmetic<Tile> LoadArithmetic(const Problem& p, const Args& args, const Tiling& t,
                                               const Place& place, const Tile& tile,
                                               const Real* coefficients) {
  __shared__ SliceCoefficients<Real> slice;
  if (place.Has(t, threadIdx.x)) {
    LoadCoefficients(p, args, place.Channel(p, t, threadIdx.x), coefficients, slice, threadIdx.x);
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

// Into the sample's table, from the thread that leads each team.
template <int kThreads>
FBN_DEVICE void StorePartial(const Problem& p, const Tiling& t, const Place& place,
                             const Partial& sums, double* partials) {
  using Crew = Team<kThreads>;
  if (Crew::Member() != 0 || !place.Has(t, Crew::Channel())) return;
  const int64_t channel = place.Channel(p, t, Crew::Channel());
  const unsigned fold =
      t.folds == 1 ? 0 : unsigned(place.Column(t, Crew::Channel())) / unsigned(p.channels);
  TableOfSample(partials, t.TableRows(), p.channels, place.sample)
      .Set(int64_t{place.part} * t.folds + fold, channel, sums);
}

}  // namespace fbn::cuda
