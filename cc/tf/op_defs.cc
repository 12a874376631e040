// Stored graphs depend on these definitions: only add attributes, each with a default.
#include "cc/tf/signature.h"
#include "cc/tf/steps.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace fbn {
namespace {

using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

absl::Status VectorShape(InferenceContext* c, ShapeHandle x, ShapeHandle* shape) {
  std::vector<int64_t> axis;
  TF_RETURN_IF_ERROR(c->GetAttr("axis", &axis));
  *shape = c->UnknownShapeOfRank(static_cast<int64_t>(axis.size()));
  if (!c->RankKnown(x)) return absl::OkStatus();
  int first = 0;
  TF_RETURN_IF_ERROR(FindChannelAxes(axis, c->Rank(x), &first));
  return c->Subshape(x, first, first + static_cast<int64_t>(axis.size()), shape);
}

// An attribute that only some of the ops have.
bool FlagOr(InferenceContext* c, const char* name, bool absent) {
  bool value = absent;
  return c->GetAttr(name, &value).ok() ? value : absent;
}

absl::Status ResultShape(InferenceContext* c, ShapeHandle x, ShapeHandle* y) {
  PoolingAttributes pooling;
  TF_RETURN_IF_ERROR(pooling.Read(*c));
  *y = x;
  if (pooling.window() == 0) return absl::OkStatus();
  TF_RETURN_IF_ERROR(c->WithRank(x, 4, y));
  std::vector<int64_t> channel_axes;
  int channel_axis = 0;
  TF_RETURN_IF_ERROR(c->GetAttr("axis", &channel_axes));
  TF_RETURN_IF_ERROR(FindChannelAxes(channel_axes, 4, &channel_axis));
  for (const auto side : {PoolingAttributes::kHeight, PoolingAttributes::kWidth}) {
    const int axis = PoolingAttributes::AxisOf(side, channel_axis);
    const int64_t size = c->Value(c->Dim(*y, axis));
    const int64_t pooled = size < 0 ? -1 : std::max<int64_t>(pooling.PooledSize(side, size), -1);
    TF_RETURN_IF_ERROR(c->ReplaceDim(*y, axis, c->MakeDim(pooled), y));
  }
  return absl::OkStatus();
}

// Of all that any batch-norm op gives. The reserve's size may be known only when the op runs.
absl::Status ResultShapes(InferenceContext* c, ShapeHandle input_bias,
                          ByOperand<ShapeHandle>* results) {
  std::vector<ShapeHandle> inputs;
  TF_RETURN_IF_ERROR(c->input(kOperands[kX].name, &inputs));
  const ShapeHandle x = inputs[0];
  const ShapeHandle empty = c->Vector(0);
  ShapeHandle vector;
  TF_RETURN_IF_ERROR(VectorShape(c, x, &vector));

  ByOperand<ShapeHandle>& shapes = *results;
  TF_RETURN_IF_ERROR(ResultShape(c, x, &shapes[kY]));
  shapes[kDx] = shapes[kUnpooled] = shapes[kXAgain] = x;
  shapes[kDz] = FlagOr(c, "has_side_input", false) ? x : empty;
  shapes[kRunningMean] = shapes[kRunningVariance] = vector;
  shapes[kSavedMean] = shapes[kSavedInvVariance] = FlagOr(c, "is_training", true) ? vector : empty;
  shapes[kDscale] = shapes[kDoffset] = shapes[kDcancelledBias] =
      FlagOr(c, "parameter_gradients", true) ? vector : empty;
  shapes[kMoments] = shapes[kSums] = c->Matrix(3, InferenceContext::kUnknownDim);
  shapes[kDbias] = input_bias;
  const auto size = [&](ShapeHandle of) {
    return c->Rank(of) > 0 ? c->Dim(of, 0) : c->UnknownDim();
  };
  shapes[kMeans] = shapes[kDgate] = shapes[kDshift] = c->Matrix(size(x), size(vector));
  shapes[kMeanSums] = shapes[kGateSums] = c->MakeShape({size(x), 2, size(vector)});
  if (int64_t groups = 0; c->GetAttr("groups", &groups).ok() && groups != 0) {
    shapes[kRunningMean] = shapes[kRunningVariance] = empty;
    shapes[kSavedMean] = shapes[kSavedInvVariance] = shapes[kDshift];
  }
  shapes[kReserve] = c->Vector(InferenceContext::kUnknownDim);
  return absl::OkStatus();
}

absl::Status Shapes(InferenceContext* c) {
  std::vector<ShapeHandle> bias;
  const bool has_bias = c->input(kOperands[kInputBias].name, &bias).ok();
  ByOperand<ShapeHandle> shapes;
  TF_RETURN_IF_ERROR(ResultShapes(c, has_bias ? bias[0] : c->Vector(0), &shapes));
  for (const auto& [operand, name, form] : kOperands) {
    c->set_output(name, {shapes[operand]}).IgnoreError();  // Each op has only some.
  }
  return absl::OkStatus();
}

template <bool kIsBackward>
absl::Status ShapesOfSteps(InferenceContext* c) {
  std::vector<std::string> steps;
  std::vector<ShapeHandle> operands;
  StepLists lists;
  TF_RETURN_IF_ERROR(c->GetAttr("steps", &steps));
  TF_RETURN_IF_ERROR(c->input("operands", &operands));
  TF_RETURN_IF_ERROR(lists.Read(steps, kIsBackward));
  ShapeHandle bias = c->Vector(0);
  for (size_t i = 0; i < std::min(operands.size(), lists.operands.size()); ++i) {
    if (lists.operands[i] == kInputBias) bias = operands[i];
  }
  ByOperand<ShapeHandle> shapes;
  TF_RETURN_IF_ERROR(ResultShapes(c, bias, &shapes));
  std::vector<ShapeHandle> results;
  results.reserve(lists.results.size());
  for (const Operand result : lists.results) results.push_back(shapes[result]);
  return c->set_output("results", results);
}

// Float attributes have 32 bits. For float64, float64_bits can hold the bit patterns of epsilon,
// exponential_avg_factor and negative_slope, which then take their place.
// Only enable() sets the pool's attributes, which pooling.h explains, and replaces_stock, which
// tells an export to write stock ops in the op's place.
#define FBN_ATTRIBUTES                             \
  Attr("T: {half, bfloat16, float, double}")       \
      .Attr("U: {float, double}")                  \
      .Attr("num_side_inputs: int >= 0 = 0")       \
      .Attr("epsilon: float = 0.001")              \
      .Attr("exponential_avg_factor: float = 1.0") \
      .Attr("axis: list(int) = [-1]")              \
      .Attr("is_training: bool = true")            \
      .Attr("activation: string = 'none'")         \
      .Attr("negative_slope: float = 0.2")         \
      .Attr("bessel: bool = true")                 \
      .Attr("backend: string = 'auto'")            \
      .Attr("float64_bits: list(int) = []")        \
      .Attr("add_after_activation: bool = false")  \
      .Attr("shares_device: bool = false")         \
      .Attr("pool_window: int = 0")                \
      .Attr("pool_padding: list(int) = []")        \
      .Attr("replaces_stock: bool = false")

// A vector of shape [0] is absent.
#define FBN_FORWARD_INPUTS     \
  FBN_ATTRIBUTES.Input("x: T") \
      .Input("scale: U")       \
      .Input("offset: U")      \
      .Input("mean: U")        \
      .Input("variance: U")    \
      .Input("side_input: num_side_inputs * T")

#define FBN_FORWARD_OUTPUTS            \
  Output("y: T")                       \
      .Output("running_mean: U")       \
      .Output("running_variance: U")   \
      .Output("saved_mean: U")         \
      .Output("saved_inv_variance: U") \
      .Output("reserve: uint8")        \
      .SetShapeFn(Shapes)

// In training, mean and variance are forward's saved_mean and saved_inv_variance. side_input and
// y are given only where the C API needs them. In inference, y replaces x, which is then not read.
#define FBN_BACKWARD_INPUTS                           \
  FBN_ATTRIBUTES.Attr("has_side_input: bool = false") \
      .Attr("num_y: int >= 0 = 0")                    \
      .Input("dy: T")                                 \
      .Input("x: T")                                  \
      .Input("scale: U")                              \
      .Input("offset: U")                             \
      .Input("mean: U")                               \
      .Input("variance: U")                           \
      .Input("reserve: uint8")                        \
      .Input("side_input: num_side_inputs * T")       \
      .Input("y: num_y * T")

#define FBN_BACKWARD_OUTPUTS               \
  Attr("parameter_gradients: bool = true") \
      .Output("dx: T")                     \
      .Output("dz: T")                     \
      .Output("dscale: U")                 \
      .Output("doffset: U")                \
      .SetShapeFn(Shapes)

REGISTER_OP("FusedBatchNormEx").FBN_FORWARD_INPUTS.FBN_FORWARD_OUTPUTS;

REGISTER_OP("FusedBatchNormGradEx").FBN_BACKWARD_INPUTS.FBN_BACKWARD_OUTPUTS;

// The four phases of synchronized training. GradientSums also serves inference.
REGISTER_OP("FusedBatchNormExMoments")
    .FBN_FORWARD_INPUTS.Output("moments: double")
    .SetShapeFn(Shapes);

REGISTER_OP("FusedBatchNormExNormalize")
    .FBN_FORWARD_INPUTS.Input("replica_moments: double")
    .FBN_FORWARD_OUTPUTS;

REGISTER_OP("FusedBatchNormExGradientSums")
    .FBN_BACKWARD_INPUTS.Output("sums: double")
    .Output("dscale: U")
    .Output("doffset: U")
    .SetShapeFn(Shapes);

REGISTER_OP("FusedBatchNormExInputGradient")
    .FBN_BACKWARD_INPUTS.Input("replica_sums: double")
    .Output("dx: T")
    .Output("dz: T")
    .SetShapeFn(Shapes);

#define FBN_INPUT_STEP                           \
  Attr("input_activation: string = 'none'")      \
      .Attr("input_negative_slope: float = 0.2") \
      .Input("input_bias: U")

// Training's y again, for a backward that did not keep it. mean and variance are the saved ones.
REGISTER_OP("FusedBatchNormExReplay")
    .FBN_FORWARD_INPUTS.Input("reserve: uint8")
    .FBN_INPUT_STEP.Output("y: T")
    .SetShapeFn(Shapes);

// Only graphs that release 0.3 stored hold it, as the gradient of a replay.
REGISTER_OP("FusedBatchNormExBlockGrad")
    .FBN_BACKWARD_INPUTS.FBN_INPUT_STEP.Attr("num_skips: int >= 0 = 0")
    .Input("dunpooled: num_skips * T")
    .FBN_BACKWARD_OUTPUTS.Output("dbias: U");

// The pass's two private ops. No export holds them, so they may change: see steps.h.
void RegisterWithSteps(tensorflow::register_op::OpDefBuilderWrapper& op) {
  for (const StepSpec& step : kSteps) {
    for (const char* attribute : step.attributes) {
      if (attribute) op.Attr(attribute);
    }
  }
  op.Attr("steps: list(string)")
      .Attr("Toperands: list(type) >= 0")
      .Attr("Tresults: list(type)")
      .Input("operands: Toperands")
      .Output("results: Tresults")();
}

[[maybe_unused]] const bool kHasSteps = [] {
  using tensorflow::register_op::OpDefBuilderWrapper;
  RegisterWithSteps(OpDefBuilderWrapper("FusedBatchNormExSteps")
                        .FBN_FORWARD_INPUTS.SetShapeFn(ShapesOfSteps<false>));
  RegisterWithSteps(OpDefBuilderWrapper("FusedBatchNormExStepsGrad")
                        .FBN_BACKWARD_INPUTS.Attr("parameter_gradients: bool = true")
                        .SetShapeFn(ShapesOfSteps<true>));
  return true;
}();

REGISTER_OP("VarianceToInvVariance")
    .Attr("T: {float, double}")
    .Input("variance: T")
    .Input("epsilon: double")
    .Output("inv_variance: T")
    .SetShapeFn(tensorflow::shape_inference::UnchangedShape);

REGISTER_OP("InvVarianceToVariance")
    .Attr("T: {float, double}")
    .Input("inv_variance: T")
    .Input("epsilon: double")
    .Input("sample_size: int64")
    .Output("variance: T")
    .SetShapeFn(tensorflow::shape_inference::UnchangedShape);

}  // namespace
}  // namespace fbn
