#include "cc/tf/signature.h"

#include <cmath>

#include "absl/base/casts.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cc/tf/steps.h"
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
                 absl::StrJoin(names, ", ",
                               [](std::string* to, const Name& known) { to->append(known.text); }));
}

template <class Stored, class Member>
absl::Status ReadAs(OpKernelConstruction* c, const char* attribute, Member* member) {
  Stored stored{};
  TF_RETURN_IF_ERROR(c->GetAttr(attribute, &stored));
  *member = stored;
  return absl::OkStatus();
}

absl::Status ReadDtype(OpKernelConstruction* c, int32_t* dtype) {
  DataType data{};
  DataType parameters{};
  TF_RETURN_IF_ERROR(c->GetAttr("T", &data));
  TF_RETURN_IF_ERROR(c->GetAttr("U", &parameters));
  *dtype = DtypeFor(data);
  const DataType wanted = data == tensorflow::DT_DOUBLE ? data : tensorflow::DT_FLOAT;
  if (parameters == wanted) return absl::OkStatus();
  return Invalid("scale, offset, mean and variance are ", DataTypeString(parameters), ", but x is ",
                 DataTypeString(data), ": cast them to ", DataTypeString(wanted));
}

DataType DataTypeOf(Form form, DataType x) {
  if (IsTensor(form)) return x;
  if (form == Form::kReserveBytes) return tensorflow::DT_UINT8;
  return x == tensorflow::DT_DOUBLE ? x : tensorflow::DT_FLOAT;
}

// Gives their positions to the operands that a list holds. It ends where the op's tensors do.
absl::Status ReadList(OpKernelConstruction* c, const char* attribute,
                      const std::vector<Operand>& operands, int end, ByOperand<int>* positions) {
  DataType x{};
  tensorflow::DataTypeVector given;
  tensorflow::DataTypeVector wanted;
  TF_RETURN_IF_ERROR(c->GetAttr("T", &x));
  TF_RETURN_IF_ERROR(c->GetAttr(attribute, &given));
  int position = end - static_cast<int>(operands.size());
  for (const Operand operand : operands) {
    wanted.push_back(DataTypeOf(kOperands[operand].form, x));
    (*positions)[operand] = position++;
  }
  if (given == wanted) return absl::OkStatus();
  return Invalid(attribute, " is [", DataTypeVectorString(given), "], but its steps need [",
                 DataTypeVectorString(wanted), "]");
}

