// A training call as one cooperative kernel, which reads most tensors from memory only once: one
// block per multiprocessor, on as many slices at a time as fit on chip. Compiled once per FBN_TYPE.
#include <cooperative_groups.h>

#include "cc/cuda/arithmetic.cuh"
#include "cc/cuda/exchange.cuh"
#include "cc/cuda/mask.cuh"
#include "cc/cuda/ring.cuh"

namespace fbn::cuda {
namespace {

template <class Tile, bool kAdds>
struct RingForward {
  using Args = ForwardArgs;
  using Math = ItemArithmetic<Tile>;
  using Real = typename Math::Real;
  using Item = typename Math::Item;
  using Items = ItemRing<Tile, false, kAdds>;
  using Channel = ForwardChannel<Real>;

  static FBN_DEVICE Items MakeRing(const Problem& p, const Args& args, const RingPlan& plan,
                                   int steps, void* shared) {
    uint8_t* mask = MaskIn(p, args.reserve);
    if (kAdds && mask && plan.tiling.fills_mask_bytes && blockIdx.x + blockIdx.y + threadIdx.x == 0) {
      ClearMaskPadding(p, mask);
    }
    return {plan, steps, shared, args.x, args.side_input, nullptr};
  }

  static FBN_DEVICE Channel LoadChannel(const Problem& /*p*/, const Args& args, int64_t channel) {
    return {args, channel};
  }

  template <class Sums>
  static FBN_DEVICE void Sum(const Problem& /*p*/, const Tile& tile,
                             const SliceCoefficients<Real>& /*slice*/, Items& ring, Sums& sums) {
    ring.FirstPass(tile, [&](int k, const auto& entry) {
      typename Math::Values x;
      Math::Unpack(entry.item(0), x);
      sums.Add(x, x, tile.Has(k));
    });
  }

  static FBN_DEVICE auto Writer(const Problem& p, const Args& args, const Tiling& t, const Tile& tile,
                                const SliceCoefficients<Real>& slice, CachePolicy policy) {
    uint8_t* mask = kAdds ? MaskIn(p, args.reserve) : nullptr;
    return [&, mask, policy, math = Math(tile, slice, kSlope)](int k, const auto& entry, const Item& side) {
      typename Math::Values y;
      const unsigned positive = math.Normalize(p, entry.item(0), kAdds, side, y);
      if (tile.Has(k)) {
        StoreWithPolicy(static_cast<typename Tile::T*>(args.y) + tile.Index(k), Item::Round(y), policy);
      }
      if (mask) WriteMask<Tile::kVector>(t, mask, tile.MaskBit(k), positive, tile.Has(k));
    };
  }
};

// With kAdds, the problem keeps a mask.
template <class Tile, bool kAdds>
struct RingBackward {
  using Args = BackwardArgs;
  using Math = ItemArithmetic<Tile>;
  using Real = typename Math::Real;
  using Item = typename Math::Item;
  using Values = typename Math::Values;
  using Items = ItemRing<Tile, true, kAdds>;
  using Channel = BackwardChannel<Real>;

  static FBN_DEVICE Items MakeRing(const Problem& p, const Args& args, const RingPlan& plan,
                                   int steps, void* shared) {
    return {plan, steps, shared, args.x, args.dy, MaskIn(p, args.reserve)};
  }

  static FBN_DEVICE Channel LoadChannel(const Problem& p, const Args& args, int64_t channel) {
    return {p, args, channel};
  }

  static FBN_DEVICE void Gate(const Problem& p, const Math& math, const Tile& tile, int k,
                              const typename Items::Entry& entry, Values& centered, Values& g) {
    math.Center(entry.item(0), centered);
    if (kAdds) return Math::GateByMask(entry.mask() >> (tile.MaskBit(k) & 31), entry.item(1), g);
    math.Gate(p, centered, false, {}, entry.item(1), g);
  }

  template <class Sums>
  static FBN_DEVICE void Sum(const Problem& p, const Tile& tile,
                             const SliceCoefficients<Real>& slice, Items& ring, Sums& sums) {
    const Math math(tile, slice, kSlope);
    ring.FirstPass(tile, [&](int k, const auto& entry) {
      Values centered, g;
      Gate(p, math, tile, k, entry, centered, g);
      sums.Add(g, centered, tile.Has(k));
    });
  }

