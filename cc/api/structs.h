// Takes the C API's structs from callers that were compiled against any released header.
#pragma once

#include <cstddef>
#include <cstring>

#include "cc/core/problem.h"
#include "cc/core/status.h"

namespace fbn {

// A struct's defaults, and its size in version 1 of the API, which ended with the member named.
template <class Struct>
struct Versions;

#define FBN_VERSIONS(Struct, init, last)                                                \
  template <>                                                                           \
  struct Versions<Struct> {                                                             \
    static constexpr Struct kDefaults = init;                                           \
    static constexpr size_t kFirstSize = offsetof(Struct, last) + sizeof(Struct::last); \
  }

FBN_VERSIONS(fbn_problem, FBN_PROBLEM_INIT, reserved);
FBN_VERSIONS(fbn_forward_args, FBN_FORWARD_ARGS_INIT, replicas);
FBN_VERSIONS(fbn_backward_args, FBN_BACKWARD_ARGS_INIT, replicas);
FBN_VERSIONS(Execution, FBN_EXECUTION_INIT, context);  // NOLINT(bugprone-sizeof-expression)

#undef FBN_VERSIONS

// Members that the caller's header lacks get their defaults.
template <class Struct>
Status ReadStruct(const char* name, const Struct* given, Struct* whole) {
  if (!given) return InvalidArgument(name, " is NULL");
  size_t size = 0;
  std::memcpy(&size, given, sizeof(size));
  if (size < Versions<Struct>::kFirstSize || size > sizeof(Struct) || size % alignof(Struct) != 0) {
    return InvalidArgument(name, "->struct_size is ", size,
                           ": start it from its FBN_*_INIT, with a header of API version ",
                           FBN_API_VERSION, " or earlier");
  }
  *whole = Versions<Struct>::kDefaults;
  std::memcpy(whole, given, size);
  whole->struct_size = sizeof(Struct);
  return {};
}

}  // namespace fbn
