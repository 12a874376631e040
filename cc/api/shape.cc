#include "cc/api/shape.h"

#include "cc/api/structs.h"
#include "cc/core/names.h"
#include "cc/core/validation.h"

namespace fbn {

Status SetShape(fbn_problem* p, int32_t rank, const int64_t* dims, int32_t layout, int32_t mode,
                int64_t* parameter_dims) {
  fbn_problem unused;  // What is written here lies in every version of the struct.
  FBN_TRY(ReadStruct("problem", p, &unused));
  if (rank < 2) return InvalidArgument("rank is ", rank, ": it must be at least 2");
  FBN_TRY(CheckRequired("dims", dims, rank, sizeof(int64_t)));
  FBN_TRY(CheckRequired("parameter_dims", parameter_dims, 0, sizeof(int64_t)));
  FBN_TRY(CheckEnum("layout", layout, 2));
  FBN_TRY(CheckEnum("mode", mode, kModeNames.size()));
  int64_t size = 1;
  for (int32_t axis = 0; axis < rank; ++axis) {
    const std::string name = Concat("dims[", axis, "]");
    FBN_TRY(MultiplyDimension(name.c_str(), dims[axis] ? dims[axis] : 1, &size));
  }

  const bool per_activation = mode == FBN_MODE_PER_ACTIVATION;
  const int32_t first = per_activation || layout == FBN_CHANNELS_FIRST ? 1 : rank - 1;
  const int32_t last = per_activation ? rank - 1 : first;
  p->mode = mode;
  p->outer = p->channels = p->inner = 1;
  for (int32_t axis = 0; axis < rank; ++axis) {
    const bool is_channel = first <= axis && axis <= last;
    int64_t& others = axis < first ? p->outer : p->inner;
    (is_channel ? p->channels : others) *= dims[axis];
    if (parameter_dims) parameter_dims[axis] = is_channel ? dims[axis] : 1;
  }
  return {};
}

}  // namespace fbn