  static FBN_DEVICE auto Writer(const Problem& p, const Args& args, const Tiling& /*t*/, const Tile& tile,
                                const SliceCoefficients<Real>& slice, CachePolicy policy) {
    return [&, policy, math = Math(tile, slice, kCoefficients)](int k, const auto& entry, const Item& /*side*/) {
      if (!tile.Has(k)) return;
      Values centered, g, dx;
      Gate(p, math, tile, k, entry, centered, g);
      math.InputGradient(true, centered, g, dx);
      using T = typename Tile::T;
      StoreWithPolicy(static_cast<T*>(args.dx) + tile.Index(k), Item::Round(dx), policy);
      if (kAdds && args.dz) StoreWithPolicy(static_cast<T*>(args.dz) + tile.Index(k), Item::Round(g), policy);
    };
  }
};

template <class Tile, class Pass>
__global__ __launch_bounds__(kThreads, 1) void RingKernel(const Problem p,
                                                          const typename Pass::Args args,
                                                          const RingPlan plan, double* workspace) {
#if __CUDA_ARCH__ >= 800
  constexpr bool kBackward = kIsBackward<typename Pass::Args>;
  using Sums = BlockSums<Tile, kBackward>;
  extern __shared__ uint4 slots[];
  __shared__ typename Sums::Shared scratch;
  __shared__ SliceCoefficients<float> coefficients;
  static_assert(sizeof(scratch) + sizeof(coefficients) <= RingShapeFor(kBackward, false).scratch_bytes);

  const Tiling& t = plan.tiling;
  const int part = blockIdx.y;
  const Exchange exchange(p, t, workspace);
  const auto team_channel = [&](int64_t slice) { return slice * t.width + TeamChannel(); };
  const auto has_channel = [&](int64_t slice) {
    return TeamChannel() < t.width && team_channel(slice) < p.channels;
  };
  const auto load_channel = [&](int64_t slice) {
    return Pass::LoadChannel(p, args, min(team_channel(slice), p.channels - 1));
  };

  if (t.parts > 1 && TeamMember() == 0) {
    for (int64_t slice = blockIdx.x; has_channel(slice); slice += plan.groups) {
      exchange.Clear(part, team_channel(slice));
    }
  }
  // The barrier completes while the first items arrive.
  const auto grid = cooperative_groups::this_grid();
  cooperative_groups::grid_group::arrival_token arrival{};
  if (t.parts > 1) arrival = grid.barrier_arrive();
  auto ring = Pass::MakeRing(p, args, plan, StepsIn(t, part), slots);
  if constexpr (kBackward) {
    const auto channel = load_channel(blockIdx.x);
    ring.Start(Tile(p, t, blockIdx.x, part));
    if (TeamMember() == 0) coefficients.Set(TeamChannel(), channel.affine());
  } else {
    ring.Start(Tile(p, t, blockIdx.x, part));
  }
  t.parts > 1 ? grid.barrier_wait(std::move(arrival)) : __syncthreads();

  for (int64_t slice = blockIdx.x; slice < t.slices; slice += plan.groups) {
    const bool has_next = slice + plan.groups < t.slices;
    const Tile tile(p, t, slice, part);
    Sums sums(t, tile, scratch);
    Pass::Sum(p, tile, coefficients, ring, sums);

    auto channel = load_channel(slice);
    const Tile next(p, t, slice + plan.groups, part);
    ring.Turn(tile, next, has_next);
    Partial total = sums.Finish();
    if (t.parts > 1) {
      total = exchange.Merge<SumsOf<kBackward>>(part, team_channel(slice), has_channel(slice), total);
    }
    const bool leads = TeamMember() == 0 && has_channel(slice);
    if (leads) coefficients.Set(TeamChannel(), channel.Resolve(p, total));
    __syncthreads();
    if (leads && part == 0) channel.Store(p, args);

    const auto write = Pass::Writer(p, args, t, tile, coefficients, plan.hints & 2 ? CachePolicy::EvictFirst() : CachePolicy::Normal());
    if constexpr (kBackward) {
      if (has_next) {
        __syncthreads();
        if (TeamMember() == 0) coefficients.Set(TeamChannel(), load_channel(slice + plan.groups).affine());
      }
    }
    ring.SecondPass(tile, next, has_next, write);
    if (kBackward && has_next) __syncthreads();
  }
#endif
}

template <class Tile, bool kAdds, class Args>
const void* Kernel() {
  using Pass = std::conditional_t<kIsBackward<Args>, RingBackward<Tile, kAdds>, RingForward<Tile, kAdds>>;
  return reinterpret_cast<const void*>(&RingKernel<Tile, Pass>);
}

}  // namespace

template <class T>
template <class Args>
cudaError_t Ring<T>::Run(const Problem& p, const Args& args, const RingPlan& plan, double* partials,
                         cudaStream_t stream) {
  return WithTile<T, false>(plan.tiling, [&](auto tile) {
    using Tile = typename decltype(tile)::type;
    const void* kernel = p.has_side_input ? Kernel<Tile, true, Args>() : Kernel<Tile, false, Args>();
    // The same size for every call of this kernel on this GPU, so threads cannot disagree.
    const cudaError_t error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, plan.shared_bytes);
    if (error != cudaSuccess) return error;
    const void* arguments[] = {&p, &args, &plan, &partials};
    return cudaLaunchCooperativeKernel(kernel, dim3(plan.groups, plan.tiling.parts), kThreads,
                                       const_cast<void**>(arguments), plan.shared_bytes, stream);
  });
}

template cudaError_t Ring<FBN_TYPE>::Run(const Problem&, const ForwardArgs&, const RingPlan&,
                                         double*, cudaStream_t);
template cudaError_t Ring<FBN_TYPE>::Run(const Problem&, const BackwardArgs&, const RingPlan&,
                                         double*, cudaStream_t);

}  // namespace fbn::cuda
