// A training call as one cooperative kernel, which reads most tensors from memory only once: one
// block per multiprocessor, on as many slices at a time as fit on chip. Compiled once per FBN_TYPE.
#include "cc/cuda/common/early_launch.cuh"
#include "cc/cuda/device.h"
#include "cc/cuda/ring/exchange.cuh"
#include "cc/cuda/ring/launch.h"
#include "cc/cuda/ring/passes.cuh"
#include "cc/cuda/sums/block_sums.cuh"

namespace fbn::cuda {
namespace {

// One block's view of a slice's channels. Its threads take them in three roles: teams finish the
// block's sums, mergers add up all the blocks', and the last threads collect what mergers post.
template <class Tile, class Pass>
class SliceChannels {
  static constexpr bool kBackward = kIsBackward<typename Pass::Args>;
  using T = typename Tile::T;
  using Crew = Team<kRingThreads>;

 public:
  // Only starts its loads, which then overlap the first pass.
  FBN_DEVICE SliceChannels(const Problem& p, const typename Pass::Args& args, const RingPlan& plan,
                           const Exchange& exchange, SliceCoefficients<float>& coefficients,
                           int slice)
      : p_(p),
        args_(args),
        plan_(plan),
        exchange_(exchange),
        coefficients_(coefficients),
        first_(slice * plan.tiling.width),
        merged_(exchange.MergedChannel()),
        channel_(Pass::LoadChannel(p, args, Nearest(merged_))),
        pivot_(Pivot(Crew::Channel())) {}

  FBN_DEVICE void Send(const SumsOf<kBackward>& share) {
    SumsOf<kBackward> sums{static_cast<float>(pivot_)};
    sums.AddShifted(share.count, share.pivot, share.first, share.second);
    message_ = {sums.first, sums.second};
    AddAcrossLanes(Crew::kSize, message_.first, message_.second);
    if (plan_.tiling.parts > 1 && Crew::Member() == 0 && Exists(Crew::Channel())) {
      exchange_.Send(first_ + Crew::Channel(), message_);
    }
    if constexpr (!kBackward) {
      if (Crew::Member() == 0) coefficients_.pivots[Crew::Channel()] = pivot_;
      __syncthreads();
    }
  }

  // Sets the coefficients for the second pass, and stores what is per channel.
  FBN_DEVICE void Resolve() {
    if (plan_.tiling.parts > 1 && __any_sync(kAllLanes, Exists(merged_))) {
      message_ = exchange_.Merge(first_ + merged_, Exists(merged_));
    }
    using Resolved = decltype(channel_.Resolve(p_, {}));
    const bool leads = Exists(merged_) && exchange_.Merger() == 0;
    if (leads) {
      const auto count = static_cast<double>(static_cast<int>(ValuesPerChannel(p_)));
      const SumsOf<kBackward> total{kBackward ? 0 : coefficients_.pivots[merged_], count,
                                    message_.first, message_.second};
      const Resolved resolved = channel_.Resolve(p_, total.Finish());
      if (plan_.delegates) {
        exchange_.Post(first_ + merged_, resolved);
        channel_.Store(p_, args_);
      } else {
        coefficients_.Set(merged_, resolved);
      }
    }
    __syncwarp();
    if (const int channel = kRingThreads - 1 - threadIdx.x; plan_.delegates && Exists(channel)) {
      coefficients_.Set(channel, exchange_.Collect<Resolved>(first_ + channel));
    }
    __syncthreads();
    if (leads && !plan_.delegates && blockIdx.y == gridDim.y - 1) channel_.Store(p_, args_);
  }

 private:
  // These count channels within the slice.
  FBN_DEVICE bool Exists(int channel) const {
    return channel < plan_.tiling.width && first_ + channel < static_cast<int>(p_.channels);
  }
  FBN_DEVICE int Nearest(int channel) const {
    return min(first_ + channel, static_cast<int>(p_.channels) - 1);
  }
  // The channel's first value. No block overwrites it before every block has sent its sums.
  FBN_DEVICE T Pivot(int channel) const {
    if (kBackward) return {};
    return static_cast<const T*>(args_.x)[Nearest(channel) * static_cast<uint32_t>(p_.inner)];
  }

