#include "cc/cudnn/call.h"

#include <algorithm>

#include "cc/core/arena.h"
#include "cc/cudnn/traits.h"

namespace fbn::cudnn {
namespace {

// cuDNN's kernels load vectors without asking, and a fault ends the CUDA context.
template <class... Pointers>
bool AllAligned(Pointers... pointers) {
  return (IsAligned(pointers, 16) && ...);
}

Status Misaligned(const char* names) {
  return Unsupported(names, " is not aligned to 16 bytes, as cuDNN needs: use backend auto");
}

template <class... Pointers>
bool IsAnyOf(In output, Pointers... inputs) {
  return ((output == inputs) || ...);
}

// The native back end's kernels, as element-wise steps.
class Steps {
 public:
  explicit Steps(const Call& call) : c_(call) {
    on_.workspace = call.w.scratch;
    on_.workspace_bytes = call.w.scratch_bytes;
    on_.stream = call.stream;
  }

  // The vectors of zeros and ones, which are filled on first use.
  Status NeedConstants() {
    if (std::exchange(has_constants_, true)) return {};
    return c_.platform.for_each_channel(
        {ChannelStep::kFillConstants, c_.p, {}, c_.w.zeros, c_.w.ones}, c_.stream);
  }

  template <class Args>
  Status Parameters(const Args& args, Buffers* b) {
    if (!AllAligned(args.x, args.scale, args.offset, args.mean, args.variance, args.saved_mean,
                    args.saved_inv_variance)) {
      return Misaligned("x, scale, offset or a statistic");
    }
    b->x = args.x;
    b->side_input = args.side_input;
    b->scale = args.scale ? args.scale : c_.w.ones;
    b->offset = args.offset ? args.offset : c_.w.zeros;
    b->workspace = c_.w.scratch;
    return args.scale && args.offset ? Status() : NeedConstants();
  }

  Status Convert(bool to_variance, double epsilon, In input, Out output) const {
    const int32_t real = c_.p.dtype == FBN_FLOAT64 ? FBN_FLOAT64 : FBN_FLOAT32;
    return c_.platform.native.Convert({real, c_.p.channels, input, output, epsilon, to_variance},
                                      c_.stream);
  }

  // to = blend(activation(from + side_input)), for the problem's activation if `activates`.
  Status Finish(In from, bool activates, In side_input, const fbn_blend& blend, Out to) {
    Problem p = AsInference(0);
    if (!activates) p.activation = FBN_ACTIVATION_NONE;
    return Apply(p, from, side_input, blend, to);
  }

  Status FinishVector(In from, const fbn_blend& blend, Out to) {
    if (!to || to == from) return {};
    Problem p = AsInference(0);
    p.outer = p.inner = 1;
    p.dtype = p.dtype == FBN_FLOAT64 ? FBN_FLOAT64 : FBN_FLOAT32;
    p.activation = FBN_ACTIVATION_NONE;
    return Apply(p, from, nullptr, blend, to);
  }

  // Writes the workspace's `gated`, and spoils its `result`.
  Status ApplySlope(const BackwardArgs& given) {
    BackwardArgs args = FBN_BACKWARD_ARGS_INIT;
    args.dy = given.dy;
    Problem p = AsInference(c_.p.training ? 0 : c_.p.epsilon);
    p.has_side_input = AddsBefore(p);
    if (BackwardNeeds(c_.p, kTraits).y) {
      FBN_TRY(NeedConstants());
      p.has_side_input = 0;
      args.x = given.y, args.mean = c_.w.zeros, args.variance = c_.w.ones;
      args.dx = c_.w.gated;
    } else {
      if (c_.p.training) FBN_TRY(Convert(true, 0, given.saved_inv_variance, c_.w.variance));
      args.x = given.x, args.side_input = given.side_input;
      args.scale = given.scale, args.offset = given.offset;
      args.mean = c_.p.training ? given.saved_mean : given.mean;
      args.variance = c_.p.training ? c_.w.variance : given.variance;
      args.dx = c_.w.result, args.dz = c_.w.gated;
    }
    return c_.platform.native.Backward(p, args, on_);
  }

  Status DataGradientOfInference(BackwardArgs args) const {
    args.dscale = args.doffset = nullptr;
    return c_.platform.native.Backward(c_.p, args, on_);
  }

 private:
  Problem AsInference(double epsilon) const {
    Problem p = c_.p;
    p.training = 0;
    p.epsilon = epsilon;
    return p;
  }

  Status Apply(Problem p, In from, In side_input, const fbn_blend& blend, Out to) {
    FBN_TRY(NeedConstants());
    p.has_side_input = side_input != nullptr;
    ForwardArgs args = FBN_FORWARD_ARGS_INIT;
    args.blend = blend;
    args.x = from, args.side_input = side_input, args.y = to;
    args.mean = c_.w.zeros, args.variance = c_.w.ones;
    return c_.platform.native.Forward(p, args, on_);
  }

