// The ops under XLA.
#include "cc/tf/hlo_bounds.h"
#include "cc/tf/hlo_inference.h"
#include "cc/xla/handlers.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"

// From xla/ffi/ffi_api.h, which does not compile outside TensorFlow's tree.
namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();
}

namespace fbn {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::XlaOpKernel;
using tensorflow::XlaOpKernelContext;

bool RegisterHandler(std::string_view target, std::string_view platform, XLA_FFI_Handler* handler) {
  XLA_FFI_Handler_Register_Args args{};
  args.struct_size = XLA_FFI_Handler_Register_Args_STRUCT_SIZE;
  args.name = {target.data(), target.size()};
  args.platform = {platform.data(), platform.size()};
  args.bundle.execute = handler;
  return xla::ffi::GetXlaFfiApi()->XLA_FFI_Handler_Register(&args) == nullptr;
}

const bool kHasHandlers = RegisterHandler(kForwardTarget, "Host", &fbn_xla_on_cpu) &&
                          RegisterHandler(kBackwardTarget, "Host", &fbn_xla_on_cpu) &&
                          RegisterHandler(kForwardTarget, "CUDA", &fbn_xla_on_cuda) &&
                          RegisterHandler(kBackwardTarget, "CUDA", &fbn_xla_on_cuda);

template <fbn_device kDevice>
class XlaBatchNormKernel : public XlaOpKernel {
 public:
  explicit XlaBatchNormKernel(OpKernelConstruction* c) : XlaOpKernel(c) {
    const auto nan_rule =
        kDevice == FBN_DEVICE_CPU ? FBN_PRIVATE_NAN_IS_MINUS_INFINITY : FBN_PRIVATE_NAN_WINS;
    OP_REQUIRES_OK(c, attributes_.Read(*this, c, kDevice, nan_rule));
    OP_REQUIRES(
        c, attributes_.traits().runs_under_xla,
        absl::UnimplementedError(absl::StrCat(
            "back end ", attributes_.backend(),
            " declined: it does not run under XLA; use backend auto, or jit_compile=False")));
    OP_REQUIRES(c, kHasHandlers,
                absl::InternalError("XLA refused our handlers: rebuild tf_fused_bn"));
  }

  void Compile(XlaOpKernelContext* c) override {
    Signature s;
    OP_REQUIRES_OK(c,
                   attributes_.Check([c](int input) { return c->InputShape(input); }, nullptr, &s));
    ByOperand<XlaOp> in;
    for (const auto& [operand, name, form] : kOperands) {
      if (s.Reads(operand)) in[operand] = c->Input(s.inputs[operand]);
    }
    ByOperand<XlaOp> out;
    const bool is_inference = s.call.step == Step::kForward && !s.call.problem.training;
    if ((s.call.step == Step::kReplay && !s.IsGrouped()) ||
        (is_inference && !attributes_.pools())) {
      out[kY] = Infer(s, in);
    } else {
      OP_REQUIRES_OK(c, EmitBoundedCall(s, in, &out));
    }
    for (const auto& [operand, name, form] : kOperands) {
      if (!s.Gives(operand)) continue;
      if (const auto input = s.PassedOn(operand)) out[operand] = in[*input];
      if (!out[operand].valid()) {
        const XlaOp zero = xla::ConvertElementType(xla::ConstantR0<float>(c->builder(), 0),
                                                   c->output_xla_type(s.outputs[operand]));
        out[operand] = xla::Broadcast(zero, {0});
      }
      c->SetOutput(s.outputs[operand], out[operand]);
    }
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

// For the barriers that the pass adds, which ask for it by its label. Before TensorFlow 2.22, XLA
// refuses a barrier on a tensor whose size depends on values, so such sizes go around this one.
class XlaBarrierKernel : public XlaOpKernel {
 public:
  using XlaOpKernel::XlaOpKernel;

  void Compile(XlaOpKernelContext* c) override {
    std::vector<XlaOp> bounded;
    bounded.reserve(c->num_inputs());
    for (int i = 0; i < c->num_inputs(); ++i) bounded.push_back(AtItsBound(c->Input(i)));
    const XlaOp passed = xla::OptimizationBarrier(xla::Tuple(c->builder(), bounded));
    for (int i = 0; i < c->num_inputs(); ++i) {
      c->SetOutput(i, SizedAs(c->Input(i), xla::GetTupleElement(passed, i)));
    }
  }
};

// Not REGISTER_XLA_OP, which is ignored if this library loads after TensorFlow's first op.
template <fbn_device kDevice>
void RegisterKernels(const char* device) {
  using tensorflow::KernelDefBuilder;
  for (const BatchNormOp& op : kBatchNormOps) {
    RegisterKernel<XlaBatchNormKernel<kDevice>>(KernelDefBuilder(op.name).Device(device));
  }
  RegisterKernel<XlaBarrierKernel>(
      KernelDefBuilder("XlaOptimizationBarrier").Device(device).Label("tf_fused_bn"));
  for (const char* op : kVarianceOps) {
    RegisterKernel<XlaVarianceKernel>(KernelDefBuilder(op).Device(device));
  }
}

[[maybe_unused]] const bool kRegistered = [] {
  RegisterKernels<FBN_DEVICE_CPU>("XLA_CPU_JIT");
  // In a CPU-only build too, so that the error says what it is.
  RegisterKernels<FBN_DEVICE_CUDA>("XLA_GPU_JIT");
  return true;
}();

}  // namespace
}  // namespace fbn
