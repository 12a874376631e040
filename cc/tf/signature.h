// Turns an op's attributes and input shapes into an fbn_problem, or into an error that names the
// argument. The device kernels and the XLA kernels share it.
#pragma once

#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "cc/api/fused_bn.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace fbn {

// A whole call, or one of the two halves that synchronized training runs in each direction.
enum class Phase { kWhole, kReduce, kApply };

// X(op name, whether it is backward, Phase)
#define FBN_FOR_EACH_OP(X)                                \
  X("FusedBatchNormEx", false, Phase::kWhole)             \
  X("FusedBatchNormExMoments", false, Phase::kReduce)     \
  X("FusedBatchNormExNormalize", false, Phase::kApply)    \
  X("FusedBatchNormGradEx", true, Phase::kWhole)          \
  X("FusedBatchNormExGradientSums", true, Phase::kReduce) \
  X("FusedBatchNormExInputGradient", true, Phase::kApply)

inline constexpr int kAbsent = -1;

// Positions among the op's inputs, or kAbsent.
struct Inputs {
  int dy = kAbsent;
  int x = kAbsent;
  int scale = kAbsent;
  int offset = kAbsent;
  int mean = kAbsent;
  int variance = kAbsent;
  int reserve = kAbsent;
  int side_input = kAbsent;
  int y = kAbsent;
  int replica_table = kAbsent;
};

// One call's checked inputs.
struct Signature {
  fbn_problem problem;
  Inputs inputs;
  int first_axis = 0;
  tensorflow::TensorShape tensor_shape;
  tensorflow::TensorShape vector_shape;
  int64_t replicas = 0;
  bool parameter_gradients = true;
  size_t workspace_bytes = 0;
  size_t reserve_bytes = 0;
};

class Attributes {
 public:
  using ShapeOf = std::function<tensorflow::TensorShape(int input)>;

  absl::Status Read(tensorflow::OpKernelConstruction* c, bool backward, Phase phase,
                    fbn_device device);
  absl::Status Check(const ShapeOf& shape_of, fbn_context* context, Signature* signature) const;

  int backend() const { return problem_.backend; }

 private:
  absl::Status ReadScalars(tensorflow::OpKernelConstruction* c);
  absl::Status ReadInputs(tensorflow::OpKernelConstruction* c, bool backward, Phase phase);
  absl::Status CheckShapes(const ShapeOf& shape_of, Signature* signature) const;

  fbn_problem problem_ = FBN_PROBLEM_INIT;
  std::vector<int64_t> axis_;
  Inputs inputs_;
  bool parameter_gradients_ = true;
};

// `axis` must be adjacent axes in order. `first` is counted from 0.
absl::Status FindChannelAxes(const std::vector<int64_t>& axis, int rank, int* first);

// The variance conversions' inputs after the first must be scalars.
absl::Status CheckConversionInputs(int inputs, const Attributes::ShapeOf& shape_of);

// With the message of this thread's last failed call.
absl::Status ToStatus(fbn_status status);

}  // namespace fbn
