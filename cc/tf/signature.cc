#include "cc/tf/signature.h"

#include "absl/base/casts.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cc/core/names.h"
#include "tensorflow/core/util/determinism.h"

namespace fbn {
namespace {

using tensorflow::DataType;
using tensorflow::OpKernelConstruction;
using tensorflow::TensorShape;

template <class... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

template <class Names>
absl::Status ReadName(OpKernelConstruction* c, const char* attribute, const Names& names,
                      int32_t* value) {
  std::string name;
  TF_RETURN_IF_ERROR(c->GetAttr(attribute, &name));
  *value = FindName(names, name);
  if (*value >= 0) return absl::OkStatus();
  return Invalid(attribute, " is '", name, "': use one of ",
                 absl::StrJoin(std::vector<std::string>(names.begin(), names.end()), ", "));
}

template <class Stored, class Member>
absl::Status ReadAs(OpKernelConstruction* c, const char* attribute, Member* member) {
  Stored stored{};
  TF_RETURN_IF_ERROR(c->GetAttr(attribute, &stored));
  *member = stored;
  return absl::OkStatus();
}

absl::Status ReadDtype(OpKernelConstruction* c, int32_t* dtype) {
  constexpr std::array<DataType, 4> kTypes = {tensorflow::DT_FLOAT, tensorflow::DT_HALF,
                                              tensorflow::DT_BFLOAT16, tensorflow::DT_DOUBLE};
  DataType data{};
  DataType parameters{};
  TF_RETURN_IF_ERROR(c->GetAttr("T", &data));
  TF_RETURN_IF_ERROR(c->GetAttr("U", &parameters));
  *dtype = static_cast<int32_t>(std::find(kTypes.begin(), kTypes.end(), data) - kTypes.begin());
  const DataType wanted = data == tensorflow::DT_DOUBLE ? data : tensorflow::DT_FLOAT;
  if (parameters == wanted) return absl::OkStatus();
  return Invalid("scale, offset, mean and variance are ", DataTypeString(parameters), ", but x is ",
                 DataTypeString(data), ": cast them to ", DataTypeString(wanted));
}

absl::Status Mismatch(const char* name, const TensorShape& shape, const TensorShape& wanted,
                      const TensorShape& x) {
  return Invalid(name, " has shape ", shape.DebugString(), ", but x of shape ", x.DebugString(),
                 " needs ", wanted.DebugString());
}

}  // namespace

absl::Status FindChannelAxes(const std::vector<int64_t>& axis, int rank, int* first) {
  if (rank < 2) return Invalid("x has rank ", rank, ": it needs at least 2");
  bool valid = !axis.empty();
  for (size_t i = 0; valid && i < axis.size(); ++i) {
    const int64_t index = axis[i] < 0 ? axis[i] + rank : axis[i];
    valid = 0 <= index && index < rank && (i == 0 || index == *first + static_cast<int64_t>(i));
    if (i == 0) *first = static_cast<int>(index);
  }
  if (valid) return absl::OkStatus();
  return Invalid("axis is [", absl::StrJoin(axis, ","), "], but x has rank ", rank,
                 ": give one or more adjacent axes of x, in order");
}

absl::Status CheckConversionInputs(int inputs, const Attributes::ShapeOf& shape_of) {
  for (int i = 1; i < inputs; ++i) {
    if (shape_of(i).dims() == 0) continue;
    return absl::InvalidArgumentError(absl::StrCat(i == 1 ? "epsilon" : "sample_size",
                                                   " has shape ", shape_of(i).DebugString(),
                                                   ": give a scalar"));
  }
  return absl::OkStatus();
}

absl::Status ToStatus(fbn_status status) {
  using Code = absl::StatusCode;
  constexpr std::array<Code, 5> kCodes = {Code::kOk, Code::kInvalidArgument, Code::kUnimplemented,
                                          Code::kResourceExhausted, Code::kInternal};
  return status == FBN_OK ? absl::OkStatus() : absl::Status(kCodes[status], fbn_last_error());
}

absl::Status Attributes::Read(OpKernelConstruction* c, bool backward, Phase phase,
                              fbn_device device) {
  problem_.device = device;
  TF_RETURN_IF_ERROR(c->GetAttr("axis", &axis_));
  TF_RETURN_IF_ERROR(ReadDtype(c, &problem_.dtype));
  TF_RETURN_IF_ERROR(ReadName(c, "activation", kActivationNames, &problem_.activation));
  TF_RETURN_IF_ERROR(ReadName(c, "backend", kBackendNames, &problem_.backend));
  TF_RETURN_IF_ERROR(ReadAs<bool>(c, "is_training", &problem_.training));
  TF_RETURN_IF_ERROR(ReadAs<bool>(c, "bessel", &problem_.bessel));
  if (phase != Phase::kWhole && !problem_.training) {
    return Invalid("is_training is false, but only training is synchronized");
  }
  parameter_gradients_ = phase != Phase::kApply;
  if (backward && phase == Phase::kWhole) {
    TF_RETURN_IF_ERROR(c->GetAttr("parameter_gradients", &parameter_gradients_));
  }
  TF_RETURN_IF_ERROR(ReadScalars(c));
  return ReadInputs(c, backward, phase);
}

absl::Status Attributes::ReadScalars(OpKernelConstruction* c) {
  TF_RETURN_IF_ERROR(ReadAs<float>(c, "epsilon", &problem_.epsilon));
  TF_RETURN_IF_ERROR(ReadAs<float>(c, "exponential_avg_factor", &problem_.factor));
  TF_RETURN_IF_ERROR(ReadAs<float>(c, "negative_slope", &problem_.negative_slope));
  std::vector<int64_t> bits;
  TF_RETURN_IF_ERROR(c->GetAttr("float64_bits", &bits));
  if (bits.size() == 3) {
    problem_.epsilon = absl::bit_cast<double>(bits[0]);
    problem_.factor = absl::bit_cast<double>(bits[1]);
    problem_.negative_slope = absl::bit_cast<double>(bits[2]);
  } else if (!bits.empty()) {
    return Invalid("float64_bits has ", bits.size(), " values: give 3, or none");
  }
  if (problem_.factor >= 0 && problem_.factor <= 1) return absl::OkStatus();
  return Invalid("exponential_avg_factor is ", problem_.factor, ": it must be from 0 to 1");
}

absl::Status Attributes::ReadInputs(OpKernelConstruction* c, bool backward, Phase phase) {
  int next = 0;
  const auto read_list = [&](const char* attribute, const char* name, int* position) {
    int64_t count = 0;
    TF_RETURN_IF_ERROR(c->GetAttr(attribute, &count));
    if (count > 1) return Invalid(name, " has ", count, " tensors: give at most one");
    if (count == 1) *position = next++;
    return absl::OkStatus();
  };
  if (backward) inputs_.dy = next++;
  for (int* input : {&inputs_.x, &inputs_.scale, &inputs_.offset, &inputs_.mean, &inputs_.variance})
    *input = next++;
  if (backward) inputs_.reserve = next++;
  TF_RETURN_IF_ERROR(read_list("num_side_inputs", "side_input", &inputs_.side_input));
  problem_.has_side_input = inputs_.side_input != kAbsent;
  if (backward) {
    TF_RETURN_IF_ERROR(read_list("num_y", "y", &inputs_.y));
    TF_RETURN_IF_ERROR(ReadAs<bool>(c, "has_side_input", &problem_.has_side_input));
  }
  if (phase == Phase::kApply) inputs_.replica_table = next++;
  return absl::OkStatus();
}

absl::Status Attributes::Check(const ShapeOf& shape_of, fbn_context* context, Signature* s) const {
  s->problem = problem_;
  s->problem.deterministic = tensorflow::OpDeterminismRequired();
  s->inputs = inputs_;
  s->parameter_gradients = parameter_gradients_;
  s->tensor_shape = shape_of(inputs_.x);
  const int rank = s->tensor_shape.dims();
  TF_RETURN_IF_ERROR(FindChannelAxes(axis_, rank, &s->first_axis));
  const int end = s->first_axis + static_cast<int>(axis_.size());
  fbn_problem& p = s->problem;
  p.outer = p.channels = p.inner = 1;
  int64_t bound = 1;  // An empty tensor's other dimensions can overflow.
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t size = s->tensor_shape.dim_size(axis);
    if (size > FBN_MAX_ELEMENTS / bound) {
      return Invalid("x has shape ", s->tensor_shape.DebugString(),
                     ", past the limit of 2^48 elements");
    }
    bound *= std::max<int64_t>(size, 1);
    int64_t& others = axis < s->first_axis ? p.outer : p.inner;
    const bool is_channel = s->first_axis <= axis && axis < end;
    (is_channel ? p.channels : others) *= size;
    if (is_channel) s->vector_shape.AddDim(size);
  }
  if (rank > 2 && s->first_axis == 1 && end == rank) p.mode = FBN_MODE_PER_ACTIVATION;

