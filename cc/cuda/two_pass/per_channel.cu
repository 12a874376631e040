// The kernels that work on vectors, and not on tensors.
#include "cc/core/channel.h"
#include "cc/core/samples.h"
#include "cc/cuda/common/coefficients.h"
#include "cc/cuda/common/for_each.cuh"
#include "cc/cuda/sums/sums.cuh"
#include "cc/cuda/two_pass/launch.h"

namespace fbn::cuda {
namespace {

constexpr int kFinishThreads = 128;

// Into one channel's column of the coefficients.
template <class Real>
struct CoefficientWriter {
  FBN_DEVICE void operator()(const Affine<Real>& affine) const {
    column[kMean * channels] = affine.mean;
    column[kGain * channels] = affine.gain;
    column[kBias * channels] = affine.bias;
  }
  FBN_DEVICE void operator()(const Correction<Real>& correction) const {
    column[kSlope * channels] = correction.slope;
    column[kConstant * channels] = correction.constant;
  }

  Real* column;
  int64_t channels;
};

// kLanes threads share a channel.
template <class Real, class Args, class Table, int kLanes>
__global__ void FinishKernel(const Problem p, const Args args, const Table partials,
                             Real* coefficients, double* totals) {
  const int64_t wanted = (int64_t{blockIdx.x} * kFinishThreads + threadIdx.x) / kLanes;
  const int64_t c = min(wanted, p.channels - 1);  // Spare lanes still take part in shuffles.
  const int lane = threadIdx.x % kLanes;
  SumsOf<kIsBackward<Args>> sums{kIsBackward<Args> ? 0 : PivotOf(partials, c)};
#pragma unroll 4
  for (int64_t part = lane; part < partials.parts; part += kLanes) sums.Add(partials.Get(part, c));
  AddAcrossLanes(kLanes, sums.count, sums.first, sums.second);
  if (lane != 0 || wanted != c) return;

  Partial total = sums.Finish();
  if constexpr (kIsBackward<Args>) {
    if (!args.replica_sums) total.count = ValuesPerChannel(p);  // See WinnersProblem.
  }
  if (totals) PartialTable<double>{totals, 1, p.channels}.Set(0, c, total);
  ResolveChannel<Real>(p, args, c, total, CoefficientWriter<Real>{coefficients + c, p.channels});
}

template <class Real, class Args, class Table>
cudaError_t Finish(const Problem& p, const Args& args, const Table& partials, void* coefficients,
                   double* totals, cudaStream_t stream) {
  const bool by_warp = partials.parts > 4;
  const auto kernel =
      by_warp ? FinishKernel<Real, Args, Table, kWarp> : FinishKernel<Real, Args, Table, 1>;
  const int64_t blocks = CeilDiv<int64_t>(p.channels * (by_warp ? kWarp : 1), kFinishThreads);
  kernel<<<blocks, kFinishThreads, 0, stream>>>(p, args, partials, static_cast<Real*>(coefficients),
                                                totals);
  return cudaGetLastError();
}

}  // namespace

template <class Args>
cudaError_t FinishChannels(const Problem& p, const Args& args,
                           const PartialTable<const double>& partials, void* coefficients,
                           double* totals, cudaStream_t stream) {
  return WithReal(p.dtype, [&](auto real) {
    return Finish<decltype(real)>(p, args, partials, coefficients, totals, stream);
  });
}

template cudaError_t FinishChannels(const Problem&, const ForwardArgs&,
                                    const PartialTable<const double>&, void*, double*,
                                    cudaStream_t);
template cudaError_t FinishChannels(const Problem&, const BackwardArgs&,
                                    const PartialTable<const double>&, void*, double*,
                                    cudaStream_t);

cudaError_t FinishGatedChannels(const Problem& p, const BackwardArgs& args, void* coefficients,
                                double* totals, cudaStream_t stream) {
  return WithReal(p.dtype, [&](auto real) {
    using Real = decltype(real);
    return Finish<Real>(p, args, GatedTable<Real>(p, args), coefficients, totals, stream);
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
