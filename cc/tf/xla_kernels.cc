// The ops under XLA: calls of the handlers in cc/xla, and plain HLO for inference, which XLA can
// then fuse into its neighbours.
#include <numeric>

#include "absl/base/casts.h"
#include "absl/strings/str_format.h"
#include "cc/tf/signature.h"
#include "cc/xla/handlers.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"

#if __has_include("xla/hlo/builder/xla_builder.h")
#include "xla/hlo/builder/xla_builder.h"
#else
#include "xla/client/xla_builder.h"
#endif

// From xla/ffi/ffi_api.h, which does not compile outside TensorFlow's tree.
namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();
}

namespace fbn {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::TensorShape;
using tensorflow::XlaOpKernel;
using tensorflow::XlaOpKernelContext;
using xla::XlaOp;

constexpr std::array<const char*, 2> kTargets = {"fused_bn_forward", "fused_bn_backward"};

bool RegisterHandler(std::string_view target, std::string_view platform, XLA_FFI_Handler* handler) {
  XLA_FFI_Handler_Register_Args args{};
  args.struct_size = XLA_FFI_Handler_Register_Args_STRUCT_SIZE;
  args.name = {target.data(), target.size()};
  args.platform = {platform.data(), platform.size()};
  args.bundle.execute = handler;
  return xla::ffi::GetXlaFfiApi()->XLA_FFI_Handler_Register(&args) == nullptr;
}

const bool kRegistered = RegisterHandler(kTargets[0], "Host", &fbn_xla_forward_cpu) &&
                         RegisterHandler(kTargets[1], "Host", &fbn_xla_backward_cpu) &&
                         RegisterHandler(kTargets[0], "CUDA", &fbn_xla_forward_cuda) &&
                         RegisterHandler(kTargets[1], "CUDA", &fbn_xla_backward_cuda);

XlaOp Like(XlaOp other, double value) {
  const xla::PrimitiveType type = other.builder()->GetShape(other).value().element_type();
  return xla::ConvertElementType(xla::ConstantR0<double>(other.builder(), value), type);
}

// As cc/core/activation.h. Selects let NaN through; Max may not.
XlaOp Activate(const fbn_problem& p, XlaOp v) {
  const auto where = [](XlaOp condition, double value, XlaOp otherwise) {
    const xla::Shape shape = otherwise.builder()->GetShape(otherwise).value();
    return xla::Select(condition, xla::Broadcast(Like(otherwise, value), shape.dimensions()),
                       otherwise);
  };
  const auto relu = [&](XlaOp u) { return where(xla::Le(u, Like(u, 0)), 0, u); };
  const auto relu6 = [&](XlaOp u) { return where(xla::Gt(u, Like(u, 6)), 6, relu(u)); };
  switch (p.activation) {
    case FBN_ACTIVATION_RELU:
      return relu(v);
    case FBN_ACTIVATION_RELU6:
      return relu6(v);
    case FBN_ACTIVATION_LEAKY_RELU:
      return xla::Select(xla::Gt(v, Like(v, 0)), v, v * Like(v, p.negative_slope));
    case FBN_ACTIVATION_SILU:
      return v / (Like(v, 1) + xla::Exp(-v));
    case FBN_ACTIVATION_HARD_SILU:
      return v * (relu6(v + Like(v, 3)) * Like(v, 1.0 / 6));
    default:
      return v;
  }
}

// Builds one op.
class Lowering {
 public:
  Lowering(XlaOpKernelContext* c, const Signature& s)
      : c_(c),
        s_(s),
        p_(s.problem),
        in_(s.inputs),
        real_(p_.dtype == FBN_FLOAT64 ? xla::F64 : xla::F32),
        tensor_(Shaped(c->input_xla_type(in_.x), s.tensor_shape)),
        vector_(Shaped(real_, s.vector_shape)),
        table_(Shaped(xla::F64, TensorShape({3, p_.channels}))) {}

  void Inference() const {
    std::vector<int64_t> axes(s_.vector_shape.dims());
    std::iota(axes.begin(), axes.end(), s_.first_axis);
    const auto widened = [&](int input) {
      return xla::ConvertElementType(c_->Input(input), real_);
    };
    const XlaOp variance = c_->Input(in_.variance);
    XlaOp gain = Like(variance, 1) / xla::Sqrt(variance + Like(variance, p_.epsilon));
    if (in_.scale != kAbsent) gain = gain * c_->Input(in_.scale);
    XlaOp v = xla::Mul(xla::Sub(widened(in_.x), c_->Input(in_.mean), axes), gain, axes);
    if (in_.offset != kAbsent) v = xla::Add(v, c_->Input(in_.offset), axes);
    if (p_.has_side_input) v = v + widened(in_.side_input);
    c_->SetOutput(0, xla::ConvertElementType(Activate(p_, v), tensor_.element_type()));
    c_->SetOutput(1, c_->Input(in_.mean));
    c_->SetOutput(2, variance);
    for (const int saved : {3, 4}) c_->SetOutput(saved, Empty(real_));
    c_->SetOutput(5, Empty(xla::U8));
  }