  const bool backward = inputs_.dy != kAbsent;
  TF_RETURN_IF_ERROR(
      ToStatus(fbn_query_sizes(&p, context, backward ? nullptr : &s->workspace_bytes,
                               backward ? &s->workspace_bytes : nullptr, &s->reserve_bytes)));
  return CheckShapes(shape_of, s);
}

absl::Status Attributes::CheckShapes(const ShapeOf& shape_of, Signature* s) const {
  const TensorShape& x = s->tensor_shape;
  Inputs& in = s->inputs;
  for (const auto& [name, input] :
       {std::pair{"dy", in.dy}, {"side_input", in.side_input}, {"y", in.y}}) {
    if (input != kAbsent && shape_of(input) != x) return Mismatch(name, shape_of(input), x, x);
  }
  const bool needs_statistics = !problem_.training || in.dy != kAbsent || problem_.factor != 1 ||
                                shape_of(in.mean).num_elements() ||
                                shape_of(in.variance).num_elements();
  for (const auto& [name, input, required] : {std::tuple{"scale", &in.scale, false},
                                              {"offset", &in.offset, false},
                                              {"mean", &in.mean, needs_statistics},
                                              {"variance", &in.variance, needs_statistics}}) {
    const TensorShape shape = shape_of(*input);
    if (shape == s->vector_shape) continue;
    if (required || shape.dims() != 1 || shape.dim_size(0) != 0)
      return Mismatch(name, shape, s->vector_shape, x);
    *input = kAbsent;
  }
  if (in.reserve != kAbsent) {
    const TensorShape wanted({static_cast<int64_t>(s->reserve_bytes)});
    if (shape_of(in.reserve) != wanted) return Mismatch("reserve", shape_of(in.reserve), wanted, x);
  }
  if (in.replica_table != kAbsent) {
    const TensorShape table = shape_of(in.replica_table);
    if (table.dims() != 3 || table.dim_size(0) < 1 || table.dim_size(1) != 3 ||
        table.dim_size(2) != s->problem.channels) {
      return Invalid(in.dy == kAbsent ? "replica_moments" : "replica_sums", " has shape ",
                     table.DebugString(), ", but x of shape ", x.DebugString(),
                     " needs [replicas,3,", s->problem.channels, "]");
    }
    s->replicas = table.dim_size(0);
  }
  return absl::OkStatus();
}

}  // namespace fbn
