// The two-pass path's entry points. Args is ForwardArgs or BackwardArgs; T is the element type.
#pragma once

#include <cuda_runtime_api.h>

#include "cc/core/partials.h"
#include "cc/core/variance.h"
#include "cc/cuda/two_pass/plan.h"

namespace fbn::cuda {

// The two-pass path takes every problem: Sums, FinishChannels, Elementwise.
template <class T>
struct TwoPass {
  template <class Args>
  static cudaError_t Sums(const Problem& p, const Args& args, const Tiling& tiling,
                          double* partials, cudaStream_t stream);

  // Inference needs no coefficients. The gradient of an input's bias goes to `partials`.
  template <class Args>
  static cudaError_t Elementwise(const Problem& p, const Args& args, const Tiling& tiling,
                                 const void* coefficients, double* partials, bool launches_early,
                                 cudaStream_t stream);

  // All three as one kernel, in which a block has whole channels.
  template <class Args>
  static cudaError_t WholeChannels(const Problem& p, const Args& args, const Tiling& tiling,
                                   bool launches_early, cudaStream_t stream);

  // In the place of Elementwise, for a problem that pools.
  template <class Args>
  static cudaError_t Pooled(const Problem& p, const Args& args, const Tiling& tiling,
                            const void* coefficients, double* partials, bool launches_early,
                            cudaStream_t stream);

  // And for one with samples.
  template <class Args>
  static cudaError_t Gated(const Problem& p, const Args& args, const Tiling& tiling,
                           const void* coefficients, bool launches_early, cudaStream_t stream);

  // Sets the SampleSums of cc/core/samples.h, which MergeSamples then completes.
  static cudaError_t SumSamples(const Problem& p, const BackwardArgs& args, const Tiling& tiling,
                                double* pieces, bool launches_early, cudaStream_t stream);
};

// Merges the partials. Writes the vectors in args, the coefficients, and `totals` unless null.
template <class Args>
cudaError_t FinishChannels(const Problem& p, const Args& args,
                           const PartialTable<const double>& partials, void* coefficients,
                           double* totals, cudaStream_t stream);

// The same from a GatedTable.
cudaError_t FinishGatedChannels(const Problem& p, const BackwardArgs& args, void* coefficients,
                                double* totals, cudaStream_t stream);

cudaError_t MergeSamples(const Problem& p, const BackwardArgs& args, int64_t parts, double* pieces,
                         cudaStream_t stream);

cudaError_t ConvertVariance(const VarianceConversion& conversion, cudaStream_t stream);

}  // namespace fbn::cuda
