// The kernels that work on vectors, and not on tensors.
#include "cc/core/samples.h"
#include "cc/cuda/common/early_launch.cuh"
#include "cc/cuda/common/for_each.cuh"
#include "cc/cuda/two_pass/finish.cuh"
#include "cc/cuda/two_pass/launch.h"

namespace fbn::cuda {
namespace {

constexpr int kFinishThreads = 128;

FBN_DEVICE int64_t ThreadIndex() { return int64_t{blockIdx.x} * kFinishThreads + threadIdx.x; }

Launch LaunchOf(int64_t threads, const Queue& queue) {
  return {dim3(CeilDiv<int64_t>(threads, kFinishThreads)), kFinishThreads, queue};
}

// kLanes threads share a channel.
template <class Real, class Args, class Table, int kLanes>
__global__ void FinishKernel(const Problem p, const Args args, const Table partials,
                             Real* coefficients, double* totals) {
  const int64_t wanted = ThreadIndex() / kLanes;
  const int64_t c = min(wanted, p.channels - 1);  // Spare lanes still take part in shuffles.
  AwaitEarlierKernels();
  Partial total = MergeParts<kIsBackward<Args>>(partials, c, kLanes);
  if (threadIdx.x % kLanes != 0 || wanted != c) return;

  if constexpr (kIsBackward<Args>) {
    if (!args.replica_sums) total.count = ValuesPerChannel(p);  // See WinnersProblem.
  }
  if (totals) PartialTable<double>{totals, 1, p.channels}.Set(0, c, total);
  ResolveChannel<Real>(p, args, c, total, CoefficientWriter<Real>{coefficients + c, p.channels});
}

template <class Real, class Args, class Table>
cudaError_t Finish(const Problem& p, const Args& args, const Table& partials, void* coefficients,
                   double* totals, const Queue& queue) {
  const bool by_warp = partials.parts > 4;
  return LaunchOf(p.channels * (by_warp ? kWarp : 1), queue)(
      by_warp ? FinishKernel<Real, Args, Table, kWarp> : FinishKernel<Real, Args, Table, 1>, p,
      args, partials, static_cast<Real*>(coefficients), totals);
}

template <class Real, class Args>
__global__ void FinishGroupsKernel(const Problem p, int64_t samples, const Args args, int64_t rows,
                                   const Workspace workspace) {
  AwaitEarlierKernels();
  const int64_t group = ThreadIndex() / kWarp;
  if (group < samples * p.grouping.groups) FinishGroup<Real>(p, args, group, rows, workspace);
}

// All samples' sums, as their shares of doffset and dscale.
template <class Real>
struct ParameterTable {
  FBN_DEVICE Partial Get(int64_t part, int64_t channel) const {
    const auto sample = static_cast<uint32_t>(part) / static_cast<uint32_t>(rows);
    return ShareOfParameters<Real>(ArgsOfSample(p, args, sample), channel, all.Get(part, channel));
  }

  const Problem& p;
  const BackwardArgs& args;
  PartialTable<double> all;
  int64_t rows;
  int64_t parts = all.parts;
};

template <class Real>
__global__ void SumParametersKernel(const Problem p, int64_t samples, const BackwardArgs args,
                                    int64_t rows, double* partials) {
  AwaitEarlierKernels();
  const int64_t c = ThreadIndex() / kWarp;
  if (c >= p.channels) return;
  const ParameterTable<Real> table{p, args, {partials, samples * rows, p.channels}, rows};
  const Partial total = MergeParts<true>(table, c, kWarp);
  if (threadIdx.x % kWarp != 0) return;
  StoreIfWanted<Real>(args.doffset, c, total.first);
  StoreIfWanted<Real>(args.dscale, c, total.second);
}

}  // namespace

template <class Args>
cudaError_t FinishChannels(const Problem& p, const Args& args,
                           const PartialTable<const double>& partials, void* coefficients,
                           double* totals, const Queue& queue) {
  return WithReal(p.dtype, [&](auto real) {
    return Finish<decltype(real)>(p, args, partials, coefficients, totals, queue);
  });
}

template <class Args>
cudaError_t FinishGroups(const Problem& p, int64_t samples, const Args& args, int64_t rows,
                         const Workspace& workspace, const Queue& queue) {
  return WithReal(p.dtype, [&](auto real) {
    return LaunchOf(samples * p.grouping.groups * kWarp, queue)(
        FinishGroupsKernel<decltype(real), Args>, p, samples, args, rows, workspace);
  });
}

#define FBN_INSTANTIATE(Args)                                                            \
  template cudaError_t FinishChannels(const Problem&, const Args&,                       \
                                      const PartialTable<const double>&, void*, double*, \
                                      const Queue&);                                     \
  template cudaError_t FinishGroups(const Problem&, int64_t, const Args&, int64_t,       \
                                    const Workspace&, const Queue&);
FBN_INSTANTIATE(ForwardArgs)
FBN_INSTANTIATE(BackwardArgs)

cudaError_t SumParameters(const Problem& p, int64_t samples, const BackwardArgs& args, int64_t rows,
                          double* partials, const Queue& queue) {
  return WithReal(p.dtype, [&](auto real) {
    return LaunchOf(p.channels * kWarp, queue)(SumParametersKernel<decltype(real)>, p, samples,
                                               args, rows, partials);
  });
}

cudaError_t FinishGatedChannels(const Problem& p, const BackwardArgs& args, void* coefficients,
                                double* totals, const Queue& queue) {
  return WithReal(p.dtype, [&](auto real) {
    using Real = decltype(real);
    return Finish<Real>(p, args, GatedTable<Real>(p, args), coefficients, totals, queue);
  });
}

cudaError_t MergeSamples(const Problem& p, const BackwardArgs& args, int64_t parts, double* pieces,
                         cudaStream_t stream) {
  return WithReal(p.dtype, [&](auto real) {
    const SampleSums<decltype(real)> sums(p, args, parts, pieces);
    return ForEach(sums.merges(), sums, stream);
  });
}

cudaError_t ConvertVariance(const VarianceConversion& conversion, cudaStream_t stream) {
  return ForEach(conversion.count, conversion, stream);
}

}  // namespace fbn::cuda
