#include "cc/xla/handlers.h"

#include <string>

#include "cc/adapters/pool_adapter.h"
#include "cc/xla/message.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace fbn {
namespace {

Buffer BufferOf(const ffi::AnyBuffer& buffer) {
  return {buffer.size_bytes() ? buffer.untyped_data() : nullptr, buffer.size_bytes()};
}

ffi::Error Handle(fbn_device device, const fbn_execution& on, const ffi::RemainingArgs& args,
                  const ffi::RemainingRets& results, const ffi::Dictionary& attributes) {
  const auto words = attributes.get<ffi::Span<const int64_t>>(kMessageAttribute);
  if (!words || words->size() != kMessageWords) {
    return ffi::Error::InvalidArgument("another build of tf_fused_bn compiled this: compile again");
  }
  auto [call, operand_set, result_set] = FromWords(words->begin());
  call.problem.device = device;

  const char* missing = nullptr;
  ByOperand<Buffer> buffers;
  size_t next_arg = 0;
  size_t next_result = 0;
  for (const OperandSpec& operand : kOperands) {
    if (operand_set >> operand.value & 1) {
      const auto buffer = args.get<ffi::AnyBuffer>(next_arg++);
      if (buffer) buffers[operand.value] = BufferOf(*buffer);
      if (!buffer) missing = operand.name;
    } else if (result_set >> operand.value & 1) {
      auto buffer = results.get<ffi::AnyBuffer>(next_result++);
      if (buffer) buffers[operand.value] = BufferOf(**buffer);
      if (!buffer) missing = operand.name;
    }
  }
  if (missing) return ffi::Error::InvalidArgument(std::string(missing) + " is missing");

  const fbn_status status = Run(call, buffers, on);
  if (status == FBN_OK) return ffi::Error::Success();
  const bool is_invalid = status == FBN_INVALID_ARGUMENT;
  return {is_invalid ? ffi::ErrorCode::kInvalidArgument : ffi::ErrorCode::kInternal,
          fbn_last_error()};
}

// NOLINTBEGIN(performance-unnecessary-value-param): XLA passes these by value.
ffi::Error OnCpu(ffi::ThreadPool threads, ffi::RemainingArgs args, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
  const PoolAdapter pool(
      std::max(static_cast<int32_t>(threads.num_threads()), 1),
      [&](std::function<void()> closure) { threads.Schedule(std::move(closure)); });
  fbn_execution on = FBN_EXECUTION_INIT;
  on.pool = &pool;
  return Handle(FBN_DEVICE_CPU, on, args, results, attributes);
}

ffi::Error OnGpu(void* stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
  fbn_execution on = FBN_EXECUTION_INIT;
  on.stream = stream;
  return Handle(FBN_DEVICE_CUDA, on, args, results, attributes);
}
// NOLINTEND(performance-unnecessary-value-param)

template <class Context>
auto Binding() {
  return ffi::Ffi::Bind().Ctx<Context>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace
}  // namespace fbn

XLA_FFI_DEFINE_HANDLER_SYMBOL(fbn_xla_on_cpu, fbn::OnCpu, fbn::Binding<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(fbn_xla_on_cuda, fbn::OnGpu,
                              fbn::Binding<ffi::PlatformStream<void*>>(),
                              {ffi::Traits::kCmdBufferCompatible});