  void Forward(Phase phase) const {
    const bool reduces = phase == Phase::kReduce;
    const xla::Shape vector = If(!reduces, vector_);
    const XlaOp results = Call(
        false,
        {in_.x, in_.scale, in_.offset, in_.mean, in_.variance, in_.side_input, in_.replica_table},
        {If(!reduces, tensor_), vector, vector, vector, vector,
         If(!reduces, Bytes(s_.reserve_bytes)), If(reduces, table_)});
    reduces ? Return(results, {6}) : Return(results, {0, 1, 2, 3, 4, 5});
  }

  void Backward(Phase phase) const {
    const bool reduces = phase == Phase::kReduce;
    const bool passes_dy = p_.has_side_input && p_.activation == FBN_ACTIVATION_NONE;
    const xla::Shape vector = If(s_.parameter_gradients, vector_);
    const XlaOp results =
        Call(true,
             {in_.dy, in_.x, in_.scale, in_.offset, in_.mean, in_.variance, in_.reserve,
              in_.side_input, in_.replica_table},
             {If(!reduces, tensor_), If(!reduces && p_.has_side_input && !passes_dy, tensor_),
              vector, vector, If(reduces, table_)});
    if (reduces) return Return(results, {4, 2, 3});
    for (int i = 0; i < c_->num_outputs(); ++i) {
      c_->SetOutput(i, i == 1 && passes_dy ? c_->Input(in_.dy) : xla::GetTupleElement(results, i));
    }
  }

 private:
  // Row-major in the op's own dimensions, as convolutions have it, so that XLA adds no copy.
  static xla::Shape Shaped(xla::PrimitiveType type, const TensorShape& shape) {
    return xla::ShapeUtil::MakeShapeWithDescendingLayout(type, shape.dim_sizes());
  }
  static xla::Shape Bytes(size_t count) {
    return Shaped(xla::U8, TensorShape({static_cast<int64_t>(count)}));
  }
  static xla::Shape If(bool present, const xla::Shape& shape) {
    return present ? shape : Shaped(shape.element_type(), TensorShape({0}));
  }

  XlaOp Empty(xla::PrimitiveType type) const {
    return xla::Broadcast(xla::ConvertElementType(xla::ConstantR0<float>(c_->builder(), 0), type),
                          {0});
  }

  XlaOp Call(bool backward, std::initializer_list<int> inputs,
             std::vector<xla::Shape> results) const {
    std::vector<XlaOp> operands;
    std::vector<xla::Shape> layouts;
    for (const int input : inputs) {
      operands.push_back(input == kAbsent ? Empty(xla::U8) : c_->Input(input));
      layouts.push_back(
          input == kAbsent ? Bytes(0) : Shaped(c_->input_xla_type(input), c_->InputShape(input)));
    }
    // Running statistics are updated in place, or XLA would copy each back to its variable.
    std::vector<std::pair<xla::ShapeIndex, std::pair<int64_t, xla::ShapeIndex>>> aliases;
    if (!backward && in_.mean != kAbsent && results[1].dimensions() == vector_.dimensions()) {
      aliases = {{{1}, {3, {}}}, {{2}, {4, {}}}};
    }
    results.push_back(Bytes(s_.workspace_bytes));
    const auto bits = [](double value) { return absl::bit_cast<uint64_t>(value); };
    const std::string attributes = absl::StrFormat(
        "{outer = %d : i64, channels = %d : i64, inner = %d : i64, epsilon = 0x%016x : f64, "
        "factor = 0x%016x : f64, negative_slope = 0x%016x : f64, training = %d : i32, "
        "bessel = %d : i32, activation = %d : i32, has_side_input = %d : i32}",
        p_.outer, p_.channels, p_.inner, bits(p_.epsilon), bits(p_.factor), bits(p_.negative_slope),
        p_.training, p_.bessel, p_.activation, p_.has_side_input);
    return xla::CustomCallWithLayout(
        c_->builder(), kTargets[backward], operands, xla::ShapeUtil::MakeTupleShape(results),
        layouts, attributes, false, aliases, nullptr, xla::CustomCallSchedule::SCHEDULE_NONE,
        xla::CustomCallApiVersion::API_VERSION_TYPED_FFI);
  }

  void Return(XlaOp results, std::initializer_list<int> positions) const {
    int output = 0;
    for (const int position : positions)
      c_->SetOutput(output++, xla::GetTupleElement(results, position));
  }