  const Call& c_;
  Execution on_ = FBN_EXECUTION_INIT;
  bool has_constants_ = false;
};

// Forward and backward must agree on it, since only an Ex forward fills the reserve.
template <class Args>
const Engine* FastEngineFor(const Call& call, const Args& args) {
  return AllAligned(args.side_input, args.reserve) ? call.engines.fast.get() : nullptr;
}

// Runs attempt(the fast engine), and attempt(the plain one) if there is none or cuDNN refuses it.
template <class Attempt>
Status TryEngines(const Call& call, const Engine* fast, const Attempt& attempt) {
  if (fast) {
    if (Status status = attempt(*fast); status.code() != FBN_UNSUPPORTED) return status;
  }
  return attempt(*call.engines.plain);
}

}  // namespace

Workspace::Workspace(const Problem& p, const Engines& engines, size_t native_bytes, bool backward,
                     void* base) {
  Arena arena(base);
  for (void** vector : {&zeros, &ones, &mean, &inv_variance, &variance, &dscale, &doffset}) {
    *vector = arena.Take<char>(VectorBytes(p));
  }
  result = arena.Take<char>(TensorBytes(p));
  gated = arena.Take<char>(backward ? TensorBytes(p) : 0);
  reserve = arena.Take<char>(engines.fast && !backward ? engines.fast->sizes().reserve : 0);
  scratch_bytes = native_bytes;
  for (const Engine* engine : {engines.plain.get(), engines.fast.get()}) {
    if (!engine) continue;
    const Sizes& sizes = engine->sizes();
    scratch_bytes =
        std::max(scratch_bytes, backward ? sizes.backward_workspace : sizes.forward_workspace);
  }
  scratch = arena.Take<char>(scratch_bytes);
  bytes = arena.bytes();
}

Status Call::Forward(const ForwardArgs& args) const {
  Steps steps(*this);
  Buffers b{};
  FBN_TRY(steps.Parameters(args, &b));
  b.mean = p.training ? w.mean : const_cast<Out>(args.mean);
  b.inv_variance = w.inv_variance;
  b.variance = args.variance;
  b.reserve = args.reserve ? args.reserve : w.reserve;
  const bool direct = args.y && !Blends(args.blend) && AllAligned(args.y) &&
                      !IsAnyOf(args.y, args.x, args.side_input);
  const bool is_plain = !p.has_side_input && p.activation == FBN_ACTIVATION_NONE;

  return TryEngines(
      *this, args.y ? FastEngineFor(*this, args) : nullptr, [&](const Engine& engine) {
        const bool complete = is_plain || engine.fuses();
        b.y = direct && complete ? args.y : w.result;
        if (p.training) {
          FBN_TRY(engine.Training(handle, b, epsilon));
          FBN_TRY(platform.for_each_channel(
              {ChannelStep::kStoreStatistics, p, args, w.mean, w.inv_variance}, stream));
        } else {
          if (engine.takes_inv_variance())
            FBN_TRY(steps.Convert(false, p.epsilon, args.variance, w.inv_variance));
          FBN_TRY(engine.Inference(handle, b, epsilon));
        }
        if (!args.y || b.y == args.y) return Status();
        return steps.Finish(b.y, !complete, complete ? nullptr : args.side_input, args.blend,
                            args.y);
      });
}

Status Call::Backward(const BackwardArgs& args) const {
  Steps steps(*this);
  if (!NeedsGradientSums(p, args)) return steps.DataGradientOfInference(args);
  if (!AllAligned(args.dy)) return Misaligned("dy");
  Buffers b{};
  FBN_TRY(steps.Parameters(args, &b));
  if (!p.training) FBN_TRY(steps.Convert(false, p.epsilon, args.variance, w.inv_variance));
  b.mean = const_cast<Out>(p.training ? args.saved_mean : args.mean);
  b.inv_variance = p.training ? const_cast<Out>(args.saved_inv_variance) : w.inv_variance;
  b.y = const_cast<Out>(args.y);
  b.reserve = const_cast<Out>(args.reserve);
  const auto place_vector = [&](Out wanted, Out spare) {
    return wanted && AllAligned(wanted) && !Blends(args.parameter_blend) ? wanted : spare;
  };
  b.dscale = place_vector(args.dscale, w.dscale);
  b.doffset = place_vector(args.doffset, w.doffset);
  const auto place = [&](Out wanted, Out spare) {
    const bool direct = p.training && wanted && !Blends(args.data_blend) && AllAligned(wanted) &&
                        !IsAnyOf(wanted, args.dy, args.x, args.y, args.side_input);
    return direct ? wanted : spare;
  };
  b.dx = place(args.dx, w.result);

  const Engine* fast = AllAligned(args.y) ? FastEngineFor(*this, args) : nullptr;
  In gated = nullptr;
  FBN_TRY(TryEngines(*this, fast, [&](const Engine& engine) {
    gated = b.dy = args.dy;
    if (engine.fuses()) {
      gated = b.dz = place(args.dz, w.gated);
    } else if (p.activation != FBN_ACTIVATION_NONE) {
      FBN_TRY(steps.ApplySlope(args));
      gated = b.dy = w.gated;
    }
    return engine.Backward(handle, b, epsilon);
  }));

  FBN_TRY(steps.FinishVector(b.dscale, args.parameter_blend, args.dscale));
  FBN_TRY(steps.FinishVector(b.doffset, args.parameter_blend, args.doffset));
  // cuDNN has no backward for given statistics, but its parameter gradients hold for them too.
  if (!p.training) return steps.DataGradientOfInference(args);
  In dz = AddsAfter(p) ? args.dy : gated;
  if (args.dz && (args.dz != dz || Blends(args.data_blend))) {
    FBN_TRY(steps.Finish(dz, false, nullptr, args.data_blend, args.dz));
  }
  return b.dx == args.dx ? Status() : steps.Finish(b.dx, false, nullptr, args.data_blend, args.dx);
}

}  // namespace fbn::cudnn
