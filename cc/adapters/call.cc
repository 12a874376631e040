#include "cc/adapters/call.h"

#include "cc/adapters/huge_pages.h"

namespace fbn {
namespace {

using Buffers = ByOperand<Buffer>;

template <class Args>
void BindShared(const Call& call, const Buffers& b, Operand replica_table, Args* args) {
  args->x = b[kX].data;
  args->side_input = b[kSideInput].data;
  args->scale = b[kScale].data;
  args->offset = b[kOffset].data;
  args->y = b[kY].data;
  args->reserve = b[kReserve].data;
  args->reserve_bytes = b[kReserve].bytes;
  if (b[replica_table].data) {
    const size_t table_bytes = 3 * sizeof(double) * call.problem.channels;
    args->replicas = static_cast<int64_t>(b[replica_table].bytes / table_bytes);
  }
}

fbn_forward_args ForwardArgsOf(const Call& call, const Buffers& b) {
  fbn_forward_args args = FBN_FORWARD_ARGS_INIT;
  BindShared(call, b, kReplicaMoments, &args);
  args.mean = b[kMean].data;
  args.variance = b[kVariance].data;
  args.replica_moments = static_cast<const double*>(b[kReplicaMoments].data);
  args.running_mean = b[kRunningMean].data;
  args.running_variance = b[kRunningVariance].data;
  args.saved_mean = b[kSavedMean].data;
  args.saved_inv_variance = b[kSavedInvVariance].data;
  return args;
}

fbn_backward_args BackwardArgsOf(const Call& call, const Buffers& b) {
  fbn_backward_args args = FBN_BACKWARD_ARGS_INIT;
  BindShared(call, b, kReplicaSums, &args);
  args.dy = b[kDy].data;
  if (!call.problem.training && args.y) args.x = nullptr;
  (call.problem.training ? args.saved_mean : args.mean) = b[kMean].data;
  (call.problem.training ? args.saved_inv_variance : args.variance) = b[kVariance].data;
  args.replica_sums = static_cast<const double*>(b[kReplicaSums].data);
  args.dx = b[kDx].data;
  args.dz = b[kDz].data;
  args.dscale = b[kDscale].data;
  args.doffset = b[kDoffset].data;
  return args;
}

fbn_private_buffers PrivateBuffersOf(const Buffers& b) {
  fbn_private_buffers buffers{};
  buffers.unpooled = b[kUnpooled].data;
  buffers.dunpooled = b[kDunpooled].data;
  buffers.input_bias = b[kInputBias].data;
  buffers.dbias = b[kDbias].data;
  buffers.means = b[kMeans].data;
  buffers.dmeans = b[kDmeans].data;
  buffers.gate = b[kGate].data;
  buffers.dgate = b[kDgate].data;
  buffers.mean_sums = b[kMeanSums].data;
  buffers.gate_sums = b[kGateSums].data;
  buffers.cancelled_bias = b[kCancelledBias].data;
  buffers.dcancelled_bias = b[kDcancelledBias].data;
  buffers.shift = b[kShift].data;
  buffers.dshift = b[kDshift].data;
  return buffers;
}

}  // namespace

fbn_status Run(const Call& call, const Buffers& b, fbn_execution on) {
  const fbn_problem* p = &call.problem;
  on.workspace = b[kWorkspace].data;
  on.workspace_bytes = b[kWorkspace].bytes;
  const auto run = [&](auto* function, const auto& args, std::initializer_list<Operand> outputs) {
    for (const Operand output : outputs) {
      if (p->device == FBN_DEVICE_CPU) AdviseHugePages(b[output].data, b[output].bytes);
    }
    return function(p, call.neighbours, &args, PrivateBuffersOf(b), &on);
  };
  switch (call.step) {
    case Step::kForward:
      return run(fbn_private_forward, ForwardArgsOf(call, b), {kY, kUnpooled, kReserve});
    case Step::kReplay:
      return run(fbn_private_replay, ForwardArgsOf(call, b), {kY});
    case Step::kSqueeze:
      return run(fbn_private_squeeze, ForwardArgsOf(call, b), {});
    case Step::kMoments:
      return fbn_moments(p, b[kX].data, static_cast<double*>(b[kMoments].data), &on);
    case Step::kBackward:
      return run(fbn_private_backward, BackwardArgsOf(call, b), {kDx, kDz});
    case Step::kGateGradient:
      return run(fbn_private_gate_gradient, BackwardArgsOf(call, b), {});
    case Step::kGradientSums: {
      const fbn_backward_args args = BackwardArgsOf(call, b);
      return fbn_private_gradient_sums(p, call.neighbours, &args, PrivateBuffersOf(b),
                                       static_cast<double*>(b[kSums].data), &on);
    }
  }
  return FBN_INTERNAL;
}

}  // namespace fbn
