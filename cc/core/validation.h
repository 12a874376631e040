// Checks of everything a caller passes. Each error names the argument and its value.
#pragma once

#include "cc/core/problem.h"
#include "cc/core/status.h"

namespace fbn {

// For each struct of the C API.
template <class Struct>
Status CheckStruct(const char* name, const Struct* given) {
  if (!given) return InvalidArgument(name, " is NULL");
  if (given->struct_size != sizeof(Struct)) {
    return InvalidArgument(name, "->struct_size is ", given->struct_size, ", not ", sizeof(Struct),
                           ": start it from its FBN_*_INIT, with a header of API version ",
                           FBN_API_VERSION);
  }
  return {};
}

Status CheckEnum(const char* name, int value, size_t count);
Status CheckEpsilon(double epsilon);

// Multiplies `product` by dimension `size`, unless that passes FBN_MAX_ELEMENTS.
Status MultiplyDimension(const char* name, int64_t size, int64_t* product);

// A buffer that must be there unless it is empty.
Status CheckRequired(const char* name, const void* pointer, size_t bytes, size_t alignment);

Status CheckProblem(const Problem* p);
Status CheckExecution(const Execution* on, size_t workspace_bytes);
Status CheckForward(const Problem& p, const ForwardArgs& args, size_t reserve_bytes);

// What a backward call reads, and its parameter gradients. `native` is Backend::IsNative.
Status CheckBackwardInputs(const Problem& p, const BackwardArgs& args, size_t reserve_bytes,
                           bool native);
Status CheckBackwardOutputs(const Problem& p, const BackwardArgs& args);

}  // namespace fbn
