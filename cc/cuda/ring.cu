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
    if (kAdds && mask && plan.tiling.fills_mask_bytes &&
        blockIdx.x + blockIdx.y + threadIdx.x == 0) {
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

  static FBN_DEVICE void Write(const Problem& p, const Args& args, const Tiling& t,
                               const Tile& tile, const Math& math, Items& ring) {
    uint8_t* mask = kAdds ? MaskIn(p, args.reserve) : nullptr;
    WithActivation(p, [&](auto activation) {
      ring.SecondPass(tile, [&](int k, const auto& entry, const Item& side) {
        typename Math::Values y;
        const unsigned positive = math.Normalize(activation, entry.item(0), kAdds, side, y);
        if (tile.Has(k))
          StoreEvictFirst(static_cast<typename Tile::T*>(args.y) + tile.Index(k), Item::Round(y));
        if (std::is_same_v<decltype(activation), Relu> && mask) {
          WriteMask<Tile::kVector>(t, mask, tile.MaskBit(k), positive, tile.Has(k));
        }
      });
    });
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

  // Calls pass(gate), where gate(k, entry, centered, g) computes the last two.
  template <class Pass>
  static FBN_DEVICE void WithGate(const Problem& p, const Math& math, const Tile& tile,
                                  const Pass& pass) {
    const auto run = [&](auto activation) {
      pass([&](int k, const typename Items::Entry& entry, Values& centered, Values& g) {
        math.Center(entry.item(0), centered);
        if (kAdds)
          return Math::GateByMask(entry.mask() >> (tile.MaskBit(k) & 31), entry.item(1), g);
        math.Gate(activation, centered, false, {}, entry.item(1), g);
      });
    };
    if constexpr (kAdds) {
      run(Relu());
    } else {
      WithActivation(p, run);
    }
  }

  template <class Sums>
  static FBN_DEVICE void Sum(const Problem& p, const Tile& tile,
                             const SliceCoefficients<Real>& slice, Items& ring, Sums& sums) {
    WithGate(p, Math(tile, slice), tile, [&](const auto& gate) {
      ring.FirstPass(tile, [&](int k, const auto& entry) {
        Values centered, g;
        gate(k, entry, centered, g);
        sums.Add(g, centered, tile.Has(k));
      });
    });
  }

  static FBN_DEVICE void Write(const Problem& p, const Args& args, const Tiling& /*t*/,
                               const Tile& tile, const Math& math, Items& ring) {
    using T = typename Tile::T;
    WithGate(p, math, tile, [&](const auto& gate) {
      ring.SecondPass(tile, [&](int k, const auto& entry, const Item& /*side*/) {
        Values centered, g, dx;
        gate(k, entry, centered, g);
        math.InputGradient(true, centered, g, dx);
        if (!tile.Has(k)) return;
        StoreEvictFirst(static_cast<T*>(args.dx) + tile.Index(k), Item::Round(dx));
        if (kAdds && args.dz)
          StoreEvictFirst(static_cast<T*>(args.dz) + tile.Index(k), Item::Round(g));
      });
    });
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
  static_assert(sizeof(scratch) + sizeof(coefficients) <=
                RingShapeFor(kBackward, false).scratch_bytes);

  const Tiling& t = plan.tiling;
  const int part = blockIdx.y;
  const auto channels = static_cast<int>(p.channels);
  const Exchange exchange(plan, part, workspace);
  // Of channels counted within a slice.
  const auto index = [&](int slice, int channel) { return slice * t.width + channel; };
  const auto exists = [&](int slice, int channel) {
    return channel < t.width && index(slice, channel) < channels;
  };
  const auto load_channel = [&](int slice, int channel) {
    return Pass::LoadChannel(p, args, min(index(slice, channel), channels - 1));
  };
  const int own = threadIdx.x;  // The channel whose coefficients this thread sets.

  // These loads go first, or they would queue behind the items.
  const auto first_channel = load_channel(blockIdx.x, own % kMostWidth);
  auto ring = Pass::MakeRing(p, args, plan, StepsIn(t, part), slots);
  ring.Start(Tile(p, t, blockIdx.x, part));
  if (t.parts > 1) {
    for (int slice = blockIdx.x; exists(slice, own); slice += plan.groups)
      exchange.Clear(index(slice, own));
  }
  if constexpr (kBackward) {
    if (own < kMostWidth) coefficients.Set(own, first_channel.affine());
    __syncthreads();
  }

  for (int slice = blockIdx.x; slice < t.slices; slice += plan.groups) {
    const bool has_next = slice + plan.groups < t.slices;
    const Tile tile(p, t, slice, part);
    Sums sums(t, tile, scratch);
    Pass::Sum(p, tile, coefficients, ring, sums);

    const int merged = exchange.MergedChannel();
    const bool merges = exists(slice, merged);
    auto channel = load_channel(slice, merged);
    Partial total = sums.Finish();
    if (t.parts > 1 && TeamMember() == 0 && exists(slice, TeamChannel())) {
      exchange.Send(index(slice, TeamChannel()), total);
    }
    // Here and not at the start, where its fence would wait for the loads in flight.
    if (t.parts > 1 && slice == blockIdx.x) cooperative_groups::this_grid().sync();
    ring.Turn(tile, Tile(p, t, slice + plan.groups, part));
    if (t.parts > 1 && __any_sync(kAllLanes, merges)) {
      total = exchange.Merge<SumsOf<kBackward>>(index(slice, merged), merges);
    }
    const bool leads = merges && exchange.Member() == 0;
    using Resolved = decltype(channel.Resolve(p, total));
    if (leads) {
      const Resolved resolved = channel.Resolve(p, total);
      exchange.delegates() ? exchange.Post(index(slice, merged), resolved)
                           : coefficients.Set(merged, resolved);
      if (exchange.delegates() || part == 0) channel.Store(p, args);
    }
    __syncwarp();
    if (exchange.delegates() && exists(slice, own))
      coefficients.Set(own, exchange.Collect<Resolved>(index(slice, own)));
    __syncthreads();

    const typename Pass::Math math(tile, coefficients);
    if constexpr (kBackward) {
      if (has_next) {
        __syncthreads();
        if (own < kMostWidth)
          coefficients.Set(own, load_channel(slice + plan.groups, own).affine());
      }
    }
    Pass::Write(p, args, t, tile, math, ring);
    if (has_next) ring.Start(Tile(p, t, slice + plan.groups, part));
    if (kBackward && has_next) __syncthreads();
  }
#endif
}

template <class Tile, bool kAdds, class Args>
const void* Kernel() {
  using Pass =
      std::conditional_t<kIsBackward<Args>, RingBackward<Tile, kAdds>, RingForward<Tile, kAdds>>;
  return reinterpret_cast<const void*>(&RingKernel<Tile, Pass>);
}

}  // namespace

template <class T>
template <class Args>
cudaError_t Ring<T>::Run(const Problem& p, const Args& args, const RingPlan& plan, double* partials,
                         cudaStream_t stream) {
  return WithTile<T, uint32_t, false>(plan.tiling, [&](auto tile) {
    using Tile = typename decltype(tile)::type;
    const void* kernel =
        p.has_side_input ? Kernel<Tile, true, Args>() : Kernel<Tile, false, Args>();
    // The same size for every call of this kernel on this GPU, so threads cannot disagree.
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, plan.shared_bytes);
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
