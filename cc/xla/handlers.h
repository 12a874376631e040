// A Call as an XLA typed FFI handler. Not a public interface: cc/tf emits the calls,
// as message.h describes them.
#pragma once

#include "cc/include/fused_bn.h"
#include "xla/ffi/api/c_api.h"

extern "C" {
FBN_EXPORT XLA_FFI_Error* fbn_xla_on_cpu(XLA_FFI_CallFrame* frame);
FBN_EXPORT XLA_FFI_Error* fbn_xla_on_cuda(XLA_FFI_CallFrame* frame);
}
