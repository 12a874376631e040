// Inference and replay in plain HLO, which XLA can fuse into its neighbours.
#pragma once

#include <numeric>

#include "cc/tf/signature.h"
#include "xla/hlo/builder/lib/math.h"
#include "xla/hlo/builder/xla_builder.h"

namespace fbn {

using xla::XlaOp;

inline XlaOp Like(XlaOp other, double value) {
  const xla::PrimitiveType type = other.builder()->GetShape(other).value().element_type();
  return xla::ConvertElementType(xla::ConstantR0<double>(other.builder(), value), type);
}

// As cc/core/activation.h. Selects let NaN through; Max may not.
inline XlaOp Activate(int32_t activation, double negative_slope, XlaOp v) {
  const auto where = [](XlaOp condition, double value, XlaOp otherwise) {
    const xla::Shape shape = otherwise.builder()->GetShape(otherwise).value();
    return xla::Select(condition, xla::Broadcast(Like(otherwise, value), shape.dimensions()),
                       otherwise);
  };
  const auto relu = [&](XlaOp u) { return where(xla::Le(u, Like(u, 0)), 0, u); };
  const auto relu6 = [&](XlaOp u) { return where(xla::Gt(u, Like(u, 6)), 6, relu(u)); };
  // Far below 0, a gate is 0, and must not meet an infinity.
  const XlaOp bounded = where(xla::Lt(v, Like(v, -1000)), -1000, v);
  switch (static_cast<fbn_activation>(activation)) {
    case FBN_ACTIVATION_RELU:
      return relu(v);
    case FBN_ACTIVATION_RELU6:
      return relu6(v);
    case FBN_ACTIVATION_LEAKY_RELU:
      return xla::Select(xla::Gt(v, Like(v, 0)), v, v * Like(v, negative_slope));
    case FBN_ACTIVATION_SILU:
      return v / (Like(v, 1) + xla::Exp(-v));
    case FBN_ACTIVATION_HARD_SILU:
      return v * (relu6(v + Like(v, 3)) * Like(v, 1.0 / 6));
    case FBN_ACTIVATION_GELU:
      return bounded * (Like(v, 0.5) * xla::Erfc(v * Like(v, -0.7071067811865476)));
    case FBN_ACTIVATION_GELU_TANH: {
      const XlaOp inner = (v + Like(v, 0.044715) * v * v * v) * Like(v, 2 * 0.7978845608028654);
      return bounded / (Like(v, 1) + xla::Exp(-inner));
    }
    case FBN_ACTIVATION_MISH:
      return bounded * xla::Tanh(xla::Log1p(xla::Exp(v)));
    case FBN_ACTIVATION_ELU:
      return xla::Select(xla::Gt(v, Like(v, 0)), v, xla::Expm1(v));
    case FBN_ACTIVATION_NONE:
      break;
  }
  return v;
}

inline std::vector<int64_t> ChannelAxes(const Signature& s) {
  std::vector<int64_t> axes(s.vector_shape.dims());
  std::iota(axes.begin(), axes.end(), s.first_axis);
  return axes;
}

// What the norm takes, in the type of its arithmetic.
inline XlaOp NormalizedInput(const Signature& s, const ByOperand<XlaOp>& in) {
  const fbn_private_neighbours& neighbours = s.call.neighbours;
  XlaOp x =
      xla::ConvertElementType(in[kX], s.call.problem.dtype == FBN_FLOAT64 ? xla::F64 : xla::F32);
  if (s.Reads(kInputBias)) x = xla::Add(x, in[kInputBias], ChannelAxes(s));
  return Activate(neighbours.input_activation, neighbours.input_negative_slope, x);
}

// The first part of cc/core/reserve.h, in float64.
inline XlaOp Residuals(const Signature& s, XlaOp reserve) {
  const int64_t channels = s.call.problem.channels;
  const XlaOp bytes = xla::Reshape(xla::SliceInDim(reserve, 0, channels * 8, 1, 0), {channels, 8});
  return xla::Reshape(xla::BitcastConvertType(bytes, xla::F64), s.vector_shape.dim_sizes());
}

// Returns y.
inline XlaOp Infer(const Signature& s, const ByOperand<XlaOp>& in) {
  const fbn_problem& p = s.call.problem;
  const auto type_of = [](XlaOp v) { return v.builder()->GetShape(v).value().element_type(); };
  const auto widened = [&](XlaOp v) { return xla::ConvertElementType(v, type_of(in[kMean])); };
  const std::vector<int64_t> axes = ChannelAxes(s);
  const bool replays = s.call.step == Step::kReplay;
  XlaOp gain = in[kVariance];
  if (!replays) gain = Like(gain, 1) / xla::Sqrt(gain + Like(gain, p.epsilon));
  if (s.Reads(kScale)) gain = gain * in[kScale];
  XlaOp bias = s.Reads(kOffset) ? in[kOffset] : XlaOp();
  if (replays) {
    const XlaOp lost = widened(Residuals(s, in[kReserve])) * gain;
    bias = bias.valid() ? bias - lost : -lost;
  }
  XlaOp v = xla::Mul(xla::Sub(NormalizedInput(s, in), in[kMean], axes), gain, axes);
  if (bias.valid()) v = xla::Add(v, bias, axes);
  if (p.has_side_input && !p.add_after_activation) v = v + widened(in[kSideInput]);
  v = Activate(p.activation, p.negative_slope, v);
  if (s.Reads(kGate)) v = xla::Mul(v, in[kGate], {0, s.first_axis});
  if (p.has_side_input && p.add_after_activation) v = v + widened(in[kSideInput]);
  return xla::ConvertElementType(v, type_of(in[kX]));
}

}  // namespace fbn
