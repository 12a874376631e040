// The ops on the CPU and the GPU. The two differ only in how they find threads or a stream.
#include <optional>

#include "cc/api/huge_pages.h"
#include "cc/api/pool_adapter.h"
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

// One run of an op: its checked inputs, its outputs, and where it executes.
class Call {
 public:
  explicit Call(OpKernelContext* c) : c_(c) {}

  absl::Status Prepare(const Attributes& attributes) {
    on_.context = SharedContext();
    TF_RETURN_IF_ERROR(
        attributes.Check([this](int input) { return c_->input(input).shape(); }, on_.context, &s_));
    TF_RETURN_IF_ERROR(
        c_->allocate_temp(tensorflow::DT_UINT8, Bytes(s_.workspace_bytes), &workspace_));
    on_.workspace = workspace_.data();
    on_.workspace_bytes = s_.workspace_bytes;
    on_.stream = StreamOf(c_, static_cast<fbn_device>(p_.device));
    if (p_.device == FBN_DEVICE_CPU) {
      auto* workers = c_->device()->tensorflow_cpu_worker_threads()->workers;
      on_.pool = &pool_.emplace(workers->NumThreads(), [workers](std::function<void()> closure) {
        workers->Schedule(std::move(closure));
      });
    }
    return absl::OkStatus();
  }

  absl::Status Forward(Phase phase) {
    fbn_forward_args args = FBN_FORWARD_ARGS_INIT;
    ReadShared(&args);
    if (phase == Phase::kReduce) {
      void* moments = nullptr;
      TF_RETURN_IF_ERROR(Output(TensorShape({3, p_.channels}), &moments));
      return ToStatus(fbn_moments(&p_, args.x, static_cast<double*>(moments), &on_));
    }
    args.mean = Input(in_.mean);
    args.variance = Input(in_.variance);
    args.replica_moments = static_cast<const double*>(Input(in_.replica_table));
    // TensorFlow offers x only if no backward op holds it.
    TF_RETURN_IF_ERROR(TensorOutput({in_.side_input, in_.x}, &args.y));
    if (p_.training) {
      for (void** vector : {&args.running_mean, &args.running_variance, &args.saved_mean,
                            &args.saved_inv_variance}) {
        TF_RETURN_IF_ERROR(Output(s_.vector_shape, vector));
      }
    } else {
      c_->set_output(next_output_++, c_->input(in_.mean));
      c_->set_output(next_output_++, c_->input(in_.variance));
      for (void** saved : {&args.saved_mean, &args.saved_inv_variance})
        TF_RETURN_IF_ERROR(Output(Bytes(0), saved));
    }
    TF_RETURN_IF_ERROR(Output(Bytes(s_.reserve_bytes), &args.reserve));
    return ToStatus(fbn_forward(&p_, &args, &on_));
  }

  absl::Status Backward(Phase phase) {
    fbn_backward_args args = FBN_BACKWARD_ARGS_INIT;
    ReadShared(&args);
    args.dy = Input(in_.dy);
    args.y = Input(in_.y);
    args.reserve = Input(in_.reserve);
    (p_.training ? args.saved_mean : args.mean) = Input(in_.mean);
    (p_.training ? args.saved_inv_variance : args.variance) = Input(in_.variance);
    args.replica_sums = static_cast<const double*>(Input(in_.replica_table));
    void* sums = nullptr;
    TF_RETURN_IF_ERROR(phase == Phase::kReduce ? Output(TensorShape({3, p_.channels}), &sums)
                                               : DataGradients(&args));
    if (phase != Phase::kApply) {
      for (void** vector : {&args.dscale, &args.doffset}) {
        TF_RETURN_IF_ERROR(Output(s_.parameter_gradients ? s_.vector_shape : Bytes(0), vector));
      }
    }
    return ToStatus(phase == Phase::kReduce
                        ? fbn_gradient_sums(&p_, &args, static_cast<double*>(sums), &on_)
                        : fbn_backward(&p_, &args, &on_));
  }

 private:
  static TensorShape Bytes(size_t count) { return TensorShape({static_cast<int64_t>(count)}); }
  static void* Data(const Tensor& tensor) { return tensor.NumElements() ? tensor.data() : nullptr; }

  const void* Input(int position) const {
    return position == kAbsent ? nullptr : Data(c_->input(position));
  }

