#include "cc/core/calls.h"

#include <algorithm>

#include "cc/core/arena.h"
#include "cc/core/groups.h"
#include "cc/core/reserve.h"
#include "cc/core/validation.h"

namespace fbn {
namespace {

// The start of the backward workspace: room to compute the saved statistics again.
struct Recomputed {
  Recomputed(const Problem& p, void* workspace) {
    Arena arena(workspace);
    mean = arena.Take<char>(VectorBytes(p));
    inv_variance = arena.Take<char>(VectorBytes(p));
    residuals = arena.Take<char>(ResidualBytes(p));
    bytes = arena.bytes();
  }

  void* mean;
  void* inv_variance;
  void* residuals;
  size_t bytes;
};

Status Prepare(const Backend& backend, const Problem& p, const Execution& on,
               size_t Sizes::* workspace, Sizes* sizes) {
  FBN_TRY(QuerySizes(backend, p, on.context, sizes));
  return CheckExecution(on, sizes->*workspace);
}

// Back ends go by GatesByResult.
Status BackwardOfInference(const Backend& backend, Problem p, BackwardArgs args,
                           const Execution& on) {
  if (args.x) {
    args.y = nullptr;
  } else {
    args.x = args.y;
    p.has_side_input = 0;  // It is part of y.
  }
  return backend.Backward(p, args, on);
}

Status BackwardFromScratch(const Backend& backend, const Problem& p, BackwardArgs args,
                           Execution on) {
  const Recomputed saved(p, on.workspace);
  on.workspace = static_cast<char*>(on.workspace) + saved.bytes;
  on.workspace_bytes -= saved.bytes;

  ForwardArgs forward = FBN_FORWARD_ARGS_INIT;
  forward.x = args.x;
  forward.input_bias = args.input_bias;
  args.saved_mean = forward.saved_mean = saved.mean;
  args.saved_inv_variance = forward.saved_inv_variance = saved.inv_variance;
  if (backend.traits().is_native && !args.reserve) {
    // Without a mask, the reserve is the residuals alone.
    args.reserve = forward.reserve = saved.residuals;
  }
  FBN_TRY(backend.Forward(p, forward, on));
  return backend.Backward(p, args, on);
}

}  // namespace

Status QuerySizes(const Backend& backend, const Problem& p, fbn_context* context, Sizes* sizes) {
  *sizes = {};
  if (p.channels == 0) return {};
  FBN_TRY(backend.QuerySizes(p, context, sizes));
  if (p.training) {
    sizes->backward_workspace = Recomputed(p, nullptr).bytes +
                                std::max(sizes->forward_workspace, sizes->backward_workspace);
  }
  return {};
}

Status Forward(const Backend& backend, const Problem& p, const ForwardArgs& args,
               const Execution& on) {
  Sizes sizes;
  FBN_TRY(Prepare(backend, p, on, &Sizes::forward_workspace, &sizes));
  FBN_TRY(CheckForwardInputs(p, args, sizes.reserve));
  FBN_TRY(CheckForwardOutputs(p, args));
  if (args.replica_moments && !backend.traits().is_native) return Backend::NoPhases();
  return p.channels == 0 ? Status() : backend.Forward(p, args, on);
}

Status Replay(const Backend& backend, const Problem& p, const ForwardArgs& args,
              const Execution& on) {
  if (!p.training || !backend.traits().is_native) {
    return Unsupported("only training on our own back ends can be replayed");
  }
  if (IsGrouped(p) && p.grouping.samples == 0) return {};  // It has no statistics either.
  Problem given = p;
  given.training = 0;
  given.replays = true;
  Sizes sizes;
  FBN_TRY(Prepare(backend, given, on, &Sizes::forward_workspace, &sizes));
  FBN_TRY(CheckRequired("reserve", args.reserve, p.channels, sizeof(double)));
  FBN_TRY(CheckForwardInputs(given, args, WholeReserveBytes(p)));
  FBN_TRY(CheckForwardOutputs(given, args));
  return p.channels == 0 ? Status() : backend.Forward(given, args, on);
}

Status Squeeze(const Backend& backend, const Problem& p, const ForwardArgs& args,
               const Execution& on) {
  Sizes sizes;
  FBN_TRY(Prepare(backend, p, on, &Sizes::forward_workspace, &sizes));
  FBN_TRY(CheckForwardInputs(p, args, sizes.reserve));
  FBN_TRY(CheckPerSample(p, {{"means", args.means}, {"mean_sums", args.mean_sums}}));
  if (p.channels == 0) return {};
  if (p.training) {
    FBN_TRY(CheckRequired("saved_mean", args.saved_mean, VectorBytes(p), 1));
    ForwardArgs statistics = args;
    statistics.y = nullptr;
    FBN_TRY(backend.Forward(p, statistics, on));
  }
  BackwardArgs saved = FBN_BACKWARD_ARGS_INIT;
  saved.x = args.x, saved.scale = args.scale, saved.offset = args.offset;
  saved.mean = args.mean, saved.variance = args.variance, saved.reserve = args.reserve;
  saved.saved_mean = args.saved_mean, saved.saved_inv_variance = args.saved_inv_variance;
  saved.means = args.means, saved.mean_sums = args.mean_sums;
  return HasSamples(p) ? backend.SumSamples(p, saved, on) : Status();
}

Status GateGradient(const Backend& backend, const Problem& p, const BackwardArgs& args,
                    const Execution& on) {
  Sizes sizes;
  FBN_TRY(Prepare(backend, p, on, &Sizes::backward_workspace, &sizes));
  FBN_TRY(CheckBackwardInputs(p, args, sizes.reserve, backend.traits()));
  FBN_TRY(CheckPerSample(p, {{"dgate", args.dgate}, {"gate_sums", args.gate_sums}}));
  if (p.training) FBN_TRY(CheckRequired("saved_mean", args.saved_mean, VectorBytes(p), 1));
  return p.channels > 0 && HasSamples(p) ? backend.SumSamples(p, args, on) : Status();
}

Status Backward(const Backend& backend, const Problem& p, const BackwardArgs& args,
                const Execution& on) {
  Sizes sizes;
  FBN_TRY(Prepare(backend, p, on, &Sizes::backward_workspace, &sizes));
  FBN_TRY(CheckBackwardInputs(p, args, sizes.reserve, backend.traits()));
  FBN_TRY(CheckGatedInputs(p, args));
  FBN_TRY(CheckBackwardOutputs(p, args));
  if (args.replica_sums) {
    if (!backend.traits().is_native) return Backend::NoPhases();
    FBN_TRY(CheckRequired("saved_mean", args.saved_mean, VectorBytes(p), 1));
  }
  if (p.channels == 0) return {};
  if (!p.training) return BackwardOfInference(backend, p, args, on);
  if (IsGrouped(p)) {
    FBN_TRY(CheckRequired("saved_mean", args.saved_mean, p.grouping.samples, 1));
  } else if (!args.saved_mean) {
    return BackwardFromScratch(backend, p, args, on);
  }
  return backend.Backward(p, args, on);
}

Status ComputeMoments(const Backend& backend, const Problem& p, const void* x, double* moments,
                      const Execution& on) {
  Sizes sizes;
  FBN_TRY(Prepare(backend, p, on, &Sizes::forward_workspace, &sizes));
  if (!p.training) return InvalidArgument("training is 0, but only training has moments");
  FBN_TRY(CheckRequired("moments", moments, p.channels, sizeof(double)));
  FBN_TRY(CheckRequired("x", x, TensorBytes(p), ElementBytes(p.dtype)));
  return p.channels == 0 ? Status() : backend.ComputeMoments(p, x, moments, on);
}

Status ComputeGradientSums(const Backend& backend, const Problem& p, const BackwardArgs& args,
                           double* sums, const Execution& on) {
  Sizes sizes;
  FBN_TRY(Prepare(backend, p, on, &Sizes::backward_workspace, &sizes));
  FBN_TRY(CheckRequired("sums", sums, p.channels, sizeof(double)));
  if (p.training) FBN_TRY(CheckRequired("saved_mean", args.saved_mean, VectorBytes(p), 1));
  FBN_TRY(CheckRequired("x", args.x, TensorBytes(p), 1));
  FBN_TRY(CheckBackwardInputs(p, args, sizes.reserve, backend.traits()));
  FBN_TRY(CheckGatedInputs(p, args));
  BackwardArgs own = args;
  own.y = nullptr;
  own.replica_sums = nullptr;
  return p.channels == 0 ? Status() : backend.ComputeGradientSums(p, own, sums, on);
}

}  // namespace fbn
