// For the batches of `fit`: a copy in memory that a GPU reads by itself. No graph holds this op.
#include <cstring>

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace fbn {
namespace {

namespace tf = tensorflow;

class PinnedCopy : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor& x = context->input(0);
    OP_REQUIRES(
        context, tf::DataTypeCanUseMemcpy(x.dtype()),
        absl::InvalidArgumentError("x is " + tf::DataTypeString(x.dtype()) + ": give numbers"));
    tf::AllocatorAttributes pinned;
    pinned.set_gpu_compatible(true);
    tf::Tensor* y = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(0, x.shape(), &y, pinned));
    if (x.NumElements()) std::memcpy(y->data(), x.data(), x.TotalBytes());
  }
};

REGISTER_OP("FusedBatchNormPinnedCopy")
    .Input("x: T")
    .Output("y: T")
    .Attr("T: type")
    .SetShapeFn(tf::shape_inference::UnchangedShape);
REGISTER_KERNEL_BUILDER(Name("FusedBatchNormPinnedCopy").Device(tf::DEVICE_CPU), PinnedCopy);

}  // namespace
}  // namespace fbn
