#include "cc/core/validation.h"

#include <algorithm>
#include <cmath>

#include "cc/core/names.h"
#include "cc/core/samples.h"

namespace fbn {
namespace {

Status CheckAligned(std::initializer_list<Named> buffers, size_t alignment) {
  for (const Named& buffer : buffers) {
    if (!IsAligned(buffer.pointer, alignment)) {
      return InvalidArgument(buffer.name, " is at ", buffer.pointer, ": align it to ", alignment,
                             " bytes");
    }
  }
  return {};
}

Status CheckTensor(const Problem& p, const char* name, const void* pointer) {
  return CheckRequired(name, pointer, TensorBytes(p), ElementBytes(p.dtype));
}

Status CheckResult(const Problem& p, const char* name, const void* pointer) {
  return CheckRequired(name, pointer, ResultBytes(p), ElementBytes(p.dtype));
}

Status CheckPair(const Problem& p, Named first, Named second) {
  if (!first.pointer != !second.pointer) {
    return InvalidArgument(first.pointer ? second.name : first.name, " is NULL: give both ",
                           first.name, " and ", second.name, ", or neither");
  }
  return CheckAligned({first, second}, RealBytes(p.dtype));
}

template <class Args>
Status CheckParameters(const Problem& p, const Args& args) {
  FBN_TRY(CheckAligned({{"scale", args.scale}, {"offset", args.offset}}, RealBytes(p.dtype)));
  FBN_TRY(CheckPair(p, {"mean", args.mean}, {"variance", args.variance}));
  FBN_TRY(CheckPair(p, {"saved_mean", args.saved_mean},
                    {"saved_inv_variance", args.saved_inv_variance}));
  if (!p.training && !args.mean && p.channels > 0) {
    return InvalidArgument("mean and variance are NULL, but inference needs them");
  }
  if (!p.has_side_input && args.side_input) {
    return InvalidArgument("side_input is given, but has_side_input is 0: set it to 1");
  }
  return {};
}

Status CheckBlend(const char* name, const fbn_blend& blend) {
  if (std::isfinite(blend.alpha) && std::isfinite(blend.beta)) return {};
  return InvalidArgument(name, " is {", blend.alpha, ", ", blend.beta, "}: both must be finite");
}

Status CheckReserve(const void* reserve, size_t given, size_t needed) {
  if (given != needed) {
    return InvalidArgument("reserve has ", given, " bytes, but this problem needs exactly ", needed,
                           ": see fbn_query_sizes");
  }
  return CheckRequired("reserve", reserve, needed, sizeof(double));
}

Status CheckReplicas(const Problem& p, const char* name, const double* table, int64_t replicas) {
  if (!table && replicas == 0) return {};
  if (!p.training) return InvalidArgument(name, " is given, but only training takes it");
  if (replicas < 1) return InvalidArgument("replicas is ", replicas, ": it must be at least 1");
  int64_t values = std::max<int64_t>(p.channels, 1);
  FBN_TRY(MultiplyDimension("replicas", replicas, &values));
  return CheckRequired(name, table, p.channels, sizeof(double));
}

bool Overlap(const void* a, const void* b, size_t bytes) {
  const auto [low, high] =
      std::minmax({reinterpret_cast<uintptr_t>(a), reinterpret_cast<uintptr_t>(b)});
  return a && b && high - low < bytes;
}

Status CheckInPlace(const Problem& p, Named output, std::initializer_list<Named> inputs) {
  if (Pools(p)) return {};  // Its tensors differ in size, and only our own kernels pass them.
  for (const Named& input : inputs) {
    if (output.pointer != input.pointer && Overlap(output.pointer, input.pointer, TensorBytes(p))) {
      return InvalidArgument(output.name, " at ", output.pointer, " overlaps ", input.name, " at ",
                             input.pointer, ": use the same buffer, or separate ones");
    }
  }
  return {};
}

}  // namespace

Status CheckEnum(const char* name, int value, size_t count) {
  if (value >= 0 && static_cast<size_t>(value) < count) return {};
  return InvalidArgument(name, " is ", value, ": it must be from 0 to ", count - 1);
}

Status CheckEpsilon(double epsilon) {
  if (epsilon >= 0 && std::isfinite(epsilon)) return {};
  return InvalidArgument("epsilon is ", epsilon, ": it must be finite and at least 0");
}

Status MultiplyDimension(const char* name, int64_t size, int64_t* product) {
  if (size < 0) return InvalidArgument(name, " is ", size, ": it must be at least 0");
  if (size > FBN_MAX_ELEMENTS / std::max<int64_t>(*product, 1)) {
    return InvalidArgument(name, " is ", size, ", which takes the size past the limit of 2^48");
  }
  *product *= size;
  return {};
}

Status CheckRequired(const char* name, const void* pointer, size_t bytes, size_t alignment) {
  if (!pointer && bytes > 0) return InvalidArgument(name, " is NULL, but this call needs it");
  return CheckAligned({{name, pointer}}, alignment);
}

Status CheckProblem(const Problem& p) {
  FBN_TRY(CheckEnum("dtype", p.dtype, kDtypeNames.size()));
  FBN_TRY(CheckEnum("mode", p.mode, kModeNames.size()));
  FBN_TRY(CheckEnum("activation", p.activation, kActivationNames.size()));
  FBN_TRY(CheckEnum("device", p.device, kDeviceNames.size()));
  FBN_TRY(CheckEnum("backend", p.backend, kBackendNames.size()));
  FBN_TRY(CheckEnum("training", p.training, 2));
  FBN_TRY(CheckEnum("bessel", p.bessel, 2));
  FBN_TRY(CheckEnum("has_side_input", p.has_side_input, 2));
  FBN_TRY(CheckEnum("deterministic", p.deterministic, 2));
  FBN_TRY(CheckEnum("reserved", p.reserved, 1));
  FBN_TRY(CheckEnum("add_after_activation", p.add_after_activation, 2));
  FBN_TRY(CheckEnum("shares_device", p.shares_device, 2));
  FBN_TRY(CheckEpsilon(p.epsilon));
  if (!(p.factor >= 0 && p.factor <= 1)) {
    return InvalidArgument("factor is ", p.factor, ": it must be from 0 to 1");
  }
  if (!std::isfinite(p.negative_slope)) {
    return InvalidArgument("negative_slope is ", p.negative_slope, ": it must be finite");
  }
  // A zero counts as one, so that no product of two dimensions can overflow either.
  int64_t size = 1;
  FBN_TRY(MultiplyDimension("outer", p.outer ? p.outer : 1, &size));
  FBN_TRY(MultiplyDimension("channels", p.channels ? p.channels : 1, &size));
  return MultiplyDimension("inner", p.inner ? p.inner : 1, &size);
}

Status CheckExecution(const Execution& on, size_t workspace_bytes) {
  if (on.workspace_bytes < workspace_bytes) {
    return InvalidArgument("workspace has ", on.workspace_bytes, " bytes, but this call needs ",
                           workspace_bytes, ": see fbn_query_sizes");
  }
  if (on.pool && (!on.pool->run || on.pool->threads < 1)) {
    return InvalidArgument("pool has ", on.pool->threads, " threads and ",
                           on.pool->run ? "a" : "no", " run function: it needs one of each");
  }
  return CheckRequired("workspace", on.workspace, workspace_bytes, 1);
}

Status CheckPerSample(const Problem& p, std::initializer_list<Named> buffers) {
  for (const Named& buffer : buffers) {
    FBN_TRY(CheckRequired(buffer.name, buffer.pointer, SampleVectorBytes(p), RealBytes(p.dtype)));
  }
  return {};
}

Status CheckForwardOutputs(const Problem& p, const ForwardArgs& args) {
  FBN_TRY(CheckResult(p, "y", args.y));
  if (p.keeps_unpooled) FBN_TRY(CheckTensor(p, "unpooled", args.unpooled));
  FBN_TRY(CheckPerSample(p, {{"gate", args.gate}}));
  FBN_TRY(CheckInPlace(p, {"y", args.y}, {{"x", args.x}, {"side_input", args.side_input}}));
  return CheckBlend("blend", args.blend);
}

Status CheckForwardInputs(const Problem& p, const ForwardArgs& args, size_t reserve_bytes) {
  FBN_TRY(CheckTensor(p, "x", args.x));
  if (p.has_side_input) FBN_TRY(CheckTensor(p, "side_input", args.side_input));
  FBN_TRY(CheckParameters(p, args));
  FBN_TRY(CheckPair(p, {"running_mean", args.running_mean},
                    {"running_variance", args.running_variance}));
  if (!p.training && (args.running_mean || args.saved_mean)) {
    return InvalidArgument(args.running_mean ? "running_mean" : "saved_mean",
                           " is given, but inference writes no statistics: pass NULL");
  }
  if (args.running_mean && !args.mean && p.factor != 1) {
    return InvalidArgument("mean and variance are NULL, but factor ", p.factor,
                           " needs the old running statistics");
  }
  if (args.reserve || args.reserve_bytes) {
    FBN_TRY(CheckReserve(args.reserve, args.reserve_bytes, reserve_bytes));
  }
  return CheckReplicas(p, "replica_moments", args.replica_moments, args.replicas);
}

Status CheckBackwardInputs(const Problem& p, const BackwardArgs& args, size_t reserve_bytes,
                           const BackendTraits& traits) {
  FBN_TRY(CheckResult(p, "dy", args.dy));
  if (p.keeps_unpooled) FBN_TRY(CheckTensor(p, "dunpooled", args.dunpooled));
  const Needs needs = BackwardNeeds(p, traits);
  const bool y_replaces_x = needs.y_suffices && !args.x && args.y && !args.dscale && !args.doffset;
  if (!y_replaces_x) {
    FBN_TRY(CheckTensor(p, "x", args.x));
    if (needs.side_input) FBN_TRY(CheckTensor(p, "side_input", args.side_input));
  }
  if (needs.y || y_replaces_x) FBN_TRY(CheckResult(p, "y", args.y));
  FBN_TRY(CheckParameters(p, args));
  FBN_TRY(CheckAligned({{"dscale", args.dscale}, {"doffset", args.doffset}}, RealBytes(p.dtype)));
  FBN_TRY(CheckBlend("parameter_blend", args.parameter_blend));
  const bool can_do_without = traits.is_native && !args.saved_mean && !needs.mask;
  if (args.reserve || args.reserve_bytes || !can_do_without) {
    FBN_TRY(CheckReserve(args.reserve, args.reserve_bytes, reserve_bytes));
  }
  return {};
}

Status CheckGatedInputs(const Problem& p, const BackwardArgs& args) {
  return CheckPerSample(p, {{"gate", args.gate},
                            {"dmeans", args.dmeans},
                            {"gate_sums", args.gate_sums},
                            {"mean_sums", args.mean_sums}});
}

Status CheckBackwardOutputs(const Problem& p, const BackwardArgs& args) {
  FBN_TRY(CheckTensor(p, "dx", args.dx));
  FBN_TRY(CheckAligned({{"dz", args.dz}}, ElementBytes(p.dtype)));
  if (args.dz && !p.has_side_input) {
    return InvalidArgument("dz is given, but has_side_input is 0: pass NULL");
  }
  if (Overlap(args.dx, args.dz, TensorBytes(p))) {
    return InvalidArgument("dx at ", args.dx, " overlaps dz at ", args.dz, ": separate them");
  }
  for (const Named& output : {Named{"dx", args.dx}, Named{"dz", args.dz}}) {
    FBN_TRY(CheckInPlace(
        p, output,
        {{"dy", args.dy}, {"x", args.x}, {"side_input", args.side_input}, {"y", args.y}}));
  }
  FBN_TRY(CheckBlend("data_blend", args.data_blend));
  FBN_TRY(CheckReplicas(p, "replica_sums", args.replica_sums, args.replicas));
  if (args.replica_sums && (args.dscale || args.doffset)) {
    return InvalidArgument("dscale or doffset is given with replica_sums: pass NULL, and take ",
                           "them from fbn_gradient_sums");
  }
  return {};
}

}  // namespace fbn