absl::Status CheckOperands(const ShapeOf& shape_of, Signature* s) {
  const auto is_empty = [&](Operand operand) {
    return shape_of(s->inputs[operand]).num_elements() == 0;
  };
  const fbn_problem& p = s->call.problem;
  const bool may_lack_statistics =
      p.training && !s->Reads(kReserve) && p.factor == 1 && is_empty(kMean) && is_empty(kVariance);
  for (const auto& [operand, name, form] : kOperands) {
    if (!s->Reads(operand)) continue;
    const TensorShape shape = shape_of(s->inputs[operand]);
    if (form == Form::kReplicaTable && shape.dims() == 3 && shape.dim_size(0) > 0 &&
        shape.dim_size(1) == 3 && shape.dim_size(2) == p.channels) {
      s->replicas = shape.dim_size(0);
    }
    if (shape == s->Shape(form)) continue;
    const bool is_optional =
        form == Form::kVector || (form == Form::kStatistic && may_lack_statistics);
    if (!is_optional || shape != TensorShape({0})) {
      return Invalid(name, " has shape ", shape.DebugString(), ", but x of shape ",
                     s->x_shape.DebugString(), " needs ", s->Shape(form).DebugString());
    }
    s->inputs[operand] = Signature::kAbsent;
  }
  return absl::OkStatus();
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

absl::Status CheckConversionInputs(int inputs, const ShapeOf& shape_of) {
  for (int i = 1; i < inputs; ++i) {
    if (shape_of(i).dims() == 0) continue;
    return absl::InvalidArgumentError(absl::StrCat(i == 1 ? "epsilon" : "sample_size",
                                                   " has shape ", shape_of(i).DebugString(),
                                                   ": give a scalar"));
  }
  return absl::OkStatus();
}

fbn_dtype DtypeFor(DataType type) {
  if (type == tensorflow::DT_FLOAT) return FBN_FLOAT32;
  if (type == tensorflow::DT_HALF) return FBN_FLOAT16;
  return type == tensorflow::DT_BFLOAT16 ? FBN_BFLOAT16 : FBN_FLOAT64;
}

absl::Status ToStatus(fbn_status status) {
  switch (status) {
    case FBN_OK:
      return absl::OkStatus();
    case FBN_INVALID_ARGUMENT:
      return absl::InvalidArgumentError(fbn_last_error());
    case FBN_UNSUPPORTED:
      return absl::UnimplementedError(fbn_last_error());
    case FBN_OUT_OF_MEMORY:
      return absl::ResourceExhaustedError(fbn_last_error());
    case FBN_INTERNAL:
      break;
  }
  return absl::InternalError(fbn_last_error());
}

std::optional<Operand> Signature::PassedOn(Operand output) const {
  const fbn_problem& p = call.problem;
  if (output == kXAgain) return kX;
  if (output == kRunningMean && !p.training) return kMean;
  if (output == kRunningVariance && !p.training) return kVariance;
  const bool adds_last = p.activation == FBN_ACTIVATION_NONE || p.add_after_activation;
  if (output == kDz && p.has_side_input && adds_last) return kDy;
  return std::nullopt;
}

bool Signature::Writes(Operand output) const {
  if (!Gives(output) || PassedOn(output)) return false;
  if (output == kSavedMean || output == kSavedInvVariance) return call.problem.training;
  if (output == kRunningMean || output == kRunningVariance) return !IsGrouped();
  if (output == kDscale || output == kDoffset || output == kDcancelledBias) {
    return parameter_gradients;
  }
  if (output == kDbias) return Reads(kInputBias);
  return output != kDz || call.problem.has_side_input;
}

TensorShape Signature::Shape(Form form) const {
  switch (form) {
    case Form::kLikeX:
      return x_shape;
    case Form::kLikeY:
      return y_shape;
    case Form::kVector:
      return vector_shape;
    case Form::kStatistic:
      return Shape(IsGrouped() ? Form::kPerSample : Form::kVector);
    case Form::kPerSample:
      return TensorShape({x_shape.dim_size(0), call.problem.channels});
    case Form::kSampleSums:
      return TensorShape({x_shape.dim_size(0), 2, call.problem.channels});
    case Form::kTable:
      return TensorShape({3, call.problem.channels});
    case Form::kReplicaTable:
      return TensorShape({replicas, 3, call.problem.channels});
    case Form::kReserveBytes:
      return TensorShape({static_cast<int64_t>(reserve_bytes)});
    case Form::kWorkspaceBytes:
      break;
  }
  return TensorShape({static_cast<int64_t>(workspace_bytes)});
}

absl::Status Attributes::Read(const tensorflow::OpKernel& kernel, OpKernelConstruction* c,
                              fbn_device device, fbn_private_nan_rule nan_rule) {
  Call& call = fixed_.call;
  fbn_problem& p = call.problem;
  p.device = device;
  TF_RETURN_IF_ERROR(ReadOperands(kernel));
  if (c->HasAttr("steps")) TF_RETURN_IF_ERROR(ReadSteps(kernel, c));
  TF_RETURN_IF_ERROR(c->GetAttr("axis", &axis_));
  TF_RETURN_IF_ERROR(ReadDtype(c, &p.dtype));
  TF_RETURN_IF_ERROR(ReadName(c, "activation", kActivationNames, &p.activation));
  TF_RETURN_IF_ERROR(ReadName(c, "backend", kBackendNames, &p.backend));
  traits_ = fbn_private_traits_of(std::string(backend()).c_str());
  TF_RETURN_IF_ERROR(ReadAs<bool>(c, "is_training", &p.training));
  TF_RETURN_IF_ERROR(ReadAs<bool>(c, "bessel", &p.bessel));
  TF_RETURN_IF_ERROR(ReadAs<bool>(c, "add_after_activation", &p.add_after_activation));
  TF_RETURN_IF_ERROR(ReadAs<bool>(c, "shares_device", &p.shares_device));
  TF_RETURN_IF_ERROR(pooling_.Read(*c));
  call.neighbours.pooling.nan_rule = nan_rule;
  p.has_side_input = fixed_.Reads(kSideInput);
  if (IsBackward(call.step)) {
    TF_RETURN_IF_ERROR(ReadAs<bool>(c, "has_side_input", &p.has_side_input));
  }
  if (c->HasAttr("parameter_gradients")) {
    TF_RETURN_IF_ERROR(c->GetAttr("parameter_gradients", &fixed_.parameter_gradients));
  }
  const bool is_phase =
      fixed_.Gives(kMoments) || fixed_.Reads(kReplicaMoments) || fixed_.Reads(kReplicaSums);
  if (is_phase && !p.training) {
    return Invalid("is_training is false, but only training is synchronized");
  }
  if (fixed_.Reads(kGate) && call.step == Step::kReplay && !p.training) call.step = Step::kForward;
  if (call.step == Step::kReplay && (!p.training || pools())) {
    return Invalid("is_training is false or pool_window is set, but neither can be replayed");
  }
  TF_RETURN_IF_ERROR(ReadNeighbours(c));
  TF_RETURN_IF_ERROR(ReadGroups(c));
  return ReadScalars(c);
}

absl::Status Attributes::ReadNeighbours(OpKernelConstruction* c) {
  const fbn_problem& p = fixed_.call.problem;
  fbn_private_neighbours& neighbours = fixed_.call.neighbours;
  if (c->HasAttr("input_activation")) {
    TF_RETURN_IF_ERROR(
        ReadName(c, "input_activation", kActivationNames, &neighbours.input_activation));
    TF_RETURN_IF_ERROR(ReadAs<float>(c, "input_negative_slope", &neighbours.input_negative_slope));
  }
  if (neighbours.input_activation != FBN_ACTIVATION_NONE && p.activation != FBN_ACTIVATION_NONE) {
    return Invalid("activation is '", kActivationNames[p.activation].text,
                   "', but there is an input_activation: make one of them 'none'");
  }
  if (!std::isfinite(neighbours.input_negative_slope)) {
    return Invalid("input_negative_slope is ", neighbours.input_negative_slope,
                   ": it must be finite");
  }
  if ((fixed_.Gives(kUnpooled) || fixed_.Reads(kDunpooled)) && !pools()) {
    return Invalid("there is a skip, but pool_window is 0: set it to 2 or 3");
  }
  const bool activates_input = neighbours.input_activation != FBN_ACTIVATION_NONE;
  if (fixed_.HasSamples() && (pools() || p.has_side_input || activates_input)) {
    return Invalid(pools() ? "pool_window" : (activates_input ? "input_activation" : "side_input"),
                   " is given, but it does not go with a gate");
  }
  const bool cancels = p.training && traits_.is_native && !activates_input &&
                       fixed_.call.step != Step::kReplay && fixed_.call.step != Step::kGateGradient;
  if (fixed_.Reads(kCancelledBias) && !cancels) {
    return Invalid("steps has bias, but only a norm in training, on our own back ends and with no ",
                   "input_activation, cancels one");
  }
  return absl::OkStatus();
}

absl::Status Attributes::ReadGroups(OpKernelConstruction* c) {
  int64_t& groups = fixed_.call.neighbours.grouping.groups;
  if (c->HasAttr("groups")) TF_RETURN_IF_ERROR(c->GetAttr("groups", &groups));
  if (groups < 0 || (groups == 0 && fixed_.Reads(kShift))) {
    return Invalid("groups is ", groups, ": a group norm, and so a shift, needs at least 1");
  }
  const bool has_others = pools() || fixed_.HasSamples() || fixed_.Reads(kInputBias) ||
                          fixed_.Reads(kCancelledBias) ||
                          fixed_.call.neighbours.input_activation != FBN_ACTIVATION_NONE;
  if (groups > 0 && (has_others || !fixed_.call.problem.training)) {
    return Invalid("groups is ", groups, ", which needs is_training, and no step but a shift");
  }
  return absl::OkStatus();
}

absl::Status Attributes::ReadOperands(const tensorflow::OpKernel& kernel) {
  fixed_.inputs.fill(Signature::kAbsent);
  fixed_.outputs.fill(Signature::kAbsent);
  for (const auto& [operand, name, form] : kOperands) {
    int start = 0;
    int stop = 0;
    const bool is_output = kernel.OutputRange(name, &start, &stop).ok();
    if ((!is_output && !kernel.InputRange(name, &start, &stop).ok()) || start == stop) continue;
    if (stop - start > 1) return Invalid(name, " has ", stop - start, " tensors: give at most one");
    (is_output ? fixed_.outputs : fixed_.inputs)[operand] = start;
  }
  for (const BatchNormOp& op : kBatchNormOps) {
    if (kernel.type_string() == op.name) fixed_.call.step = op.call;
  }
  return absl::OkStatus();
}

absl::Status Attributes::ReadSteps(const tensorflow::OpKernel& kernel, OpKernelConstruction* c) {
  std::vector<std::string> steps;
  StepLists lists;
  TF_RETURN_IF_ERROR(c->GetAttr("steps", &steps));
  TF_RETURN_IF_ERROR(lists.Read(steps, IsBackward(fixed_.call.step)));
  fixed_.call.step = lists.call;
  TF_RETURN_IF_ERROR(ReadList(c, "Toperands", lists.operands, kernel.num_inputs(), &fixed_.inputs));
  return ReadList(c, "Tresults", lists.results, kernel.num_outputs(), &fixed_.outputs);
}

absl::Status Attributes::ReadScalars(OpKernelConstruction* c) {
  fbn_problem& p = fixed_.call.problem;
  TF_RETURN_IF_ERROR(ReadAs<float>(c, "epsilon", &p.epsilon));
  TF_RETURN_IF_ERROR(ReadAs<float>(c, "exponential_avg_factor", &p.factor));
  TF_RETURN_IF_ERROR(ReadAs<float>(c, "negative_slope", &p.negative_slope));
  std::vector<int64_t> bits;
  TF_RETURN_IF_ERROR(c->GetAttr("float64_bits", &bits));
  if (bits.size() == 3) {
    p.epsilon = absl::bit_cast<double>(bits[0]);
    p.factor = absl::bit_cast<double>(bits[1]);
    p.negative_slope = absl::bit_cast<double>(bits[2]);
  } else if (!bits.empty()) {
    return Invalid("float64_bits has ", bits.size(), " values: give 3, or none");
  }
  if (p.factor >= 0 && p.factor <= 1) return absl::OkStatus();
  return Invalid("exponential_avg_factor is ", p.factor, ": it must be from 0 to 1");
}

absl::Status Attributes::Check(const ShapeOf& shape_of, fbn_context* context, Signature* s) const {
  *s = fixed_;
  s->call.problem.deterministic = tensorflow::OpDeterminismRequired();
  s->x_shape = shape_of(s->inputs[kX]);
  TF_RETURN_IF_ERROR(CheckX(s));
  s->y_shape = s->x_shape;
  if (pools()) TF_RETURN_IF_ERROR(CheckPooling(s));
  if (s->HasSamples()) TF_RETURN_IF_ERROR(CheckSamples(s));
  if (s->IsGrouped()) TF_RETURN_IF_ERROR(CheckGroups(s));
  const bool backward = IsBackward(s->call.step);
  TF_RETURN_IF_ERROR(ToStatus(fbn_private_query_sizes(
      &s->call.problem, s->call.neighbours, context, backward ? nullptr : &s->workspace_bytes,
      backward ? &s->workspace_bytes : nullptr, &s->reserve_bytes)));
  TF_RETURN_IF_ERROR(CheckOperands(shape_of, s));
  const bool has_bias = s->Reads(kInputBias) && s->call.problem.channels > 0;
  if (has_bias && s->call.neighbours.input_activation == FBN_ACTIVATION_NONE) {
    return Invalid("input_bias is given, but input_activation is 'none': give one of shape [0]");
  }
  return absl::OkStatus();
}

absl::Status Attributes::CheckSamples(Signature* s) const {
  if (axis_.size() != 1 || (s->first_axis != 1 && s->first_axis != s->x_shape.dims() - 1)) {
    return Invalid("axis is [", absl::StrJoin(axis_, ","),
                   "], but a gate needs channels last or first");
  }
  s->call.neighbours.samples = s->x_shape.dim_size(0);
  return absl::OkStatus();
}

absl::Status Attributes::CheckGroups(Signature* s) const {
  fbn_private_grouping& grouping = s->call.neighbours.grouping;
  if (axis_.size() != 1 || s->first_axis == 0 || s->call.problem.channels % grouping.groups != 0) {
    return Invalid("groups is ", grouping.groups, " and axis is [", absl::StrJoin(axis_, ","),
                   "], but x has shape ", s->x_shape.DebugString(),
                   ": give one axis after the first, whose size the groups divide");
  }
  grouping.samples = s->x_shape.dim_size(0);
  return absl::OkStatus();
}

absl::Status Attributes::CheckX(Signature* s) const {
  const int rank = s->x_shape.dims();
  TF_RETURN_IF_ERROR(FindChannelAxes(axis_, rank, &s->first_axis));
  const int end = s->first_axis + static_cast<int>(axis_.size());
  fbn_problem& p = s->call.problem;
  p.outer = p.channels = p.inner = 1;
  int64_t bound = 1;  // An empty tensor's other dimensions can overflow.
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t size = s->x_shape.dim_size(axis);
    if (size > FBN_MAX_ELEMENTS / bound) {
      return Invalid("x has shape ", s->x_shape.DebugString(), ", past the limit of 2^48 elements");
    }
    bound *= std::max<int64_t>(size, 1);
    int64_t& others = axis < s->first_axis ? p.outer : p.inner;
    const bool is_channel = s->first_axis <= axis && axis < end;
    (is_channel ? p.channels : others) *= size;
    if (is_channel) s->vector_shape.AddDim(size);
  }
  if (rank > 2 && s->first_axis == 1 && end == rank) p.mode = FBN_MODE_PER_ACTIVATION;
  return absl::OkStatus();
}

