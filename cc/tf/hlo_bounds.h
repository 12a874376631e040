// Calls on tensors whose sizes depend on values, as all of unknown size do after a tf.cond.
//
// XLA pads such a tensor to a bound, and our kernels would take the padding for data. So it becomes
// zeros, and the call runs in the phases of synchronized training, with counts of its own.
#pragma once

#include "cc/tf/hlo_call.h"
#include "cc/tf/hlo_inference.h"
#include "xla/hlo/builder/lib/arithmetic.h"

namespace fbn {

inline xla::Shape HloShape(XlaOp value) { return value.builder()->GetShape(value).value(); }

inline std::vector<int64_t> PaddedAxes(XlaOp tensor) {
  const xla::Shape shape = HloShape(tensor);
  std::vector<int64_t> axes;
  for (int axis = 0; axis < static_cast<int>(shape.dimensions().size()); ++axis) {
    if (shape.is_dynamic_dimension(axis)) axes.push_back(axis);
  }
  return axes;
}

// With its padding as part of it.
inline XlaOp AtItsBound(XlaOp tensor) {
  for (const int64_t axis : PaddedAxes(tensor)) tensor = xla::RemoveDynamicDimension(tensor, axis);
  return tensor;
}

// Undoes that, by the sizes of `like`.
inline XlaOp SizedAs(XlaOp like, XlaOp tensor) {
  for (const int64_t axis : PaddedAxes(like)) {
    tensor = xla::SetDimensionSize(tensor, xla::GetDimensionSize(like, axis), axis);
  }
  return tensor;
}

// The padding of x, which every tensor of the call shares.
class Padding {
 public:
  Padding(const Signature& s, XlaOp x) : s_(s), x_(x), padded_(PaddedAxes(x)) {
    for (int axis = 0; axis < s.x_shape.dims(); ++axis) {
      const int channel_axis = axis - s.first_axis;
      if (channel_axis < 0 || channel_axis >= s.vector_shape.dims()) summed_.push_back(axis);
    }
  }

  const std::vector<int64_t>& axes() const { return padded_; }

  XlaOp Zeroed(XlaOp tensor) const {
    const xla::Shape shape = HloShape(tensor);
    for (const int64_t axis : padded_) {
      const XlaOp index =
          xla::Iota(x_.builder(), xla::ShapeUtil::ChangeElementType(shape, xla::S32), axis);
      tensor = xla::Select(xla::Lt(index, xla::GetDimensionSize(x_, axis)), tensor,
                           xla::Broadcast(Like(tensor, 0), shape.dimensions()));
    }
    return tensor;
  }

  // As fbn_moments.
  XlaOp Moments(const ByOperand<XlaOp>& in) const {
    const XlaOp wide = xla::ConvertElementType(Zeroed(NormalizedInput(s_, in)), xla::F64);
    const XlaOp mean = Sum(wide) / xla::Max(Count(), Like(wide, 1));
    const XlaOp deviation = Zeroed(xla::Sub(wide, mean, ChannelAxes(s_)));
    return Table({CountRow(), AsRow(mean), AsRow(Sum(deviation * deviation))});
  }

  XlaOp WithCount(XlaOp sums) const {
    return Table({CountRow(), xla::SliceInDim(sums, 1, 3, 1, 0)});
  }

  // The call's own would take in the padding, where training's dx is not 0.
  XlaOp BiasGradient(XlaOp dx, XlaOp bias) const {
    return xla::ConvertElementType(Sum(xla::ConvertElementType(Zeroed(dx), xla::F64)),
                                   HloShape(bias).element_type());
  }

 private:
  XlaOp Sum(XlaOp wide) const {
    return xla::Reduce(wide, Like(wide, 0), xla::CreateScalarAddComputation(xla::F64, x_.builder()),
                       summed_);
  }

  XlaOp Count() const {
    XlaOp count = xla::ConstantR0<double>(x_.builder(), 1);
    for (const int64_t axis : summed_) {
      count = count * xla::ConvertElementType(xla::GetDimensionSize(x_, axis), xla::F64);
    }
    return count;
  }

  XlaOp CountRow() const { return xla::Broadcast(Count(), {1, s_.call.problem.channels}); }
  XlaOp AsRow(XlaOp vector) const { return xla::Reshape(vector, {1, s_.call.problem.channels}); }
  XlaOp Table(absl::Span<const XlaOp> rows) const {
    return xla::ConcatInDim(x_.builder(), rows, 0);
  }

  const Signature& s_;
  XlaOp x_;
  std::vector<int64_t> summed_;
  std::vector<int64_t> padded_;
};

// As EmitCall.
inline absl::Status EmitBoundedCall(const Signature& s, ByOperand<XlaOp> in,
                                    ByOperand<XlaOp>* out) {
  const XlaOp x = in[kX];
  const Padding padding(s, x);
  for (const int64_t axis : padding.axes()) {
    const bool is_pooled = s.x_shape.dim_size(axis) != s.y_shape.dim_size(axis);
    if (!is_pooled && (axis == 0 || !(s.HasSamples() || s.IsGrouped()))) continue;
    return absl::UnimplementedError(
        "x has images whose size depends on values inside a compiled function, which a pool, "
        "a gate or a group norm does not take: trace it with jit_compile=True, and it will not be "
        "used");
  }
  for (const auto& [operand, name, form] : kOperands) {
    if (!in[operand].valid()) continue;
    in[operand] = AtItsBound(in[operand]);
    if (s.HasBatch(form)) in[operand] = padding.Zeroed(in[operand]);
  }
  if (padding.axes().empty()) {
    *out = EmitCall(s, in);
    return absl::OkStatus();
  }

  const auto of_one_replica = [&](XlaOp table) {
    return xla::Reshape(table, {1, 3, s.call.problem.channels});
  };
  // A group norm's padding is whole samples, which give nothing to the others.
  const bool is_whole = s.call.problem.training && !s.IsGrouped() && !s.Reads(kReplicaMoments) &&
                        !s.Reads(kReplicaSums);
  if (s.call.step == Step::kMoments) {
    (*out)[kMoments] = padding.Moments(in);
  } else if ((s.call.step == Step::kForward || s.call.step == Step::kSqueeze) && is_whole) {
    in[kReplicaMoments] = of_one_replica(padding.Moments(in));
    *out = EmitCall(s, in);
  } else if (s.call.step == Step::kBackward && is_whole) {
    Signature summing = s;
    summing.call.step = Step::kGradientSums;
    summing.outputs[kSums] = 0;
    summing.outputs[kDx] = summing.outputs[kDz] = summing.outputs[kDbias] = Signature::kAbsent;
    const ByOperand<XlaOp> summed = EmitCall(summing, in);
    Signature applying = s;
    applying.parameter_gradients = false;
    in[kReplicaSums] = of_one_replica(padding.WithCount(summed[kSums]));
    *out = EmitCall(applying, in);
    for (const Operand vector : {kDscale, kDoffset, kDcancelledBias})
      (*out)[vector] = summed[vector];
    if (s.Writes(kDbias)) (*out)[kDbias] = padding.BiasGradient((*out)[kDx], in[kInputBias]);
  } else {
    *out = EmitCall(s, in);
    if (s.Writes(kSums)) (*out)[kSums] = padding.WithCount((*out)[kSums]);
  }
  for (const auto& [operand, name, form] : kOperands) {
    if (s.HasBatch(form) && s.Writes(operand)) (*out)[operand] = SizedAs(x, (*out)[operand]);
  }
  return absl::OkStatus();
}

}  // namespace fbn
