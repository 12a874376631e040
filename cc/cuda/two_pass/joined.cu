// Both passes in one kernel, for a GPU or a problem that the ring does not take. It needs nothing
// newer than compute capability 7.0. Compiled once per FBN_TYPE.
//
// There is one block per multiprocessor. In each round they take as many slices as shared memory
// and the cache can hold until the second pass.
#include "cc/cuda/common/early_launch.cuh"
#include "cc/cuda/common/grid_barrier.cuh"
#include "cc/cuda/device.h"
#include "cc/cuda/two_pass/finish.cuh"
#include "cc/cuda/two_pass/launch.h"
#include "cc/cuda/two_pass/passes.cuh"

namespace fbn::cuda {
namespace {

constexpr int kThreads = kTwoPassThreads;
using Crew = Team<kThreads>;

// A block's step between the passes, in one round.
template <class Real, class Args>
class Between {
  static constexpr bool kBackward = kIsBackward<Args>;

 public:
  struct Shared {
    SliceCoefficients<Real> coefficients;
    double own[3 * kMostWidth];
    double shares[3 * kMostWidth];
  };

  FBN_DEVICE Between(const Problem& p, const Args& args, const JoinedPlan& plan, const Place& place,
                     const Workspace& workspace, Shared& shared)
      : p_(p),
        args_(args),
        plan_(plan),
        t_(plan.tiling),
        place_(place),
        workspace_(workspace),
        shared_(shared) {}

  // Each block merges all of its slice's sums. `wait` returns once they are there.
  template <class Wait>
  FBN_DEVICE void ResolveOwn(Partial sums, const Wait& wait) const {
    const int i = threadIdx.x;
    const int64_t c = place_.Channel(p_, t_, i);
    auto channel = LoadChannel(c);  // Its loads overlap the wait.
    if (t_.parts > 1) {
      wait();
      const auto table = TableOfSample(workspace_.partials, t_.parts, p_.channels, place_.sample);
      // Whole warps take part or not.
      if (place_.Has(t_, threadIdx.x / kWarp * kWarp / Crew::kSize))
        sums = MergeParts<kBackward>(
            table, place_.Channel(p_, t_, min(Crew::Channel(), t_.width - 1)), Crew::kSize);
    }
    // Few warps go on from here, since float64 is slow on many GPUs.
    const PartialTable<double> own{shared_.own, 1, kMostWidth};
    if (Crew::Member() == 0) own.Set(0, Crew::Channel(), sums);
    __syncthreads();
    if (IsGrouped(p_)) return ResolveGroups(c, own);
    if (!place_.Has(t_, i)) return;
    shared_.coefficients.Set(i, channel.Resolve(p_, own.Get(0, i)));
    if constexpr (kBackward) shared_.coefficients.Set(i, channel.affine());
    if (place_.part == 0) channel.Store(p_, args_);
  }

  // One warp in the grid merges each channel or group of the round, which begins at slice `first`.
  FBN_DEVICE void ResolveForAll(const Args& all, int64_t first) const {
    const int64_t end = min(first + gridDim.x, plan_.slices);
    const int64_t blocks = gridDim.x * gridDim.y;
    const int64_t warp = threadIdx.x / kWarp * blocks + blockIdx.y * gridDim.x + blockIdx.x;
    const int64_t warps = kThreads / kWarp * blocks;
    if (IsGrouped(p_)) {
      const auto groups_before = [&](unsigned slice) {
        return slice / unsigned(t_.slices) * p_.grouping.groups;
      };
      for (int64_t group = groups_before(first) + warp; group < groups_before(end); group += warps)
        FinishGroup<Real>(p_, all, group, t_.TableRows(), workspace_);
      return;
    }
    const PartialTable<double> table{workspace_.partials, t_.TableRows(), p_.channels};
    for (int64_t c = first * t_.width + warp; c < min(end * t_.width, p_.channels); c += warps) {
      auto channel = LoadChannel(c);
      const Partial sums = MergeParts<kBackward>(table, c, kWarp);
      if (threadIdx.x % kWarp != 0) continue;
      const CoefficientWriter<Real> write{workspace_.Coefficients<Real>(0) + c, p_.channels};
      write(channel.Resolve(p_, sums));
      if constexpr (kBackward) write(channel.affine());
      channel.Store(p_, args_);
    }
  }

  FBN_DEVICE void Collect() const {
    if (!place_.Has(t_, threadIdx.x)) return;
    const Real* coefficients = workspace_.Coefficients<Real>(place_.sample);
    __builtin_assume(coefficients != nullptr);
    LoadCoefficients(p_, args_, place_.Channel(p_, t_, threadIdx.x), coefficients,
                     shared_.coefficients, threadIdx.x);
  }

 private:
  FBN_DEVICE auto LoadChannel(int64_t c) const {
    if constexpr (kBackward) {
      return BackwardChannel<Real>(p_, args_, c);
    } else {
      return ForwardChannel<Real>(args_, c);
    }
  }

