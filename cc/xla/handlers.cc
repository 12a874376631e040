#include "cc/xla/handlers.h"

#include <string>

#include "cc/api/huge_pages.h"
#include "cc/api/pool_adapter.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace fbn {
namespace {

// Reads one call's attributes and buffers, and keeps the first thing that is wrong with them.
class Frame {
 public:
  Frame(fbn_device device, const ffi::RemainingArgs& args, const ffi::RemainingRets& results,
        const ffi::Dictionary& attributes)
      : args_(args), results_(results) {
    const auto read = [&](const char* name, auto& member) {
      const auto value = attributes.get<std::remove_reference_t<decltype(member)>>(name);
      if (value) member = *value;
      if (!value) Fail(std::string("attribute ") + name + " is missing, or of another type");
    };
    read("outer", p.outer), read("channels", p.channels), read("inner", p.inner);
    read("epsilon", p.epsilon), read("factor", p.factor), read("negative_slope", p.negative_slope);
    read("training", p.training), read("bessel", p.bessel);
    read("activation", p.activation), read("has_side_input", p.has_side_input);
    p.device = device;
    const auto x = args.get<ffi::AnyBuffer>(0);
    if (x) ReadType(x->element_type());
    if (fbn_query_sizes(&p, nullptr, nullptr, nullptr, &reserve) != FBN_OK) {
      Fail(fbn_last_error());
      return;
    }
    tensor *= p.outer * p.channels * p.inner;
    vector *= p.channels;
    table = 3 * sizeof(double) * p.channels;
  }

  // The next operand or result, which is empty (null) or has `bytes` bytes.
  void* Arg(const char* name, size_t bytes) { return Checked(name, NextArg(), bytes); }
  void* Result(const char* name, size_t bytes) {
    void* result = Checked(name, NextResult(), bytes);
    if (p.device == FBN_DEVICE_CPU) AdviseHugePages(result, bytes);
    return result;
  }

  const double* ReplicaArg(const char* name, int64_t* replicas) {
    const Buffer buffer = NextArg();
    *replicas = table ? static_cast<int64_t>(buffer.bytes / table) : 0;
    return static_cast<const double*>(Checked(name, buffer, *replicas * table));
  }

  void TakeWorkspace(fbn_execution* on) {
    const Buffer buffer = NextResult();
    on->workspace = buffer.data;
    on->workspace_bytes = buffer.bytes;
  }

  template <class Function>
  ffi::Error Run(const Function& function) const {
    if (!error_.empty()) return ffi::Error::InvalidArgument(error_);
    const fbn_status status = function();
    if (status == FBN_OK) return ffi::Error::Success();
    return {status == FBN_INVALID_ARGUMENT ? ffi::ErrorCode::kInvalidArgument
                                           : ffi::ErrorCode::kInternal,
            fbn_last_error()};
  }

  fbn_problem p = FBN_PROBLEM_INIT;
  // Sizes in bytes.
  size_t tensor = 0;
  size_t vector = 0;
  size_t table = 0;
  size_t reserve = 0;

 private:
  struct Buffer {
    void* data = nullptr;
    size_t bytes = 0;
  };

  void Fail(const std::string& message) {
    if (error_.empty()) error_ = message;
  }

  void ReadType(ffi::DataType type) {
    using Type = ffi::DataType;
    constexpr std::array<Type, 4> kTypes = {Type::F32, Type::F16, Type::BF16, Type::F64};
    p.dtype = static_cast<int32_t>(std::find(kTypes.begin(), kTypes.end(), type) - kTypes.begin());
    tensor = ffi::ByteWidth(type);
    vector = std::max(tensor, sizeof(float));
  }

  Buffer NextArg() {
    const auto buffer = args_.get<ffi::AnyBuffer>(next_arg_++);
    if (!buffer) Fail("an operand is missing");
    return buffer ? Buffer{buffer->untyped_data(), buffer->size_bytes()} : Buffer{};
  }

  Buffer NextResult() {
    auto buffer = results_.get<ffi::AnyBuffer>(next_result_++);
    if (!buffer) Fail("a result is missing");
    return buffer ? Buffer{(*buffer)->untyped_data(), (*buffer)->size_bytes()} : Buffer{};
  }

  void* Checked(const char* name, const Buffer& buffer, size_t bytes) {
    if (buffer.bytes == 0) return nullptr;
    if (buffer.bytes == bytes) return buffer.data;
    Fail(std::string(name) + " has " + std::to_string(buffer.bytes) + " bytes, not " +
         std::to_string(bytes));
    return nullptr;
  }

