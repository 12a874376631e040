// The kernels with a sample index. Compiled once per FBN_TYPE.
//
// A sample may have only a few dozen pixels, so here a warp does what a block does elsewhere: it
// takes one part of one slice, of one sample. threadIdx.x is the lane, as the tiles expect.
#include "cc/core/samples.h"
#include "cc/cuda/common/compact_activation.cuh"
#include "cc/cuda/common/early_launch.cuh"
#include "cc/cuda/two_pass/block.cuh"
#include "cc/cuda/two_pass/launch.h"

namespace fbn::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlocks = 4;  // On one multiprocessor, at least.
constexpr int kBatch = 4;
constexpr int kStretch = 64;  // Steps that are summed in Real.

// `one` is the problem of one sample.
template <class Tile>
class WarpWork {
 public:
  using Math = ItemArithmetic<Tile>;
  using Real = typename Math::Real;
  using Item = typename Math::Item;
  using Vector = Unpacked<typename Tile::T, Tile::kVector>;

  FBN_DEVICE WarpWork(const Problem& one, const Tiling& t)
      : WarpWork(one, t, int64_t{blockIdx.x} * kWarps + threadIdx.y) {}

  FBN_DEVICE Item Load(const void* tensor, int k) const {
    return tile.Has(k) ? Item::Load(tensor, start_ + tile.Index(k)) : Item{};
  }
  FBN_DEVICE void Store(const typename Math::Values& values, void* tensor, int k) const {
    if (tile.Has(k)) Item::Round(values).Store(tensor, start_ + tile.Index(k));
  }

  // Calls function(place in the slice, channel), with the channels dealt out to the lanes.
  template <class Function>
  FBN_DEVICE void ForEachChannel(const Function& function) const {
    for (int i = threadIdx.x; i < t_.width && first_ + i < one_.channels; i += kWarp)
      function(i, first_ + i);
  }

  template <class Args>
  FBN_DEVICE Math Arithmetic(const Args& args, const Real* coefficients) const {
    __shared__ SliceCoefficients<Real> slices[kWarps];
    ForEachChannel([&](int place, int64_t channel) {
      LoadCoefficients(one_, args, channel, coefficients, slices[threadIdx.y], place);
    });
    __syncwarp();
    return {tile, slices[threadIdx.y]};
  }

  // This thread's, from [samples, channels].
  FBN_DEVICE Vector Factors(const void* values) const {
    Vector found;
    FBN_UNROLLED(i, Tile::kVector) {
      const int64_t channel = first_ + tile.channel() + (Tile::kChannels == 1 ? 0 : i);
      found.values[i] = static_cast<const Real*>(
          values)[sample * one_.channels + min(channel, one_.channels - 1)];
    }
    return found;
  }

  // Calls function(the activation).
  template <class Function>
  FBN_DEVICE void WithActivation(const Function& function) const {
    WithCompactActivation<FBN_ACTIVATION_SILU, Silu>(ActivationOf(one_), function);
  }

  const int64_t sample;
  const int part;
  const Tile tile;

 private:
  FBN_DEVICE WarpWork(const Problem& one, const Tiling& t, int64_t warp)
      : sample(warp / t.slices / t.parts),
        part(static_cast<int>(warp / t.slices - sample * t.parts)),
        tile(one, t, warp % t.slices, part),
        one_(one),
        t_(t),
        first_(warp % t.slices * t.width),
        start_(sample * Elements(one)) {}

  const Problem& one_;
  const Tiling& t_;
  int64_t first_;  // Channel.
  int64_t start_;  // Element.
};

// One thread's sums, which Flush adds to the warp's.
template <class Tile>
struct Terms {
  using Real = RealOf<typename Tile::T>;

  FBN_DEVICE Real& At(SampleTerm term, int i) { return sums[term][Tile::kChannels == 1 ? 0 : i]; }

