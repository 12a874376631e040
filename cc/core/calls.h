// The C API's calls on a chosen back end: validation, and the work that all back ends share.
#pragma once

#include "cc/core/backend.h"

namespace fbn {

// Each takes a problem that passed CheckProblem and that `backend` accepts.
Status QuerySizes(const Backend& backend, const Problem& p, fbn_context* context, Sizes* sizes);
Status Forward(const Backend& backend, const Problem& p, const ForwardArgs& args,
               const Execution& on);
Status Replay(const Backend& backend, const Problem& p, const ForwardArgs& args,
              const Execution& on);
Status Squeeze(const Backend& backend, const Problem& p, const ForwardArgs& args,
               const Execution& on);
Status GateGradient(const Backend& backend, const Problem& p, const BackwardArgs& args,
                    const Execution& on);
Status Backward(const Backend& backend, const Problem& p, const BackwardArgs& args,
                const Execution& on);
Status ComputeMoments(const Backend& backend, const Problem& p, const void* x, double* moments,
                      const Execution& on);
Status ComputeGradientSums(const Backend& backend, const Problem& p, const BackwardArgs& args,
                           double* sums, const Execution& on);

}  // namespace fbn