  // The slice has whole groups. All of its parts store the same values.
  FBN_DEVICE void ResolveGroups(int64_t c, const PartialTable<double>& own) const {
    const int i = threadIdx.x;
    const PartialTable<double> shares{shared_.shares, 1, kMostWidth};
    if (place_.Has(t_, i)) shares.Set(0, i, ShareOfGroup<Real>(args_, c, own.Get(0, i)));
    __syncthreads();
    if (!place_.Has(t_, i)) return;
    const int width = static_cast<int>(p_.channels) / static_cast<int>(p_.grouping.groups);
    const int first = i / width * width;
    SumsOf<kBackward> group{shares.Get(0, first).first};
    for (int other = first; other < first + width; ++other) group.Add(shares.Get(0, other));
    ResolveInGroup<Real>(p_, args_, c, own.Get(0, i), group.Finish(),
                         [&](const auto& found) { shared_.coefficients.Set(i, found); });
  }

  const Problem& p_;
  const Args& args_;
  const JoinedPlan& plan_;
  const Tiling& t_;
  const Place& place_;
  const Workspace& workspace_;
  Shared& shared_;
};

// `slice` counts those of all samples. A block that has none left must still meet the others.
FBN_DEVICE Place PlaceAt(const Problem& p, const JoinedPlan& plan, unsigned slice) {
  if (slice < plan.slices) return Place::OfBlock(p, plan.tiling, slice);
  return {0, static_cast<unsigned>(plan.tiling.slices), static_cast<int>(blockIdx.y)};
}

// Gives memory work for the time between the passes.
template <class Tile, class Args>
FBN_DEVICE void Prefetch(const Problem& p, const Args& all, const JoinedPlan& plan,
                         unsigned slice) {
  using T = typename Tile::T;
  if (slice >= plan.slices) return;
  const Place place = Place::OfBlock(p, plan.tiling, slice);
  const Tile tile(p, plan.tiling, place.slice, place.part);
  const Args args = place.Of(p, all);
#pragma unroll 1
  for (int k = 0; k < plan.prefetched_steps && tile.Has(k); ++k) {
    PrefetchToL2(static_cast<const T*>(args.x) + tile.Index(k));
    if constexpr (kIsBackward<Args>) PrefetchToL2(static_cast<const T*>(args.dy) + tile.Index(k));
  }
}

template <class Tile, class Args, bool kAdds>
__global__ __launch_bounds__(kThreads, 1) void JoinedKernel(const Problem p, const Args all,
                                                            const JoinedPlan plan,
                                                            const Workspace workspace) {
  using Real = RealOf<typename Tile::T>;
  using Step = Between<Real, Args>;
  extern __shared__ uint4 slots[];
  __shared__ typename Step::Shared shared;
  static_assert(sizeof(shared) + sizeof(SliceCoefficients<Real>) +
                    sizeof(typename BlockSums<Tile, kIsBackward<Args>, kThreads>::Shared) <=
                kJoinedScratchBytes);
  __builtin_assume(p.training);
  const Tiling& t = plan.tiling;
  const SharedStash<typename ItemArithmetic<Tile>::Item, 1 + kIsBackward<Args>> stash(slots, plan);
  AwaitEarlierKernels();
  for (unsigned first = 0; first < plan.slices; first += gridDim.x) {
    const Place place = PlaceAt(p, plan, first + blockIdx.x);
    const Args args = place.Of(p, all);
    const Tile tile(p, t, place.slice, place.part);
    const Partial sums = SumPart<PlainInput<Tile>>(p, args, t, place, tile, stash);
    if (plan.cooperates || (kIsBackward<Args> && IsGrouped(p)))
      StorePartial<kThreads>(p, t, place, sums, workspace.partials);
    GridBarrier barrier;
    if (plan.cooperates) barrier.Arrive();  // Before any load, which its fence would wait for.
    Prefetch<Tile>(p, all, plan, first + gridDim.x + blockIdx.x);

    const Step between(p, args, plan, place, workspace, shared);
    if (plan.delegates) {
      barrier.Wait();
      between.ResolveForAll(all, first);
      barrier.Arrive();
      barrier.Wait();
      between.Collect();
    } else {
      between.ResolveOwn(sums, [&] { barrier.Wait(); });
    }
    __syncthreads();

    PlainInput<Tile> input(p, nullptr, t, place, tile);
    WritePart<kAdds>(p, args, t, place, tile, input, stash, false,
                     [&] { return ItemArithmetic<Tile>(tile, shared.coefficients); });
  }
}

}  // namespace

template <class T>
template <class Args>
cudaError_t Joined<T>::Run(const Problem& p, const Args& args, const JoinedPlan& plan,
                           const Workspace& workspace, const Queue& queue) {
  return WithTile<T, uint32_t, kRaggedPlanes>(plan.tiling, [&](auto tile) {
    using Tile = typename decltype(tile)::type;
    const auto kernel = p.has_side_input ? JoinedKernel<Tile, Args, !kIsBackward<Args>>
                                         : JoinedKernel<Tile, Args, false>;
    const cudaError_t error =
        AllowSharedBytes(reinterpret_cast<const void*>(kernel), plan.most_shared_bytes);
    if (error != cudaSuccess) return error;
    const Launch launch{dim3(plan.slices_at_once, plan.tiling.parts), kThreads, queue,
                        plan.cooperates, static_cast<size_t>(plan.shared_bytes)};
    return launch(kernel, p, args, plan, workspace);
  });
}

template cudaError_t Joined<FBN_TYPE>::Run(const Problem&, const ForwardArgs&, const JoinedPlan&,
                                           const Workspace&, const Queue&);
template cudaError_t Joined<FBN_TYPE>::Run(const Problem&, const BackwardArgs&, const JoinedPlan&,
                                           const Workspace&, const Queue&);

}  // namespace fbn::cuda
