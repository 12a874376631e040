// Stored graphs depend on these definitions: only add attributes, each with a default.
#include "cc/tf/signature.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace fbn {
namespace {

using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

absl::Status ParameterShape(InferenceContext* c, ShapeHandle x, ShapeHandle* shape) {
  std::vector<int64_t> axis;
  TF_RETURN_IF_ERROR(c->GetAttr("axis", &axis));
  *shape = c->UnknownShapeOfRank(static_cast<int64_t>(axis.size()));
  if (!c->RankKnown(x)) return absl::OkStatus();
  int first = 0;
  TF_RETURN_IF_ERROR(FindChannelAxes(axis, c->Rank(x), &first));
  return c->Subshape(x, first, first + static_cast<int64_t>(axis.size()), shape);
}

absl::Status ForwardShapes(InferenceContext* c) {
  bool training = false;
  ShapeHandle vector;
  TF_RETURN_IF_ERROR(c->GetAttr("is_training", &training));
  TF_RETURN_IF_ERROR(ParameterShape(c, c->input(0), &vector));
  c->set_output(0, c->input(0));
  for (const int running : {1, 2}) c->set_output(running, vector);
  for (const int saved : {3, 4}) c->set_output(saved, training ? vector : c->Vector(0));
  c->set_output(5, c->Vector(InferenceContext::kUnknownDim));
  return absl::OkStatus();
}

template <Phase kPhase>
absl::Status BackwardShapes(InferenceContext* c) {
  bool has_side_input = false;
  ShapeHandle vector;
  TF_RETURN_IF_ERROR(c->GetAttr("has_side_input", &has_side_input));
  TF_RETURN_IF_ERROR(ParameterShape(c, c->input(1), &vector));
  int next = 0;
  if (kPhase == Phase::kReduce) {
    c->set_output(next++, c->Matrix(3, InferenceContext::kUnknownDim));
  } else {
    c->set_output(next++, c->input(1));
    c->set_output(next++, has_side_input ? c->input(1) : c->Vector(0));
  }
  bool wanted = true;
  if (kPhase == Phase::kWhole) TF_RETURN_IF_ERROR(c->GetAttr("parameter_gradients", &wanted));
  while (next < c->num_outputs()) c->set_output(next++, wanted ? vector : c->Vector(0));
  return absl::OkStatus();
}

absl::Status MomentsShape(InferenceContext* c) {
  c->set_output(0, c->Matrix(3, InferenceContext::kUnknownDim));
  return absl::OkStatus();
}

// Float attributes have 32 bits. For float64, float64_bits can hold the bit patterns of epsilon,
// exponential_avg_factor and negative_slope, which then take their place.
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
      .Attr("float64_bits: list(int) = []")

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
      .SetShapeFn(ForwardShapes)

// In training, mean and variance are forward's saved_mean and saved_inv_variance. side_input and
// y are given only where the C API needs them.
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

REGISTER_OP("FusedBatchNormEx").FBN_FORWARD_INPUTS.FBN_FORWARD_OUTPUTS;

REGISTER_OP("FusedBatchNormGradEx")
    .FBN_BACKWARD_INPUTS.Attr("parameter_gradients: bool = true")
    .Output("dx: T")
    .Output("dz: T")
    .Output("dscale: U")
    .Output("doffset: U")
    .SetShapeFn(BackwardShapes<Phase::kWhole>);

// The four phases of synchronized training. Only the layer uses them.
REGISTER_OP("FusedBatchNormExMoments")
    .FBN_FORWARD_INPUTS.Output("moments: double")
    .SetShapeFn(MomentsShape);

REGISTER_OP("FusedBatchNormExNormalize")
    .FBN_FORWARD_INPUTS.Input("replica_moments: double")
    .FBN_FORWARD_OUTPUTS;

REGISTER_OP("FusedBatchNormExGradientSums")
    .FBN_BACKWARD_INPUTS.Output("sums: double")
    .Output("dscale: U")
    .Output("doffset: U")
    .SetShapeFn(BackwardShapes<Phase::kReduce>);

REGISTER_OP("FusedBatchNormExInputGradient")
    .FBN_BACKWARD_INPUTS.Input("replica_sums: double")
    .Output("dx: T")
    .Output("dz: T")
    .SetShapeFn(BackwardShapes<Phase::kApply>);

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
