// The ring's entry point. Args is ForwardArgs or BackwardArgs; T is the element type.
#pragma once

#include "cc/cuda/common/queue.h"
#include "cc/cuda/ring/plan.h"

namespace fbn::cuda {

// All of a training call in one cooperative kernel.
template <class T>
struct Ring {
  template <class Args>
  static cudaError_t Run(const Problem& p, const Args& args, const RingPlan& plan, double* partials,
                         const Queue& queue);
};

}  // namespace fbn::cuda
