// The kernels that work on vectors, and not on tensors.
#include "cc/core/channel.h"
#include "cc/cuda/common/coefficients.h"
#include "cc/cuda/common/for_each.cuh"
#include "cc/cuda/sums/sums.cuh"
#include "cc/cuda/two_pass/launch.h"

namespace fbn::cuda {
namespace {

constexpr int kFinishThreads = 128;

// kLanes threads share a channel.
template <class Real, class Args, int kLanes>
__global__ void FinishKernel(const Problem p, const Args args,
                             const PartialTable<const double> partials, Real* coefficients,
                             double* totals) {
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
  const auto set = [&](Coefficient row, Real value) { coefficients[row * p.channels + c] = value; };
  Affine<Real> affine;
  if constexpr (kIsBackward<Args>) {
    BackwardChannel<Real> channel(p, args, c);
    const Correction<Real> correction = channel.Resolve(p, total);
    channel.Store(p, args);
    affine = channel.affine();
    set(kSlope, correction.slope);
    set(kConstant, correction.constant);
  } else {
    ForwardChannel<Real> channel(args, c);
    affine = channel.Resolve(p, total);
    channel.Store(p, args);
  }
  set(kMean, affine.mean);
  set(kGain, affine.gain);
  set(kBias, affine.bias);
}

}  // namespace

template <class Args>
cudaError_t FinishChannels(const Problem& p, const Args& args,
                           const PartialTable<const double>& partials, void* coefficients,
                           double* totals, cudaStream_t stream) {
  return WithReal(p.dtype, [&](auto real) {
    using Real = decltype(real);
    const bool by_warp = partials.parts > 4;
    const auto kernel = by_warp ? FinishKernel<Real, Args, kWarp> : FinishKernel<Real, Args, 1>;
    const int64_t blocks = CeilDiv<int64_t>(p.channels * (by_warp ? kWarp : 1), kFinishThreads);
    kernel<<<blocks, kFinishThreads, 0, stream>>>(p, args, partials,
                                                  static_cast<Real*>(coefficients), totals);
    return cudaGetLastError();
  });
}

template cudaError_t FinishChannels(const Problem&, const ForwardArgs&,
                                    const PartialTable<const double>&, void*, double*,
                                    cudaStream_t);
template cudaError_t FinishChannels(const Problem&, const BackwardArgs&,
                                    const PartialTable<const double>&, void*, double*,
                                    cudaStream_t);

cudaError_t ConvertVariance(const VarianceConversion& conversion, cudaStream_t stream) {
  return ForEach(conversion.count, conversion, stream);
}

}  // namespace fbn::cuda
