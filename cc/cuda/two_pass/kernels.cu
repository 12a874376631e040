// The plain path, for every problem and GPU. Compiled once per FBN_TYPE.
#include "cc/core/pooling.h"
#include "cc/cuda/common/early_launch.cuh"
#include "cc/cuda/common/mask.cuh"
#include "cc/cuda/two_pass/inputs.cuh"
#include "cc/cuda/two_pass/launch.h"

namespace fbn::cuda {
namespace {

constexpr int kThreads = kTwoPassThreads;

template <class Item, class Real, int kVector>
FBN_DEVICE void StoreBlendedItem(Real (&values)[kVector], const fbn_blend& blend, bool blends,
                                 void* tensor, int64_t index) {
  if (blends) {
    const Item old = blend.beta == 0 ? Item{} : Item::Load(tensor, index);
    FBN_UNROLLED(i, kVector) values[i] = Real(blend.alpha) * values[i] + Real(blend.beta) * old[i];
  }
  Item::Round(values).Store(tensor, index);
}

template <class Tile>
struct BackwardItem {
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  static constexpr int kBatch = Tile::kVector == 8 ? 2 : 4;

  static FBN_DEVICE BackwardItem Load(const Problem& p, const BackwardArgs& args, const Tile& tile,
                                      int k) {
    if (!tile.Has(k)) return {};
    const int64_t index = tile.Index(k);
    BackwardItem item{Item::Load(args.x, index), Item::Load(args.dy, index)};
    if (RereadsSideInput(p) || DropsPadding(p)) item.side = Item::Load(args.side_input, index);
    if (KeepsMask(p)) item.mask = MaskIn(p, args.reserve)[tile.MaskBit(k) >> 3];
    return item;
  }

  template <class Input>
  FBN_DEVICE void ApplySlope(const Problem& p, const BackwardArgs& args, const Input& input,
                             const Math& math, int64_t mask_bit, typename Math::Values& centered,
                             typename Math::Values& g) const {
    math.Center(input.Value(x), centered);
    if (KeepsMask(p)) return Math::GateByMask(mask >> (mask_bit & 7), dy, g);
    math.BeforeActivation(centered, RereadsSideInput(p), side, g);
    if (GatesByResult(p, args)) Math::Unpack(x, g);
    Math::ApplySlope(Input::After(p), dy, g);
    if (DropsPadding(p)) FBN_UNROLLED(i, Tile::kVector) g[i] = side[i] == kNoTap ? 0 : g[i];
  }

