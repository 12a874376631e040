// Every buffer that an op reads or writes, under the name that the op definitions give it.
#pragma once

#include <array>

#include "cc/core/names.h"

namespace fbn {

enum Operand {
  kDy,
  kX,
  kScale,
  kOffset,
  kMean,  // In training, backward's mean and variance are the saved statistics.
  kVariance,
  kSideInput,
  kReplicaMoments,
  kReplicaSums,
  kY,
  kRunningMean,
  kRunningVariance,
  kSavedMean,
  kSavedInvVariance,
  kReserve,
  kMoments,
  kSums,
  kDx,
  kDz,
  kDscale,
  kDoffset,
  kUnpooled,  // From here on, all but the last two are fbn_private_buffers.
  kDunpooled,
  kInputBias,
  kDbias,
  kMeans,
  kDmeans,
  kGate,
  kDgate,
  kMeanSums,
  kGateSums,
  kCancelledBias,
  kDcancelledBias,
  kShift,
  kDshift,
  kXAgain,
  kWorkspace,
  kOperandCount
};

// What an operand's shape follows from.
enum class Form {
  kLikeX,
  kLikeY,
  kVector,
  kStatistic,  // A vector, or for a group norm one for each sample.
  kPerSample,
  kSampleSums,
  kTable,
  kReplicaTable,
  kReserveBytes,
  kWorkspaceBytes
};

struct OperandSpec {
  Operand value;
  const char* name;
  Form form;
};

template <class T>
using ByOperand = std::array<T, kOperandCount>;

inline constexpr ByOperand<OperandSpec> kOperands = {{
    {kDy, "dy", Form::kLikeY},
    {kX, "x", Form::kLikeX},
    {kScale, "scale", Form::kVector},
    {kOffset, "offset", Form::kVector},
    {kMean, "mean", Form::kStatistic},
    {kVariance, "variance", Form::kStatistic},
    {kSideInput, "side_input", Form::kLikeX},
    {kReplicaMoments, "replica_moments", Form::kReplicaTable},
    {kReplicaSums, "replica_sums", Form::kReplicaTable},
    {kY, "y", Form::kLikeY},
    {kRunningMean, "running_mean", Form::kVector},
    {kRunningVariance, "running_variance", Form::kVector},
    {kSavedMean, "saved_mean", Form::kStatistic},
    {kSavedInvVariance, "saved_inv_variance", Form::kStatistic},
    {kReserve, "reserve", Form::kReserveBytes},
    {kMoments, "moments", Form::kTable},
    {kSums, "sums", Form::kTable},
    {kDx, "dx", Form::kLikeX},
    {kDz, "dz", Form::kLikeX},
    {kDscale, "dscale", Form::kVector},
    {kDoffset, "doffset", Form::kVector},
    {kUnpooled, "unpooled", Form::kLikeX},
    {kDunpooled, "dunpooled", Form::kLikeX},
    {kInputBias, "input_bias", Form::kVector},
    {kDbias, "dbias", Form::kVector},
    {kMeans, "means", Form::kPerSample},
    {kDmeans, "dmeans", Form::kPerSample},
    {kGate, "gate", Form::kPerSample},
    {kDgate, "dgate", Form::kPerSample},
    {kMeanSums, "mean_sums", Form::kSampleSums},
    {kGateSums, "gate_sums", Form::kSampleSums},
    {kCancelledBias, "cancelled_bias", Form::kVector},
    {kDcancelledBias, "dcancelled_bias", Form::kVector},
    {kShift, "shift", Form::kPerSample},
    {kDshift, "dshift", Form::kPerSample},
    {kXAgain, "x_again", Form::kLikeX},
    {kWorkspace, "workspace", Form::kWorkspaceBytes},
}};
static_assert(IsInOrder(kOperands));

constexpr bool IsTensor(Form form) { return form == Form::kLikeX || form == Form::kLikeY; }

}  // namespace fbn
