// Takes the C API's structs from a caller, who may have been compiled against another header.
#pragma once

#include "cc/core/problem.h"
#include "cc/core/status.h"

namespace fbn {

template <class Struct>
Status ReadStruct(const char* name, const Struct* given, Struct* copy) {
  if (!given) return InvalidArgument(name, " is NULL");
  if (given->struct_size != sizeof(Struct)) {
    return InvalidArgument(name, "->struct_size is ", given->struct_size, ", not ", sizeof(Struct),
                           ": start it from its FBN_*_INIT, and recompile with the fused_bn.h that "
                           "came with this library");
  }
  *copy = *given;
  return {};
}

}  // namespace fbn