  const ffi::RemainingArgs& args_;
  const ffi::RemainingRets& results_;
  size_t next_arg_ = 0;
  size_t next_result_ = 0;
  std::string error_;
};

ffi::Error Forward(Frame f, fbn_execution on) {
  fbn_forward_args args = FBN_FORWARD_ARGS_INIT;
  args.x = f.Arg("x", f.tensor);
  args.scale = f.Arg("scale", f.vector);
  args.offset = f.Arg("offset", f.vector);
  args.mean = f.Arg("mean", f.vector);
  args.variance = f.Arg("variance", f.vector);
  args.side_input = f.Arg("side_input", f.tensor);
  args.replica_moments = f.ReplicaArg("replica_moments", &args.replicas);
  args.y = f.Result("y", f.tensor);
  args.running_mean = f.Result("running_mean", f.vector);
  args.running_variance = f.Result("running_variance", f.vector);
  args.saved_mean = f.Result("saved_mean", f.vector);
  args.saved_inv_variance = f.Result("saved_inv_variance", f.vector);
  args.reserve = f.Result("reserve", f.reserve);
  args.reserve_bytes = args.reserve ? f.reserve : 0;
  auto* moments = static_cast<double*>(f.Result("moments", f.table));
  f.TakeWorkspace(&on);
  return f.Run([&] {
    return moments ? fbn_moments(&f.p, args.x, moments, &on) : fbn_forward(&f.p, &args, &on);
  });
}

ffi::Error Backward(Frame f, fbn_execution on) {
  fbn_backward_args args = FBN_BACKWARD_ARGS_INIT;
  args.dy = f.Arg("dy", f.tensor);
  args.x = f.Arg("x", f.tensor);
  args.scale = f.Arg("scale", f.vector);
  args.offset = f.Arg("offset", f.vector);
  (f.p.training ? args.saved_mean : args.mean) = f.Arg("mean", f.vector);
  (f.p.training ? args.saved_inv_variance : args.variance) = f.Arg("variance", f.vector);
  args.reserve = f.Arg("reserve", f.reserve);
  args.reserve_bytes = args.reserve ? f.reserve : 0;
  args.side_input = f.Arg("side_input", f.tensor);
  args.replica_sums = f.ReplicaArg("replica_sums", &args.replicas);
  args.dx = f.Result("dx", f.tensor);
  args.dz = f.Result("dz", f.tensor);
  args.dscale = f.Result("dscale", f.vector);
  args.doffset = f.Result("doffset", f.vector);
  auto* sums = static_cast<double*>(f.Result("sums", f.table));
  f.TakeWorkspace(&on);
  return f.Run([&] {
    return sums ? fbn_gradient_sums(&f.p, &args, sums, &on) : fbn_backward(&f.p, &args, &on);
  });
}

using Direction = ffi::Error (*)(Frame, fbn_execution);

// NOLINTBEGIN(performance-unnecessary-value-param): XLA passes these by value.
template <Direction kDirection>
ffi::Error OnCpu(ffi::ThreadPool threads, ffi::RemainingArgs args, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
  const PoolAdapter pool(
      std::max(static_cast<int32_t>(threads.num_threads()), 1),
      [&](std::function<void()> closure) { threads.Schedule(std::move(closure)); });
  fbn_execution on = FBN_EXECUTION_INIT;
  on.pool = &pool;
  return kDirection(Frame(FBN_DEVICE_CPU, args, results, attributes), on);
}

template <Direction kDirection>
ffi::Error OnGpu(void* stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
  fbn_execution on = FBN_EXECUTION_INIT;
  on.stream = stream;
  return kDirection(Frame(FBN_DEVICE_CUDA, args, results, attributes), on);
}
// NOLINTEND(performance-unnecessary-value-param)

template <class Context>
auto Binding() {
  return ffi::Ffi::Bind().Ctx<Context>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace
}  // namespace fbn

XLA_FFI_DEFINE_HANDLER_SYMBOL(fbn_xla_forward_cpu, fbn::OnCpu<fbn::Forward>,
                              fbn::Binding<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(fbn_xla_backward_cpu, fbn::OnCpu<fbn::Backward>,
                              fbn::Binding<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(fbn_xla_forward_cuda, fbn::OnGpu<fbn::Forward>,
                              fbn::Binding<ffi::PlatformStream<void*>>(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(fbn_xla_backward_cuda, fbn::OnGpu<fbn::Backward>,
                              fbn::Binding<ffi::PlatformStream<void*>>(),
                              {ffi::Traits::kCmdBufferCompatible});
