// The ops on the CPU and the GPU. The two differ only in how they find threads or a stream.
#include <optional>
#include <string>

#include "cc/adapters/pool_adapter.h"
#include "cc/tf/signature.h"
#include "tensorflow/core/platform/threadpool.h"

#ifdef FBN_WITH_CUDA
#include "xla/stream_executor/stream.h"
#endif

namespace fbn {
namespace {

using tensorflow::OpKernel;
using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::TensorShape;

void* StreamOf(OpKernelContext* c, fbn_device device) {
#ifdef FBN_WITH_CUDA
  if (device == FBN_DEVICE_CUDA)
    return c->op_device_context()->stream()->platform_specific_handle().stream;
#endif
  return nullptr;
}

// Never destroyed: the GPU may be gone by the time statics are.
fbn_context* SharedContext() {
  static fbn_context* const context = [] {
    fbn_context* created = nullptr;
    fbn_context_create(&created);
    return created;
  }();
  return context;
}

Buffer BufferOf(const Tensor& tensor) {
  return {tensor.NumElements() ? tensor.data() : nullptr, tensor.TotalBytes()};
}

template <fbn_device kDevice>
class BatchNormKernel : public OpKernel {
 public:
  explicit BatchNormKernel(OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, attributes_.Read(*this, c, kDevice, FBN_PRIVATE_NAN_IS_LOWEST));
  }

  void Compute(OpKernelContext* c) override { OP_REQUIRES_OK(c, TryCompute(c)); }

 private:
  absl::Status TryCompute(OpKernelContext* c) const {
    fbn_execution on = FBN_EXECUTION_INIT;
    on.context = SharedContext();
    on.stream = StreamOf(c, kDevice);
    std::optional<PoolAdapter> pool;
    if (kDevice == FBN_DEVICE_CPU) {
      auto* workers = c->device()->tensorflow_cpu_worker_threads()->workers;
      on.pool = &pool.emplace(workers->NumThreads(), [workers](std::function<void()> closure) {
        workers->Schedule(std::move(closure));
      });
    }

    Signature s;
    TF_RETURN_IF_ERROR(
        attributes_.Check([c](int input) { return c->input(input).shape(); }, on.context, &s));
    ByOperand<Buffer> buffers;
    Tensor workspace;
    TF_RETURN_IF_ERROR(
        c->allocate_temp(tensorflow::DT_UINT8, s.Shape(Form::kWorkspaceBytes), &workspace));
    buffers[kWorkspace] = BufferOf(workspace);
    for (const OperandSpec& spec : kOperands) {
      Buffer* buffer = &buffers[spec.value];
      if (s.Reads(spec.value)) *buffer = BufferOf(c->input(s.inputs[spec.value]));
      if (s.Gives(spec.value)) TF_RETURN_IF_ERROR(MakeOutput(c, s, spec, buffer));
    }
    return ToStatus(Run(s.call, buffers, on));
  }

  absl::Status MakeOutput(OpKernelContext* c, const Signature& s, const OperandSpec& spec,
                          Buffer* buffer) const {
    const int position = s.outputs[spec.value];
    if (const auto input = s.PassedOn(spec.value)) {
      c->set_output(position, c->input(s.inputs[*input]));
      return absl::OkStatus();
    }
    const bool is_written = s.Writes(spec.value);
    const TensorShape shape = is_written ? s.Shape(spec.form) : TensorShape({0});
    Tensor* output = nullptr;
    const bool works_in_place = attributes_.traits().writes_in_place &&
                                s.call.neighbours.pooling.window == 0 && !s.Reads(kGate);
    if (is_written && IsTensor(spec.form) && works_in_place) {
      // TensorFlow offers an input only if nothing else holds it, such as a backward op.
      for (const Operand input : {IsBackward(s.call.step) ? kDy : kSideInput, kX}) {
        if (output || !s.Reads(input) || s.PassedOn(kDz) == input) continue;
        c->forward_input_to_output_with_shape(s.inputs[input], position, shape, &output);
      }
    }
    if (!output) TF_RETURN_IF_ERROR(c->allocate_output(position, shape, &output));
    *buffer = BufferOf(*output);
    return absl::OkStatus();
  }

  Attributes attributes_;
};

// Either conversion: only InvVarianceToVariance has a third input.
template <fbn_device kDevice>
class VarianceKernel : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* c) override {
    OP_REQUIRES_OK(
        c, CheckConversionInputs(c->num_inputs(), [&](int i) { return c->input(i).shape(); }));
    const Tensor& input = c->input(0);
    Tensor* output = nullptr;
    OP_REQUIRES_OK(c, c->forward_input_or_allocate_output({0}, 0, input.shape(), &output));
    const int dtype = DtypeFor(input.dtype());
    const double epsilon = c->input(1).scalar<double>()();
    const int64_t count = input.NumElements();
    void* stream = StreamOf(c, kDevice);
    OP_REQUIRES_OK(
        c, ToStatus(c->num_inputs() == 2
                        ? fbn_variance_to_inv_variance(kDevice, dtype, count, epsilon, input.data(),
                                                       output->data(), stream)
                        : fbn_inv_variance_to_variance(kDevice, dtype, count, epsilon,
                                                       c->input(2).scalar<int64_t>()(),
                                                       input.data(), output->data(), stream)));
  }
};

template <fbn_device kDevice>
void RegisterKernels(const char* device) {
  for (const BatchNormOp& op : kBatchNormOps) {
    RegisterKernel<BatchNormKernel<kDevice>>(tensorflow::KernelDefBuilder(op.name).Device(device));
  }
  for (const std::string op : kVarianceOps) {
    tensorflow::KernelDefBuilder definition(op.c_str());
    definition.Device(device).HostMemory("epsilon");
    if (op == "InvVarianceToVariance") definition.HostMemory("sample_size");
    RegisterKernel<VarianceKernel<kDevice>>(definition);
  }
}

[[maybe_unused]] const bool kRegistered = [] {
  RegisterKernels<FBN_DEVICE_CPU>("CPU");
#ifdef FBN_WITH_CUDA
  RegisterKernels<FBN_DEVICE_CUDA>("GPU");
#endif
  return true;
}();

}  // namespace
}  // namespace fbn