  const Problem& p_;
  const typename Pass::Args& args_;
  const RingPlan& plan_;
  const Exchange& exchange_;
  SliceCoefficients<float>& coefficients_;
  int first_;
  int merged_;
  typename Pass::Channel channel_;
  T pivot_;
  Message message_;
};

template <class Tile, class Pass>
__global__ __launch_bounds__(kRingThreads,
                             1) void RingKernel(const Problem p, const typename Pass::Args args,
                                                const RingPlan plan, double* workspace) {
#if __CUDA_ARCH__ >= 800
  constexpr bool kBackward = kIsBackward<typename Pass::Args>;
  using Sums = BlockSums<Tile, kBackward, kRingThreads>;
  extern __shared__ uint4 slots[];
  __shared__ typename Sums::Shared scratch;
  __shared__ SliceCoefficients<float> coefficients;
  static_assert(sizeof(scratch) + sizeof(coefficients) <= kRingScratchBytes);
  __builtin_assume(p.training);

  const Tiling& t = plan.tiling;
  const int part = blockIdx.y;
  const auto channels = static_cast<int>(p.channels);
  const Exchange exchange(plan, part, workspace);
  GridBarrier cleared;
  AwaitEarlierKernels();
  if (t.parts > 1) {
    exchange.Clear(channels);
    cleared.Arrive();  // Before any load, which its fence would wait for.
  }

  if constexpr (!kBackward) {
    if (blockIdx.x + blockIdx.y == 0) ClearMaskPadding(p, t, MaskIn(p, args.reserve));
  }

  int slice = blockIdx.x;
  do {
    const Tile tile(p, t, slice, part);
    auto ring = Pass::MakeRing(p, args, plan, tile, StepsIn(t, part), slots);
    // This load goes first, or it would queue behind the items.
    const auto own =
        Pass::LoadChannel(p, args, min(slice * t.width + threadIdx.x % kMostWidth, channels - 1));
    ring.Start();
    SliceChannels<Tile, Pass> slice_channels(p, args, plan, exchange, coefficients, slice);
    if constexpr (kBackward) {
      if (slice != blockIdx.x) __syncthreads();
      if (threadIdx.x < kMostWidth) coefficients.Set(threadIdx.x, own.affine());
      __syncthreads();
    }
    Sums sums(p, t, tile, scratch);
    Pass::Sum(p, tile, coefficients, ring, sums);

    slice_channels.Send(sums.Finish());
    if (t.parts > 1 && slice == blockIdx.x) cleared.Wait();
    slice += plan.groups;
    ring.Turn(Tile(p, t, slice, part));
    slice_channels.Resolve();

    Pass::Write(p, args, t, tile, typename Pass::Math(tile, coefficients), ring);
  } while (slice < static_cast<int>(t.slices));
#endif
}

template <class Tile, class Args>
auto KernelFor(const Problem& p) {
  const RingExtra extra = RingExtraFor(p, kIsBackward<Args>);
  if constexpr (kIsBackward<Args>) {
    if (extra == RingExtra::kMask) return &RingKernel<Tile, RingBackward<Tile, RingExtra::kMask>>;
    return extra == RingExtra::kSideInput
               ? &RingKernel<Tile, RingBackward<Tile, RingExtra::kSideInput>>
               : &RingKernel<Tile, RingBackward<Tile, RingExtra::kNothing>>;
  } else {
    return extra == RingExtra::kSideInput
               ? &RingKernel<Tile, RingForward<Tile, RingExtra::kSideInput>>
               : &RingKernel<Tile, RingForward<Tile, RingExtra::kNothing>>;
  }
}

}  // namespace

template <class T>
template <class Args>
cudaError_t Ring<T>::Run(const Problem& p, const Args& args, const RingPlan& plan, double* partials,
                         const Queue& queue) {
  return WithTile<T, uint32_t, kHalfVectors | kShortPlanes>(plan.tiling, [&](auto tile) {
    using Tile = typename decltype(tile)::type;
    const auto kernel = KernelFor<Tile, Args>(p);
    const cudaError_t error =
        AllowSharedBytes(reinterpret_cast<const void*>(kernel), plan.shared_bytes);
    if (error != cudaSuccess) return error;
    const Launch launch{dim3(plan.groups, plan.tiling.parts), kRingThreads, queue, true,
                        static_cast<size_t>(plan.shared_bytes)};
    return launch(kernel, p, args, plan, partials);
  });
}

template cudaError_t Ring<FBN_TYPE>::Run(const Problem&, const ForwardArgs&, const RingPlan&,
                                         double*, const Queue&);
template cudaError_t Ring<FBN_TYPE>::Run(const Problem&, const BackwardArgs&, const RingPlan&,
                                         double*, const Queue&);

}  // namespace fbn::cuda