absl::Status Attributes::CheckPooling(Signature* s) const {
  constexpr auto kHeight = PoolingAttributes::kHeight;
  constexpr auto kWidth = PoolingAttributes::kWidth;
  const TensorShape& x = s->x_shape;
  const bool has_channels_at_end = axis_.size() == 1 && (s->first_axis == 1 || s->first_axis == 3);
  if (x.dims() != 4 || !has_channels_at_end || s->call.problem.has_side_input) {
    return Invalid("pool_window is ", pooling_.window(), ", which needs an x of rank 4 with ",
                   "channels last or first, and no side input");
  }
  constexpr int64_t kLongestSide = 1 << 29;
  std::array<int32_t, 2> sizes{};
  std::array<int32_t, 2> pooled_sizes{};
  for (const auto side : {kHeight, kWidth}) {
    const int axis = PoolingAttributes::AxisOf(side, s->first_axis);
    const int64_t size = x.dim_size(axis);
    const int64_t pooled = pooling_.PooledSize(side, size);
    if (size > kLongestSide || pooled < 0 || (size == 0 && pooled > 0)) {
      return Invalid("x has shape ", x.DebugString(),
                     ": its images are too small or too large to pool");
    }
    s->y_shape.set_dim(axis, pooled);
    sizes[side] = static_cast<int32_t>(size);
    pooled_sizes[side] = static_cast<int32_t>(pooled);
  }
  // Empty images give an empty y, so the call need not know of the pool.
  if (sizes[kHeight] == 0 || sizes[kWidth] == 0) return absl::OkStatus();
  s->call.neighbours.keeps_unpooled = s->Gives(kUnpooled) || s->Reads(kDunpooled);
  fbn_private_pooling& w = s->call.neighbours.pooling;
  w.window = pooling_.window();
  w.pads_with_zeros = pooling_.has_zeros();
  w.channels_first = s->first_axis == 1;
  w.height = sizes[kHeight];
  w.width = sizes[kWidth];
  w.pooled_height = pooled_sizes[kHeight];
  w.pooled_width = pooled_sizes[kWidth];
  w.top = pooling_.PaddingBefore(kHeight, w.height);
  w.left = pooling_.PaddingBefore(kWidth, w.width);
  return absl::OkStatus();
}

}  // namespace fbn
