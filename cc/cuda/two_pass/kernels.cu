// Each pass as a kernel of its own, for every problem and GPU. Compiled once per FBN_TYPE.
#include "cc/cuda/common/early_launch.cuh"
#include "cc/cuda/two_pass/launch.h"
#include "cc/cuda/two_pass/passes.cuh"

namespace fbn::cuda {
namespace {

constexpr int kThreads = kTwoPassThreads;

template <class Args>
inline constexpr int kBlocks = TwoPassBlocks(kIsBackward<Args>);

template <class Input, class Args>
__global__ __launch_bounds__(kThreads,
                             kBlocks<Args>) void SumsKernel(const Problem p, const Args args,
                                                            const Tiling t, double* partials) {
  using Tile = typename Input::Tile;
  const Place place = Place::OfBlock(p, t);
  const Tile tile(p, t, place.slice, place.part);
  AwaitEarlierKernels();
  const Partial sums = SumPart<Input>(p, place.Of(p, args), t, place, tile,
                                      NoStash<typename ItemArithmetic<Tile>::Item>());
  StorePartial<kThreads>(p, t, place, sums, partials);
}

// kAdds is for forward's side input.
template <class Input, class Args, bool kAdds>
__global__ __launch_bounds__(kThreads, kBlocks<Args>) void ElementwiseKernel(
    const Problem p, const Args all, const Tiling t, const Workspace workspace, bool blends) {
  using Tile = typename Input::Tile;
  using Real = RealOf<typename Tile::T>;
  // The last sample first, as the last step is.
  const Place place = Place::OfBlock(p, t, IsGrouped(p) ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const Tile tile(p, t, place.slice, place.part);
  const Args args = place.Of(p, all);
  AwaitEarlierKernels();
  Input input(p, args.input_bias, t, place, tile);
  WritePart<kAdds>(p, args, t, place, tile, input, NoStash<typename ItemArithmetic<Tile>::Item>(),
                   blends, [&] {
                     const Real* coefficients =
                         p.training ? workspace.Coefficients<Real>(place.sample) : nullptr;
                     return LoadArithmetic(p, args, t, place, tile, coefficients);
                   });
  if constexpr (kIsBackward<Args>)
    input.template StoreBiasGradient<kThreads>(t, place, tile, workspace.partials);
}

template <class T, class Function>
cudaError_t WithTiledInput(const Problem& p, const Tiling& tiling, const Function& function) {
  return WithTile<T, int64_t, kScalars | kRaggedPlanes>(
      tiling, [&](auto tile) { return WithInput(p, tile, function); });
}

}  // namespace

template <class T>
template <class Args>
cudaError_t TwoPass<T>::Sums(const Problem& p, int64_t samples, const Args& args,
                             const Tiling& tiling, double* partials, const Queue& queue) {
  return WithTiledInput<T>(p, tiling, [&](auto input) {
    using Input = typename decltype(input)::type;
    return Launch{Place::Grid(tiling, samples), kThreads, queue}(SumsKernel<Input, Args>, p, args,
                                                                 tiling, partials);
  });
}

template <class T>
template <class Args>
cudaError_t TwoPass<T>::Elementwise(const Problem& p, int64_t samples, const Args& args,
                                    const Tiling& tiling, const Workspace& workspace,
                                    const Queue& queue) {
  return WithTiledInput<T>(p, tiling, [&](auto input) {
    using Input = typename decltype(input)::type;
    const Launch launch{Place::Grid(tiling, samples), kThreads, queue};
    if constexpr (kIsBackward<Args>) {
      return launch(ElementwiseKernel<Input, Args, false>, p, args, tiling, workspace,
                    Blends(args.data_blend));
    } else {
      return launch(p.has_side_input ? ElementwiseKernel<Input, Args, true>
                                     : ElementwiseKernel<Input, Args, false>,
                    p, args, tiling, workspace, Blends(args.blend));
    }
  });
}

#define FBN_INSTANTIATE(Args)                                                         \
  template cudaError_t TwoPass<FBN_TYPE>::Sums(const Problem&, int64_t, const Args&,  \
                                               const Tiling&, double*, const Queue&); \
  template cudaError_t TwoPass<FBN_TYPE>::Elementwise(                                \
      const Problem&, int64_t, const Args&, const Tiling&, const Workspace&, const Queue&);
FBN_INSTANTIATE(ForwardArgs)
FBN_INSTANTIATE(BackwardArgs)

}  // namespace fbn::cuda
