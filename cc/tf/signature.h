// Turns an op's attributes and input shapes into a Call, or into an error that names the argument.
// The device kernels and the XLA kernels share it.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "cc/adapters/call.h"
#include "cc/tf/pooling.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace fbn {

struct BatchNormOp {
  const char* name;
  Step call;  // Where an op has steps, they say which call of this direction it is.
};

// One kernel serves them all.
inline constexpr std::array<BatchNormOp, 10> kBatchNormOps = {{
    {"FusedBatchNormEx", Step::kForward},
    {"FusedBatchNormGradEx", Step::kBackward},
    {"FusedBatchNormExMoments", Step::kMoments},
    {"FusedBatchNormExNormalize", Step::kForward},
    {"FusedBatchNormExGradientSums", Step::kGradientSums},
    {"FusedBatchNormExInputGradient", Step::kBackward},
    {"FusedBatchNormExReplay", Step::kReplay},
    {"FusedBatchNormExBlockGrad", Step::kBackward},
    {"FusedBatchNormExSteps", Step::kForward},
    {"FusedBatchNormExStepsGrad", Step::kBackward},
}};
inline constexpr std::array kVarianceOps = {"VarianceToInvVariance", "InvVarianceToVariance"};

// REGISTER_KERNEL_BUILDER, for a definition made at run time.
template <class Kernel>
void RegisterKernel(tensorflow::KernelDefBuilder& definition) {
  const tensorflow::kernel_factory::OpKernelRegistrar registrar(
      definition.Build(), "tf_fused_bn",
      +[](tensorflow::OpKernelConstruction* c) -> tensorflow::OpKernel* { return new Kernel(c); });
}

using ShapeOf = std::function<tensorflow::TensorShape(int input)>;

// One run's checked inputs.
struct Signature {
  static constexpr int kAbsent = -1;

  bool Reads(Operand operand) const { return inputs[operand] != kAbsent; }
  bool Gives(Operand operand) const { return outputs[operand] != kAbsent; }
  bool HasSamples() const { return Gives(kMeans) || Reads(kGate) || Gives(kDgate); }
  bool IsGrouped() const { return call.neighbours.grouping.groups != 0; }
  bool HasBatch(Form form) const {
    const bool is_per_sample = form == Form::kPerSample || form == Form::kSampleSums;
    return IsTensor(form) || is_per_sample || (form == Form::kStatistic && IsGrouped());
  }
  // The input that an output is, unchanged.
  std::optional<Operand> PassedOn(Operand output) const;
  // An output that the call neither writes nor passes on has the shape [0].
  bool Writes(Operand output) const;
  tensorflow::TensorShape Shape(Form form) const;

  Call call;
  ByOperand<int> inputs{};  // Positions in the op.
  ByOperand<int> outputs{};
  bool parameter_gradients = true;
  int first_axis = 0;
  tensorflow::TensorShape x_shape;
  tensorflow::TensorShape y_shape;
  tensorflow::TensorShape vector_shape;
  int64_t replicas = 1;
  size_t workspace_bytes = 0;
  size_t reserve_bytes = 0;
};

class Attributes {
 public:
  absl::Status Read(const tensorflow::OpKernel& kernel, tensorflow::OpKernelConstruction* c,
                    fbn_device device, fbn_private_nan_rule nan_rule);
  absl::Status Check(const ShapeOf& shape_of, fbn_context* context, Signature* signature) const;

  std::string_view backend() const { return kBackendNames[fixed_.call.problem.backend].text; }
  const fbn_private_traits& traits() const { return traits_; }
  bool pools() const { return pooling_.window() != 0; }

 private:
  absl::Status ReadOperands(const tensorflow::OpKernel& kernel);
  absl::Status ReadSteps(const tensorflow::OpKernel& kernel, tensorflow::OpKernelConstruction* c);
  absl::Status ReadScalars(tensorflow::OpKernelConstruction* c);
  absl::Status ReadNeighbours(tensorflow::OpKernelConstruction* c);
  absl::Status ReadGroups(tensorflow::OpKernelConstruction* c);
  absl::Status CheckX(Signature* signature) const;
  absl::Status CheckPooling(Signature* signature) const;
  absl::Status CheckSamples(Signature* signature) const;
  absl::Status CheckGroups(Signature* signature) const;

  Signature fixed_;  // All that the shapes do not decide.
  std::vector<int64_t> axis_;
  PoolingAttributes pooling_;
  fbn_private_traits traits_{};
};

// `axis` must be adjacent axes in order. `first` is counted from 0.
absl::Status FindChannelAxes(const std::vector<int64_t>& axis, int rank, int* first);

// The variance conversions' inputs after the first must be scalars.
absl::Status CheckConversionInputs(int inputs, const ShapeOf& shape_of);

// For any that the op definitions allow.
fbn_dtype DtypeFor(tensorflow::DataType type);

// With the message of this thread's last failed call.
absl::Status ToStatus(fbn_status status);

}  // namespace fbn
