#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "cc/core/problem.h"
#include "cc/core/status.h"
#include "cc/core/traits.h"
#include "cc/core/variance.h"

// Holds what a back end keeps between calls. The back end creates it on first use.
struct fbn_context {
  std::once_flag created;
  std::shared_ptr<void> state;
};

namespace fbn {

struct Sizes {
  size_t forward_workspace = 0;
  size_t backward_workspace = 0;
  size_t reserve = 0;
};

// Calls arrive validated, with at least one channel and with buffers of the sizes asked for.
class Backend {
 public:
  virtual ~Backend() = default;

  // Each declines with FBN_UNSUPPORTED and the reason.
  virtual Status Available() const { return {}; }
  virtual Status Accepts(const Problem& /*p*/) const { return {}; }

  // Once Available.
  virtual std::string Description() const = 0;
  virtual double MinEpsilon() const { return 0; }

  virtual BackendTraits traits() const { return kNativeTraits; }

  virtual Status QuerySizes(const Problem& p, fbn_context* context, Sizes* sizes) const = 0;

  // With no result to write, training computes the statistics only, and writes no ReLU mask.
  virtual Status Forward(const Problem& p, const ForwardArgs& args, const Execution& on) const = 0;

  // In training, args has the saved statistics.
  virtual Status Backward(const Problem& p, const BackwardArgs& args,
                          const Execution& on) const = 0;

  virtual Status ComputeMoments(const Problem& /*p*/, const void* /*x*/, double* /*moments*/,
                                const Execution& /*on*/) const {
    return NoPhases();
  }

  virtual Status ComputeGradientSums(const Problem& /*p*/, const BackwardArgs& /*args*/,
                                     double* /*sums*/, const Execution& /*on*/) const {
    return NoPhases();
  }

  // Writes the SampleSums of cc/core/samples.h. args.dy may be null.
  virtual Status SumSamples(const Problem& /*p*/, const BackwardArgs& /*args*/,
                            const Execution& /*on*/) const {
    return Unsupported("this back end has no sample index: use backend auto");
  }

  virtual Status Convert(const VarianceConversion& conversion, void* stream) const = 0;

  static Status NoPhases() {
    return Unsupported("this back end cannot run synchronized training: use backend auto");
  }
};

}  // namespace fbn