  Item x;
  Item dy;
  Item side;
  unsigned mask;
};

// The block's sums for the channel of this thread's team.
template <class Input, class Tile, class Args>
FBN_DEVICE Partial SumPart(const Problem& p, const Args& args, const Tiling& t, const Tile& tile) {
  const Input input(p, args.input_bias, t, tile);
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  using Sums = BlockSums<Tile, kIsBackward<Args>, kThreads>;
  __shared__ typename Sums::Shared shared;
  const int part = blockIdx.y;
  Sums sums(p, t, tile, shared);
  typename Math::Values u, v;
  int due = sums.due();
  const auto add = [&](int k, const typename Math::Values& factor) {
    if (k == 0) sums.Start(u);
    if (k == due) {
      sums.Flush(false);
      due += sums.due();
    }
    if (tile.Has(k)) sums.Add(u, factor);
  };
  if constexpr (kIsBackward<Args>) {
    ForEachItem<BackwardItem<Tile>::kBatch>(
        StepsIn(t, part), [&](int k) { return BackwardItem<Tile>::Load(p, args, tile, k); },
        [&] { return LoadArithmetic<Tile, Args, typename Math::Real>(p, args, t, tile, nullptr); },
        [&](int k, const BackwardItem<Tile>& item, const Math& math) {
          item.ApplySlope(p, args, input, math, tile.MaskBit(k), v, u);
          add(k, v);
        });
  } else {
    ForEachItem<4>(
        StepsIn(t, part),
        [&](int k) { return tile.Has(k) ? Item::Load(args.x, tile.Index(k)) : Item{}; },
        [] { return nullptr; },
        [&](int k, const Item& x, std::nullptr_t) {
          Math::Unpack(input.Value(x), u);
          add(k, u);
        });
  }
  sums.Flush(true);
  return TeamTotal<kThreads>(sums);
}

// `prepare` gives the arithmetic.
template <bool kAdds, class Tile, class Input, class Prepare>
FBN_DEVICE void WritePart(const Problem& p, const ForwardArgs& args, const Tiling& t,
                          const Tile& tile, const Input& input, bool blends,
                          const Prepare& prepare) {
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  struct Inputs {
    Item x, side;
  };
  uint8_t* const mask = kAdds ? MaskIn(p, args.reserve) : nullptr;
  ClearMaskPadding(p, t, mask);
  ForEachItem<(kAdds && Tile::kVector > 1 ? 2 : 4)>(
      StepsIn(t, blockIdx.y),
      [&](int k) {
        if (!tile.Has(k)) return Inputs{};
        return Inputs{Item::Load(args.x, tile.Index(k)),
                      kAdds ? Item::Load(args.side_input, tile.Index(k)) : Item{}};
      },
      prepare,
      [&](int k, const Inputs& inputs, const Math& math) {
        typename Math::Values y;
        const unsigned positive =
            math.Normalize(Input::After(p), input.Value(inputs.x), kAdds, inputs.side, y);
        if (tile.Has(k)) StoreBlendedItem<Item>(y, args.blend, blends, args.y, tile.Index(k));
        if (mask) WriteMask<Tile::kVector>(t, mask, tile.MaskBit(k), positive, tile.Has(k));
      });
}

template <bool kAdds, class Tile, class Input, class Prepare>
FBN_DEVICE void WritePart(const Problem& p, const BackwardArgs& args, const Tiling& t,
                          const Tile& tile, Input& input, bool blends, const Prepare& prepare) {
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  ForEachItem<BackwardItem<Tile>::kBatch>(
      StepsIn(t, blockIdx.y), [&](int k) { return BackwardItem<Tile>::Load(p, args, tile, k); },
      prepare,
      [&](int k, const BackwardItem<Tile>& item, const Math& math) {
        if (!tile.Has(k)) return;
        typename Math::Values centered, g, dx;
        item.ApplySlope(p, args, input, math, tile.MaskBit(k), centered, g);
        math.InputGradient(p.training, centered, g, dx);
        input.PassBack(item.x, dx);
        StoreBlendedItem<Item>(dx, args.data_blend, blends, args.dx, tile.Index(k));
        if (AddsAfter(p)) Math::Unpack(item.dy, g);
        if (args.dz) StoreBlendedItem<Item>(g, args.data_blend, blends, args.dz, tile.Index(k));
      });
}

template <class Args>
inline constexpr int kBlocks = kIsBackward<Args> ? 1 : 2;  // On one multiprocessor, at least.

template <class Input, class Args>
__global__ __launch_bounds__(kThreads,
                             kBlocks<Args>) void SumsKernel(const Problem p, const Args args,
                                                            const Tiling t, double* partials) {
  const typename Input::Tile tile(p, t, blockIdx.x, blockIdx.y);
  StorePartial<kThreads>(p, t, SumPart<Input>(p, args, t, tile), partials);
}

// kAdds is for forward's side input.
template <class Input, class Args, bool kAdds>
__global__ __launch_bounds__(kThreads, kBlocks<Args>) void ElementwiseKernel(
    const Problem p, const Args args, const Tiling t,
    const RealOf<typename Input::Tile::T>* coefficients, double* partials, bool blends) {
  const typename Input::Tile tile(p, t, blockIdx.x, blockIdx.y);
  AwaitEarlierKernels();
  Input input(p, args.input_bias, t, tile);
  WritePart<kAdds>(p, args, t, tile, input, blends,
                   [&] { return LoadArithmetic(p, args, t, tile, coefficients); });
  if constexpr (kIsBackward<Args>) input.template StoreBiasGradient<kThreads>(t, tile, partials);
}

template <class Tile, class Args, bool kAdds>
__global__ __launch_bounds__(kThreads, kBlocks<Args>) void WholeChannelsKernel(const Problem p,
                                                                               const Args args,
                                                                               const Tiling t) {
  using Real = RealOf<typename Tile::T>;
  __shared__ SliceCoefficients<Real> slice;
  const Tile tile(p, t, blockIdx.x, 0);
  AwaitEarlierKernels();
  const Partial sums = SumPart<PlainInput<Tile>>(p, args, t, tile);
  PlainInput<Tile> input(p, nullptr, t, tile);
  WritePart<kAdds>(p, args, t, tile, input, false, [&] {
    if (int64_t c = 0; LeadsChannel<kThreads>(p, t, &c)) {
      ResolveChannel<Real>(p, args, c, sums, [&](const auto& resolved) {
        slice.Set(Team<kThreads>::Channel(), resolved);
      });
    }
    __syncthreads();
    return ItemArithmetic<Tile>(tile, slice);
  });
}

template <class T, class Function>
cudaError_t WithTiledInput(const Problem& p, const Tiling& tiling, const Function& function) {
  return WithTile<T, int64_t, true>(tiling,
                                    [&](auto tile) { return WithInput(p, tile, function); });
}

}  // namespace

template <class T>
template <class Args>
cudaError_t TwoPass<T>::Sums(const Problem& p, const Args& args, const Tiling& tiling,
                             double* partials, cudaStream_t stream) {
  return WithTiledInput<T>(p, tiling, [&](auto input) {
    using Input = typename decltype(input)::type;
    SumsKernel<Input><<<Grid(tiling), kThreads, 0, stream>>>(p, args, tiling, partials);
    return cudaGetLastError();
  });
}

template <class T>
template <class Args>
cudaError_t TwoPass<T>::Elementwise(const Problem& p, const Args& args, const Tiling& tiling,
                                    const void* coefficients, double* partials, bool launches_early,
                                    cudaStream_t stream) {
  const auto* values = static_cast<const RealOf<T>*>(coefficients);
  return WithTiledInput<T>(p, tiling, [&](auto input) {
    using Input = typename decltype(input)::type;
    const Launch launch{Grid(tiling), kThreads, stream, launches_early};
    if constexpr (kIsBackward<Args>) {
      return launch(ElementwiseKernel<Input, Args, false>, p, args, tiling, values, partials,
                    Blends(args.data_blend));
    } else {
      return launch(p.has_side_input ? ElementwiseKernel<Input, Args, true>
                                     : ElementwiseKernel<Input, Args, false>,
                    p, args, tiling, values, partials, Blends(args.blend));
    }
  });
}

template <class T>
template <class Args>
cudaError_t TwoPass<T>::WholeChannels(const Problem& p, const Args& args, const Tiling& tiling,
                                      bool launches_early, cudaStream_t stream) {
  return WithTile<T, int64_t, true>(tiling, [&](auto tile) {
    using Tile = typename decltype(tile)::type;
    if constexpr (Tile::kLayout == Layout::kPlanes && sizeof(T) < 8) {
      const auto kernel = p.has_side_input ? WholeChannelsKernel<Tile, Args, !kIsBackward<Args>>
                                           : WholeChannelsKernel<Tile, Args, false>;
      return Launch{Grid(tiling), kThreads, stream, launches_early}(kernel, p, args, tiling);
    } else {
      return cudaErrorInvalidValue;  // No plan has them.
    }
  });
}

#define FBN_INSTANTIATE(Args)                                                                     \
  template cudaError_t TwoPass<FBN_TYPE>::Sums(const Problem&, const Args&, const Tiling&,        \
                                               double*, cudaStream_t);                            \
  template cudaError_t TwoPass<FBN_TYPE>::Elementwise(const Problem&, const Args&, const Tiling&, \
                                                      const void*, double*, bool, cudaStream_t);  \
  template cudaError_t TwoPass<FBN_TYPE>::WholeChannels(const Problem&, const Args&,              \
                                                        const Tiling&, bool, cudaStream_t);
FBN_INSTANTIATE(ForwardArgs)
FBN_INSTANTIATE(BackwardArgs)

}  // namespace fbn::cuda
