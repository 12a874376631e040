// The C API as XLA typed FFI handlers. Not a public interface: cc/tf emits the calls.
//
// An empty buffer stands for an absent one. Attributes, all scalars, are members of fbn_problem:
// outer, channels and inner (int64); epsilon, factor and negative_slope (float64); training,
// bessel, activation and has_side_input (int32).
//
// Forward takes  x, scale, offset, mean, variance, side_input, replica_moments
//   and gives    y, running_mean, running_variance, saved_mean, saved_inv_variance, reserve,
//                moments, workspace.
// Backward takes dy, x, scale, offset, mean, variance, reserve, side_input, replica_sums
//   and gives    dx, dz, dscale, doffset, sums, workspace.
//
// In training, backward's mean and variance are the saved statistics. If `moments` or `sums` is
// present, the call is fbn_moments or fbn_gradient_sums.
#pragma once

#include "cc/api/fused_bn.h"
#include "xla/ffi/api/c_api.h"

extern "C" {
FBN_EXPORT XLA_FFI_Error* fbn_xla_forward_cpu(XLA_FFI_CallFrame* frame);
FBN_EXPORT XLA_FFI_Error* fbn_xla_backward_cpu(XLA_FFI_CallFrame* frame);
FBN_EXPORT XLA_FFI_Error* fbn_xla_forward_cuda(XLA_FFI_CallFrame* frame);
FBN_EXPORT XLA_FFI_Error* fbn_xla_backward_cuda(XLA_FFI_CallFrame* frame);
}