  FBN_DEVICE void Flush(const Tiling& t, const Tile& tile,
                        double (&totals)[kSampleTerms][kMostWidth]) {
    const int row_lanes = Tile::kLayout == Layout::kRows ? t.spread : 1;
#pragma unroll 1
    for (int distance = row_lanes; distance < kWarp; distance *= 2) {
      FBN_UNROLLED(term, kSampleTerms) FBN_UNROLLED(i, Tile::kChannels) {
        const Real other = __shfl_down_sync(kAllLanes, sums[term][i], distance);
        if (threadIdx.x + distance < kWarp) sums[term][i] += other;
      }
    }
    FBN_UNROLLED(term, kSampleTerms) FBN_UNROLLED(i, Tile::kChannels) {
      if (threadIdx.x < row_lanes) totals[term][tile.channel() + i] += sums[term][i];
      sums[term][i] = 0;
    }
  }

  Real sums[kSampleTerms][Tile::kChannels] = {};
};

template <class Tile, bool kHasDy>
__global__ __launch_bounds__(kThreads, kBlocks) void SumSamplesKernel(
    const Problem one, int64_t samples, const BackwardArgs args, const Tiling t,
    const SampleSums<RealOf<typename Tile::T>> results) {
  using Work = WarpWork<Tile>;
  using Math = typename Work::Math;
  struct Items {
    typename Work::Item x, dy;
  };
  __shared__ double all_totals[kWarps][kSampleTerms][kMostWidth];
  auto& totals = all_totals[threadIdx.y];
  const Work work(one, t);
  AwaitEarlierKernels();
  if (work.sample >= samples) return;
  for (int i = threadIdx.x; i < kMostWidth; i += kWarp)
    FBN_UNROLLED(term, kSampleTerms) totals[term][i] = 0;
  __syncwarp();
  Terms<Tile> terms;
  work.WithActivation([&](auto activation) {
    ForEachItem<kBatch>(
        StepsIn(t, work.part),
        [&](int k) {
          return Items{work.Load(args.x, k), kHasDy ? work.Load(args.dy, k) : Work::Item::All(1)};
        },
        [&] { return work.Arithmetic(args, nullptr); },
        [&](int k, const Items& items, const Math& math) {
          if (k > 0 && k % kStretch == 0) terms.Flush(t, work.tile, totals);
          if (!work.tile.Has(k)) return;
          typename Work::Vector centered, v, dy;
          math.Center(items.x, centered.values);
          math.BeforeActivation(centered.values, false, {}, v.values);
          Math::Unpack(items.dy, dy.values);
          const auto value = activation.Values(v), g = activation.Gradients(v, dy);
          FBN_UNROLLED(i, Tile::kVector) {
            terms.At(kWeightedValue, i) += dy[i] * value[i];
            terms.At(kFirstTerm, i) += g[i];
            terms.At(kSecondTerm, i) += g[i] * centered[i];
          }
        });
  });
  terms.Flush(t, work.tile, totals);
  __syncwarp();
  work.ForEachChannel([&](int place, int64_t channel) {
    FBN_UNROLLED(term, kSampleTerms)
    results.Set(work.sample, work.part, term, channel, totals[term][place]);
  });
}

template <class Tile, class Activation, class Prepare>
FBN_DEVICE void WriteItems(const Problem& /*one*/, const ForwardArgs& args, int steps,
                           const WarpWork<Tile>& work, Activation activation,
                           const Prepare& prepare) {
  using Work = WarpWork<Tile>;
  const auto gate = work.Factors(args.gate);
  ForEachItem<kBatch>(
      steps, [&](int k) { return work.Load(args.x, k); }, prepare,
      [&](int k, const typename Work::Item& x, const typename Work::Math& math) {
        typename Work::Vector y;
        math.Normalize(Identity(), x, false, {}, y.values);
        y = activation.Values(y);
        FBN_UNROLLED(i, Tile::kVector) y.values[i] *= gate[i];
        work.Store(y.values, args.y, k);
      });
}

