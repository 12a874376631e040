// The second pass with max pooling. Compiled once per FBN_TYPE.
#include "cc/core/pooling.h"
#include "cc/cuda/common/early_launch.cuh"
#include "cc/cuda/two_pass/block.cuh"
#include "cc/cuda/two_pass/launch.h"

namespace fbn::cuda {
namespace {

// A thread's items are rows of y. It loads a whole window before it uses any of it.
template <class Tile, class Activation>
FBN_DEVICE void PoolItems(const Problem& p, const ForwardArgs& args, const Tile& tile,
                          const ItemArithmetic<Tile>& math, Activation activation) {
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  const Pooling& w = p.pooling;
  const int64_t channel = tile.Index(0) - tile.Row(0) * p.channels;
  const auto least = static_cast<typename Math::Real>(LeastMaximum(p));
  const bool nan_wins = w.nan_rule == FBN_PRIVATE_NAN_WINS;
#pragma unroll 1
  for (int k = 0; tile.Has(k); ++k) {
    const Pixel pixel = Pixel::At(tile.Row(k), w.pooled_height, w.pooled_width);
    Item window[kTaps] = {};
    FBN_UNROLLED(n, kTaps) {
      if (const Tap tap = TapOfWindow(w, pixel, n); tap.exists && !tap.is_padding) {
        window[n] = Item::Load(args.x, tap.row * p.channels + channel);
      }
    }
    typename Math::Values best, winner, winning_tap;
    FBN_UNROLLED(i, Tile::kVector) best[i] = least, winner[i] = 0, winning_tap[i] = kNoTap;
    // Last tap first, so that the first wins a tie.
    FBN_UNROLLED(countdown, kTaps) {
      const int n = kTaps - 1 - countdown;
      const Tap tap = TapOfWindow(w, pixel, n);
      if (!tap.exists) continue;
      typename Math::Values y = {};
      if (!tap.is_padding) math.Normalize(activation, window[n], false, {}, y);
      const Item rounded = Item::Round(y);  // These are the values that tie.
      const int number = tap.is_padding ? kNoTap : n;
      FBN_UNROLLED(i, Tile::kVector) {
        const bool is_nan = rounded[i] != rounded[i];
        if (rounded[i] >= best[i] || (nan_wins && is_nan)) {
          best[i] = rounded[i], winner[i] = window[n][i], winning_tap[i] = number;
        }
      }
    }
    Item::Round(best).Store(args.y, tile.Index(k));
    if (auto* reserve = static_cast<char*>(args.reserve)) {
      Item::Round(winner).Store(reserve + WinnersOffset(p), tile.Index(k));
      Item::Round(winning_tap).Store(reserve + TapsOffset(p), tile.Index(k));
    }
  }
}

template <class Tile>
__global__ __launch_bounds__(kPoolingThreads,
                             2) void PoolKernel(const Problem p, const ForwardArgs args,
                                                const Tiling t,
                                                const RealOf<typename Tile::T>* coefficients) {
  const Tile tile(p, t, blockIdx.x, blockIdx.y);
  AwaitEarlierKernels();
  const auto math = LoadArithmetic(p, args, t, tile, coefficients);
  if (p.activation == FBN_ACTIVATION_RELU) return PoolItems(p, args, tile, math, Relu());
  PoolItems(p, args, tile, math, AnyActivation{p});
}

// A thread's items are rows of x.
template <class Tile>
__global__ __launch_bounds__(kPoolingThreads, 2) void PooledInputGradientKernel(
    const Problem p, const BackwardArgs args, const Tiling t,
    const RealOf<typename Tile::T>* coefficients) {
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  const Pooling& w = p.pooling;
  const Tile tile(p, t, blockIdx.x, blockIdx.y);
  AwaitEarlierKernels();
  const Math math = LoadArithmetic(p, args, t, tile, coefficients);
  const int64_t channel = tile.Index(0) - tile.Row(0) * p.channels;
  const void* winning_taps = static_cast<const char*>(args.reserve) + TapsOffset(p);
  const auto load_x = [&](int k) {
    return tile.Has(k) ? Item::Load(args.x, tile.Index(k)) : Item{};
  };
  // x comes from memory, so it is asked for early. The windows are mostly in the cache.
  Item x = load_x(0), next_x = load_x(1);
#pragma unroll 1
  for (int k = 0; tile.Has(k); ++k) {
    const Item later_x = load_x(k + 2);
    const Pixel pixel = Pixel::At(tile.Row(k), w.height, w.width);
    Item dy[kMostWindows], won[kMostWindows];
    FBN_UNROLLED(n, kMostWindows) {
      if (const Tap tap = TapOfPixel(w, pixel, n); tap.exists) {
        dy[n] = Item::Load(args.dy, tap.row * p.channels + channel);
        won[n] = Item::Load(winning_taps, tap.row * p.channels + channel);
      }
    }
    typename Math::Values arrived = {}, centered, g, dx;
    FBN_UNROLLED(n, kMostWindows) {
      if (const Tap tap = TapOfPixel(w, pixel, n); tap.exists) {
        FBN_UNROLLED(i, Tile::kVector) arrived[i] += won[n][i] == tap.number ? dy[n][i] : 0;
      }
    }
    math.Center(x, centered);
    math.BeforeActivation(centered, false, {}, g);
    Math::Gate(AnyActivation{p}, arrived, g);
    math.InputGradient(p.training, centered, g, dx);
    Item::Round(dx).Store(args.dx, tile.Index(k));
    x = next_x, next_x = later_x;
  }
}

}  // namespace

template <class T>
template <class Args>
cudaError_t TwoPass<T>::Pooled(const Problem& p, const Args& args, const Tiling& tiling,
                               const void* coefficients, bool launches_early, cudaStream_t stream) {
  const auto run = [&](auto tile) {
    using Tile = typename decltype(tile)::type;
    const Launch launch{Grid(tiling), kPoolingThreads, stream, launches_early};
    const auto* values = static_cast<const RealOf<T>*>(coefficients);
    if constexpr (kIsBackward<Args>) {
      return launch(PooledInputGradientKernel<Tile>, p, args, tiling, values);
    } else {
      return launch(PoolKernel<Tile>, p, args, tiling, values);
    }
  };
  return tiling.vector == 1 ? run(Tag<RowTile<T, 1, int64_t>>())
                            : run(Tag<RowTile<T, kVectorBytes / sizeof(T), int64_t>>());
}

template cudaError_t TwoPass<FBN_TYPE>::Pooled(const Problem&, const ForwardArgs&, const Tiling&,
                                               const void*, bool, cudaStream_t);
template cudaError_t TwoPass<FBN_TYPE>::Pooled(const Problem&, const BackwardArgs&, const Tiling&,
                                               const void*, bool, cudaStream_t);

}  // namespace fbn::cuda
