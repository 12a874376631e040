// A Call as an HLO custom call of the handlers in cc/xla.
#pragma once

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cc/tf/signature.h"
#include "cc/xla/message.h"
#include "xla/hlo/builder/xla_builder.h"

namespace fbn {

// The same handlers, under names that tell the directions apart in a profile.
inline constexpr const char* kForwardTarget = "fused_bn_forward";
inline constexpr const char* kBackwardTarget = "fused_bn_backward";

inline xla::PrimitiveType ElementTypeOf(Form form, xla::PrimitiveType x_type) {
  switch (form) {
    case Form::kLikeX:
    case Form::kLikeY:
      return x_type;
    case Form::kVector:
    case Form::kStatistic:
    case Form::kPerSample:
    case Form::kSampleSums:
      return x_type == xla::F64 ? xla::F64 : xla::F32;
    case Form::kTable:
    case Form::kReplicaTable:
      return xla::F64;
    case Form::kReserveBytes:
    case Form::kWorkspaceBytes:
      break;
  }
  return xla::U8;
}

// In MLIR's syntax, which is what XLA reads.
inline std::string AttributesOf(const XlaMessage& message) {
  return absl::StrCat("{", kMessageAttribute,
                      " = array<i64: ", absl::StrJoin(ToWords(message), ", "), ">}");
}

// Passes the valid operands of `in`, and returns those that `s` writes.
inline ByOperand<xla::XlaOp> EmitCall(const Signature& s, const ByOperand<xla::XlaOp>& in) {
  xla::XlaBuilder* builder = in[kX].builder();
  const xla::PrimitiveType x_type = builder->GetShape(in[kX]).value().element_type();
  std::vector<xla::XlaOp> operands;
  std::vector<xla::Shape> operand_shapes;
  std::vector<xla::Shape> result_shapes;
  ByOperand<int64_t> positions{};
  int64_t operand_set = 0;
  int64_t result_set = 0;
  for (const auto& [operand, name, form] : kOperands) {
    const bool is_result = s.Writes(operand) || operand == kWorkspace;
    if (!is_result && !in[operand].valid()) continue;
    std::vector<xla::Shape>& shapes = is_result ? result_shapes : operand_shapes;
    (is_result ? result_set : operand_set) |= int64_t{1} << operand;
    positions[operand] = static_cast<int64_t>(shapes.size());
    // Row-major in the op's own dimensions, as convolutions have it, so that XLA adds no copy.
    shapes.push_back(xla::ShapeUtil::MakeShapeWithDescendingLayout(ElementTypeOf(form, x_type),
                                                                   s.Shape(form).dim_sizes()));
    if (!is_result) operands.push_back(in[operand]);
  }

  // Running statistics are updated in place, or XLA would copy each back to its variable.
  std::vector<std::pair<xla::ShapeIndex, std::pair<int64_t, xla::ShapeIndex>>> aliases;
  if (s.Writes(kRunningMean) && in[kMean].valid()) {
    aliases = {{{positions[kRunningMean]}, {positions[kMean], {}}},
               {{positions[kRunningVariance]}, {positions[kVariance], {}}}};
  }
  const xla::XlaOp results = xla::CustomCallWithLayout(
      builder, IsBackward(s.call.step) ? kBackwardTarget : kForwardTarget, operands,
      xla::ShapeUtil::MakeTupleShape(result_shapes), operand_shapes,
      AttributesOf({s.call, operand_set, result_set}), false, aliases, nullptr,
      xla::CustomCallSchedule::SCHEDULE_NONE, xla::CustomCallApiVersion::API_VERSION_TYPED_FFI);

  ByOperand<xla::XlaOp> out;
  for (const auto& [operand, name, form] : kOperands) {
    if (s.Writes(operand)) out[operand] = xla::GetTupleElement(results, positions[operand]);
  }
  return out;
}

}  // namespace fbn