  XlaOpKernelContext* c_;
  const Signature& s_;
  const fbn_problem& p_;
  const Inputs& in_;
  xla::PrimitiveType real_;
  xla::Shape tensor_;
  xla::Shape vector_;
  xla::Shape table_;
};

// Our kernels would take the padding of a bounded dimension for data.
absl::Status CheckStatic(XlaOpKernelContext* c, int input) {
  const auto shape = c->InputXlaShape(input);
  if (!shape.ok() || shape->is_static()) return shape.status();
  return absl::UnimplementedError(absl::StrCat(
      "x has the shape ", shape->ToString(),
      ", which depends on "
      "values inside a compiled function: compute it outside, or set jit_compile=False"));
}

template <fbn_device kDevice, bool kBackward, Phase kPhase>
class XlaBatchNormKernel : public XlaOpKernel {
 public:
  explicit XlaBatchNormKernel(OpKernelConstruction* c) : XlaOpKernel(c) {
    OP_REQUIRES_OK(c, attributes_.Read(c, kBackward, kPhase, kDevice));
    OP_REQUIRES(c, attributes_.backend() != FBN_BACKEND_CUDNN,
                absl::UnimplementedError("back end cudnn declined: it does not run under XLA; use "
                                         "backend auto, or jit_compile=False"));
    OP_REQUIRES(c, kRegistered,
                absl::InternalError("XLA refused our handlers: rebuild tf_fused_bn"));
  }

  void Compile(XlaOpKernelContext* c) override {
    Signature s;
    OP_REQUIRES_OK(c,
                   attributes_.Check([c](int input) { return c->InputShape(input); }, nullptr, &s));
    const Lowering lowering(c, s);
    if (!kBackward && !s.problem.training) return lowering.Inference();
    OP_REQUIRES_OK(c, CheckStatic(c, s.inputs.x));
    kBackward ? lowering.Backward(kPhase) : lowering.Forward(kPhase);
  }

 private:
  Attributes attributes_;
};

// Either conversion: only InvVarianceToVariance has a third input. XLA cannot raise an error on a
// value, so arguments that the device kernels reject give NaN.
class XlaVarianceKernel : public XlaOpKernel {
 public:
  using XlaOpKernel::XlaOpKernel;

  void Compile(XlaOpKernelContext* c) override {
    OP_REQUIRES_OK(c,
                   CheckConversionInputs(c->num_inputs(), [&](int i) { return c->InputShape(i); }));
    const auto wide = [&](int input) { return xla::ConvertElementType(c->Input(input), xla::F64); };
    const XlaOp v = wide(0);
    const XlaOp zero = Like(v, 0);
    const XlaOp one = Like(v, 1);
    const auto checked = [&](int input) {
      return xla::Select(xla::Ge(wide(input), zero), wide(input), Like(v, NAN));
    };
    const XlaOp result = c->num_inputs() == 2 ? one / xla::Sqrt(v + checked(1))
                                              : xla::Max(one / (v * v) - checked(1), zero) *
                                                    (checked(2) / xla::Max(wide(2) - one, one));
    c->SetOutput(0, xla::ConvertElementType(result, c->input_xla_type(0)));
  }
};

// Not REGISTER_XLA_OP, which is ignored if this library loads after TensorFlow's first op.
#define FBN_REGISTER_CPU(op, backward, phase)             \
  REGISTER_KERNEL_BUILDER(Name(op).Device("XLA_CPU_JIT"), \
                          XlaBatchNormKernel<FBN_DEVICE_CPU, backward, phase>);
FBN_FOR_EACH_OP(FBN_REGISTER_CPU)
REGISTER_KERNEL_BUILDER(Name("VarianceToInvVariance").Device("XLA_CPU_JIT"), XlaVarianceKernel);
REGISTER_KERNEL_BUILDER(Name("InvVarianceToVariance").Device("XLA_CPU_JIT"), XlaVarianceKernel);

// A CPU-only build registers these too, so that the error says what it is.
#define FBN_REGISTER_GPU(op, backward, phase)             \
  REGISTER_KERNEL_BUILDER(Name(op).Device("XLA_GPU_JIT"), \
                          XlaBatchNormKernel<FBN_DEVICE_CUDA, backward, phase>);
FBN_FOR_EACH_OP(FBN_REGISTER_GPU)
REGISTER_KERNEL_BUILDER(Name("VarianceToInvVariance").Device("XLA_GPU_JIT"), XlaVarianceKernel);
REGISTER_KERNEL_BUILDER(Name("InvVarianceToVariance").Device("XLA_GPU_JIT"), XlaVarianceKernel);

}  // namespace
}  // namespace fbn
