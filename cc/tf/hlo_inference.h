// Inference in plain HLO, which XLA can fuse into its neighbours.
#pragma once

#include <numeric>

#include "cc/tf/signature.h"
#include "xla/hlo/builder/xla_builder.h"

namespace fbn {

using xla::XlaOp;

inline XlaOp Like(XlaOp other, double value) {
  const xla::PrimitiveType type = other.builder()->GetShape(other).value().element_type();
  return xla::ConvertElementType(xla::ConstantR0<double>(other.builder(), value), type);
}

// As cc/core/activation.h. Selects let NaN through; Max may not.
inline XlaOp Activate(const fbn_problem& p, XlaOp v) {
  const auto where = [](XlaOp condition, double value, XlaOp otherwise) {
    const xla::Shape shape = otherwise.builder()->GetShape(otherwise).value();
    return xla::Select(condition, xla::Broadcast(Like(otherwise, value), shape.dimensions()),
                       otherwise);
  };
  const auto relu = [&](XlaOp u) { return where(xla::Le(u, Like(u, 0)), 0, u); };
  const auto relu6 = [&](XlaOp u) { return where(xla::Gt(u, Like(u, 6)), 6, relu(u)); };
  switch (static_cast<fbn_activation>(p.activation)) {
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
    case FBN_ACTIVATION_NONE:
      break;
  }
  return v;
}

// Returns y.
inline XlaOp Infer(const Signature& s, const ByOperand<XlaOp>& in) {
  const fbn_problem& p = s.call.problem;
  const auto type_of = [](XlaOp v) { return v.builder()->GetShape(v).value().element_type(); };
  const auto widened = [&](XlaOp v) { return xla::ConvertElementType(v, type_of(in[kMean])); };
  std::vector<int64_t> axes(s.vector_shape.dims());
  std::iota(axes.begin(), axes.end(), s.first_axis);
  XlaOp gain = Like(in[kVariance], 1) / xla::Sqrt(in[kVariance] + Like(in[kVariance], p.epsilon));
  if (s.Reads(kScale)) gain = gain * in[kScale];
  XlaOp v = xla::Mul(xla::Sub(widened(in[kX]), in[kMean], axes), gain, axes);
  if (s.Reads(kOffset)) v = xla::Add(v, in[kOffset], axes);
  if (p.has_side_input) v = v + widened(in[kSideInput]);
  return xla::ConvertElementType(Activate(p, v), type_of(in[kX]));
}

}  // namespace fbn