template <class Tile, class Activation, class Prepare>
FBN_DEVICE void WriteItems(const Problem& one, const BackwardArgs& args, int steps,
                           const WarpWork<Tile>& work, Activation activation,
                           const Prepare& prepare) {
  using Work = WarpWork<Tile>;
  struct Items {
    typename Work::Item x, dy;
  };
  const auto gate = work.Factors(args.gate);
  auto from_mean = work.Factors(args.dmeans);
  const auto share = 1 / static_cast<typename Work::Real>(ValuesPerChannel(one));
  FBN_UNROLLED(i, Tile::kVector) from_mean.values[i] *= share;
  ForEachItem<Tile::kVector == 8 ? kBatch - 1 : kBatch>(
      steps, [&](int k) { return Items{work.Load(args.x, k), work.Load(args.dy, k)}; }, prepare,
      [&](int k, const Items& items, const typename Work::Math& math) {
        typename Work::Vector centered, v, g, dx;
        math.Center(items.x, centered.values);
        math.BeforeActivation(centered.values, false, {}, v.values);
        FBN_UNROLLED(i, Tile::kVector) g.values[i] = fma(items.dy[i], gate[i], from_mean[i]);
        g = activation.Gradients(v, g);
        math.InputGradient(one.training, centered.values, g.values, dx.values);
        work.Store(dx.values, args.dx, k);
      });
}

template <class Tile, class Args>
__global__ __launch_bounds__(kThreads, kBlocks) void GatedKernel(
    const Problem one, int64_t samples, const Args args, const Tiling t,
    const RealOf<typename Tile::T>* coefficients) {
  const WarpWork<Tile> work(one, t);
  AwaitEarlierKernels();
  if (work.sample >= samples) return;
  work.WithActivation([&](auto activation) {
    WriteItems(one, args, StepsIn(t, work.part), work, activation,
               [&] { return work.Arithmetic(args, coefficients); });
  });
}

Launch LaunchOf(const Problem& p, const Tiling& t, const Queue& queue) {
  return {dim3(CeilDiv<int64_t>(p.samples * t.parts * t.slices, kWarps)), dim3(kWarp, kWarps),
          queue};
}

}  // namespace

template <class T>
cudaError_t TwoPass<T>::SumSamples(const Problem& p, const BackwardArgs& args, const Tiling& tiling,
                                   double* pieces, const Queue& queue) {
  return WithTile<T, int64_t, kScalars | kHalfVectors>(tiling, [&](auto tile) {
    using Tile = typename decltype(tile)::type;
    return LaunchOf(p, tiling, queue)(
        args.dy ? SumSamplesKernel<Tile, true> : SumSamplesKernel<Tile, false>, OneSample(p),
        p.samples, args, tiling, SampleSums<RealOf<T>>(p, args, tiling.parts, pieces));
  });
}

template <class T>
template <class Args>
cudaError_t TwoPass<T>::Gated(const Problem& p, const Args& args, const Tiling& tiling,
                              const void* coefficients, const Queue& queue) {
  return WithTile<T, int64_t, kScalars | kHalfVectors>(tiling, [&](auto tile) {
    return LaunchOf(p, tiling, queue)(GatedKernel<typename decltype(tile)::type, Args>,
                                      OneSample(p), p.samples, args, tiling,
                                      static_cast<const RealOf<T>*>(coefficients));
  });
}

template cudaError_t TwoPass<FBN_TYPE>::SumSamples(const Problem&, const BackwardArgs&,
                                                   const Tiling&, double*, const Queue&);
template cudaError_t TwoPass<FBN_TYPE>::Gated(const Problem&, const ForwardArgs&, const Tiling&,
                                              const void*, const Queue&);
template cudaError_t TwoPass<FBN_TYPE>::Gated(const Problem&, const BackwardArgs&, const Tiling&,
                                              const void*, const Queue&);

}  // namespace fbn::cuda
