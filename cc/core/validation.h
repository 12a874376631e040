// Checks of everything a caller passes. Each error names the argument and its value.
#pragma once

#include <initializer_list>

#include "cc/core/problem.h"
#include "cc/core/status.h"
#include "cc/core/traits.h"

namespace fbn {

struct Named {
  const char* name;
  const void* pointer;
};

Status CheckEnum(const char* name, int value, size_t count);
Status CheckEpsilon(double epsilon);

// Multiplies `product` by dimension `size`, unless that passes FBN_MAX_ELEMENTS.
Status MultiplyDimension(const char* name, int64_t size, int64_t* product);

// A buffer that must be there unless it is empty.
Status CheckRequired(const char* name, const void* pointer, size_t bytes, size_t alignment);

Status CheckProblem(const Problem& p);
Status CheckExecution(const Execution& on, size_t workspace_bytes);

// Buffers with values for each sample, which a problem with samples needs.
Status CheckPerSample(const Problem& p, std::initializer_list<Named> buffers);

// What a forward call reads, and its statistics.
Status CheckForwardInputs(const Problem& p, const ForwardArgs& args, size_t reserve_bytes);
Status CheckForwardOutputs(const Problem& p, const ForwardArgs& args);

// What a backward call reads, and its parameter gradients.
Status CheckBackwardInputs(const Problem& p, const BackwardArgs& args, size_t reserve_bytes,
                           const BackendTraits& traits);
Status CheckGatedInputs(const Problem& p, const BackwardArgs& args);
Status CheckBackwardOutputs(const Problem& p, const BackwardArgs& args);

}  // namespace fbn