  template <class Args>
  void ReadShared(Args* args) const {
    args->x = Input(in_.x);
    args->side_input = Input(in_.side_input);
    args->scale = Input(in_.scale);
    args->offset = Input(in_.offset);
    args->reserve_bytes = s_.reserve_bytes;
    args->replicas = s_.replicas;
  }

  absl::Status DataGradients(fbn_backward_args* args) {
    if (p_.has_side_input && p_.activation == FBN_ACTIVATION_NONE) {
      TF_RETURN_IF_ERROR(TensorOutput({in_.x}, &args->dx));
      c_->set_output(next_output_++, c_->input(in_.dy));
      return absl::OkStatus();
    }
    TF_RETURN_IF_ERROR(TensorOutput({in_.dy, in_.x}, &args->dx));
    return p_.has_side_input ? TensorOutput({in_.x}, &args->dz) : Output(Bytes(0), &args->dz);
  }

  // Each makes the op's next output.
  absl::Status Output(const TensorShape& shape, void** data) {
    Tensor* output = nullptr;
    TF_RETURN_IF_ERROR(c_->allocate_output(next_output_++, shape, &output));
    *data = Data(*output);
    return absl::OkStatus();
  }

  absl::Status TensorOutput(std::initializer_list<int> reusable, void** data) {
    for (const int input : reusable) {
      Tensor* output = nullptr;
      // In place, cuDNN needs a copy.
      if (input != kAbsent && p_.backend != FBN_BACKEND_CUDNN &&
          c_->forward_input_to_output_with_shape(input, next_output_, s_.tensor_shape, &output)) {
        ++next_output_;
        *data = Data(*output);
        return absl::OkStatus();
      }
    }
    TF_RETURN_IF_ERROR(Output(s_.tensor_shape, data));
    if (p_.device == FBN_DEVICE_CPU) AdviseHugePages(*data, c_->input(in_.x).TotalBytes());
    return absl::OkStatus();
  }

  OpKernelContext* c_;
  Signature s_;
  const fbn_problem& p_ = s_.problem;
  const Inputs& in_ = s_.inputs;
  fbn_execution on_ = FBN_EXECUTION_INIT;
  Tensor workspace_;
  std::optional<PoolAdapter> pool_;
  int next_output_ = 0;
};

template <fbn_device kDevice, bool kBackward, Phase kPhase>
class BatchNormKernel : public OpKernel {
 public:
  explicit BatchNormKernel(OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, attributes_.Read(c, kBackward, kPhase, kDevice));
  }

  void Compute(OpKernelContext* c) override {
    Call call(c);
    OP_REQUIRES_OK(c, call.Prepare(attributes_));
    OP_REQUIRES_OK(c, kBackward ? call.Backward(kPhase) : call.Forward(kPhase));
  }

 private:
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
    const int dtype = input.dtype() == tensorflow::DT_DOUBLE ? FBN_FLOAT64 : FBN_FLOAT32;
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

#define FBN_REGISTER_CPU(op, backward, phase) \
  REGISTER_KERNEL_BUILDER(Name(op).Device("CPU"), BatchNormKernel<FBN_DEVICE_CPU, backward, phase>);
FBN_FOR_EACH_OP(FBN_REGISTER_CPU)
REGISTER_KERNEL_BUILDER(Name("VarianceToInvVariance").Device("CPU"),
                        VarianceKernel<FBN_DEVICE_CPU>);
REGISTER_KERNEL_BUILDER(Name("InvVarianceToVariance").Device("CPU"),
                        VarianceKernel<FBN_DEVICE_CPU>);

#ifdef FBN_WITH_CUDA
#define FBN_REGISTER_GPU(op, backward, phase)     \
  REGISTER_KERNEL_BUILDER(Name(op).Device("GPU"), \
                          BatchNormKernel<FBN_DEVICE_CUDA, backward, phase>);
FBN_FOR_EACH_OP(FBN_REGISTER_GPU)
REGISTER_KERNEL_BUILDER(Name("VarianceToInvVariance").Device("GPU").HostMemory("epsilon"),
                        VarianceKernel<FBN_DEVICE_CUDA>);
REGISTER_KERNEL_BUILDER(
    Name("InvVarianceToVariance").Device("GPU").HostMemory("epsilon").HostMemory("sample_size"),
    VarianceKernel<FBN_DEVICE_CUDA>);
#endif

}  // namespace
}  // namespace fbn
