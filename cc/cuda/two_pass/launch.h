// The two-pass path's entry points. Args is ForwardArgs or BackwardArgs; T is the element type.
// For a group norm, `p` is the problem of one of its `samples`.
#pragma once

#include "cc/core/partials.h"
#include "cc/core/variance.h"
#include "cc/cuda/common/queue.h"
#include "cc/cuda/two_pass/joined_plan.h"
#include "cc/cuda/two_pass/plan.h"
#include "cc/cuda/two_pass/workspace.h"

namespace fbn::cuda {

// The two-pass path takes every problem: Sums, FinishChannels or FinishGroups, Elementwise.
template <class T>
struct TwoPass {
  template <class Args>
  static cudaError_t Sums(const Problem& p, int64_t samples, const Args& args, const Tiling& tiling,
                          double* partials, const Queue& queue);

  // The gradient of an input's bias goes to the workspace's partials.
  template <class Args>
  static cudaError_t Elementwise(const Problem& p, int64_t samples, const Args& args,
                                 const Tiling& tiling, const Workspace& workspace,
                                 const Queue& queue);

  // In the place of Elementwise, for a problem that pools. Inference needs no coefficients.
  template <class Args>
  static cudaError_t Pooled(const Problem& p, const Args& args, const Tiling& tiling,
                            const void* coefficients, double* partials, const Queue& queue);

  // And for one with a gate.
  template <class Args>
  static cudaError_t Gated(const Problem& p, const Args& args, const Tiling& tiling,
                           const void* coefficients, const Queue& queue);

  // Sets the SampleSums of cc/core/samples.h, which MergeSamples then completes.
  static cudaError_t SumSamples(const Problem& p, const BackwardArgs& args, const Tiling& tiling,
                                double* pieces, const Queue& queue);
};

// All three as one kernel.
template <class T>
struct Joined {
  template <class Args>
  static cudaError_t Run(const Problem& p, const Args& args, const JoinedPlan& plan,
                         const Workspace& workspace, const Queue& queue);
};

// Merges the partials. Writes the vectors in args, the coefficients, and `totals` unless null.
template <class Args>
cudaError_t FinishChannels(const Problem& p, const Args& args,
                           const PartialTable<const double>& partials, void* coefficients,
                           double* totals, const Queue& queue);

// The same from a GatedTable.
cudaError_t FinishGatedChannels(const Problem& p, const BackwardArgs& args, void* coefficients,
                                double* totals, const Queue& queue);

// And for a group norm, whose partials have `rows` for each sample.
template <class Args>
cudaError_t FinishGroups(const Problem& p, int64_t samples, const Args& args, int64_t rows,
                         const Workspace& workspace, const Queue& queue);

// A group norm's dscale and doffset, from those partials.
cudaError_t SumParameters(const Problem& p, int64_t samples, const BackwardArgs& args, int64_t rows,
                          double* partials, const Queue& queue);

cudaError_t MergeSamples(const Problem& p, const BackwardArgs& args, int64_t parts, double* pieces,
                         cudaStream_t stream);

cudaError_t ConvertVariance(const VarianceConversion& conversion, cudaStream_t stream);

}  // namespace fbn::cuda
