#include "cc/include/fused_bn.h"

#include <array>
#include <cstdio>
#include <exception>
#include <type_traits>

#include "cc/api/dispatch.h"
#include "cc/api/shape.h"
#include "cc/api/structs.h"
#include "cc/api/thread_pool.h"
#include "cc/core/calls.h"
#include "cc/core/names.h"
#include "cc/core/validation.h"

namespace fbn {
namespace {

constexpr int32_t kMostThreads = 4096;

// A fixed buffer, so that running out of memory can be reported too.
thread_local std::array<char, 1024> last_error;

fbn_status Fail(fbn_status code, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return code;
}

// No exception crosses the C boundary.
template <class Function>
fbn_status Guard(const Function& function) noexcept {
  try {
    const Status status = function();
    return status.ok() ? FBN_OK : Fail(status.code(), status.message().c_str());
  } catch (const std::bad_alloc&) {
    return Fail(FBN_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return Fail(FBN_INTERNAL, error.what());
  }
}

// Calls function(the back end, the problem).
template <class Function>
fbn_status OnBackend(const fbn_problem* problem, const fbn_private_neighbours& neighbours,
                     const char* call, const Function& function) {
  return Guard([&] {
    Problem p{{}, neighbours};
    const Backend* backend = nullptr;
    FBN_TRY(ReadStruct<fbn_problem>("problem", problem, &p));
    FBN_TRY(ChooseBackend(p, call, &backend));
    return function(*backend, p);
  });
}

// Calls function(the back end, the problem, the arguments, the execution).
template <class Given, class Function>
fbn_status Run(const char* call, const fbn_problem* problem,
               const fbn_private_neighbours& neighbours, const Given* given,
               const fbn_private_buffers& buffers, const Execution* execution,
               const Function& function) {
  using Args =
      std::conditional_t<std::is_same_v<Given, fbn_forward_args>, ForwardArgs, BackwardArgs>;
  return OnBackend(problem, neighbours, call, [&](const Backend& backend, const Problem& p) {
    Args args{{}, buffers};
    Execution on;
    FBN_TRY(ReadStruct<Given>("args", given, &args));
    FBN_TRY(ReadStruct("execution", execution, &on));
    return function(backend, p, args, on);
  });
}

Status CheckResult(const char* name, const void* result) {
  return CheckRequired(name, result, 1, 1);
}

Status Convert(int32_t device, const VarianceConversion& conversion, void* stream) {
  FBN_TRY(CheckEnum("device", device, kDeviceNames.size()));
  if (conversion.dtype != FBN_FLOAT32 && conversion.dtype != FBN_FLOAT64) {
    return InvalidArgument("dtype is ", conversion.dtype, ": use FBN_FLOAT32 or FBN_FLOAT64");
  }
  int64_t count = 1;
  FBN_TRY(MultiplyDimension("count", conversion.count, &count));
  FBN_TRY(CheckEpsilon(conversion.epsilon));
  FBN_TRY(CheckRequired("input", conversion.input, count, RealBytes(conversion.dtype)));
  FBN_TRY(CheckRequired("output", conversion.output, count, RealBytes(conversion.dtype)));
  const Backend* backend = nullptr;
  FBN_TRY(FindBackend(device == FBN_DEVICE_CPU ? FBN_BACKEND_CPU : FBN_BACKEND_CUDA, &backend));
  return backend->Convert(conversion, stream);
}

}  // namespace
}  // namespace fbn

using fbn::Backend;
using fbn::Guard;
using fbn::OnBackend;
using fbn::Status;

int32_t fbn_api_version() { return FBN_API_VERSION; }

const char* fbn_last_error() { return fbn::last_error.data(); }

fbn_status fbn_backend_available(int32_t backend) {
  const Backend* found = nullptr;
  return Guard([&] { return fbn::FindBackend(backend, &found); });
}

fbn_status fbn_backend_description(int32_t backend, const char** text) {
  return Guard([&] {
    thread_local std::string description;
    const Backend* found = nullptr;
    FBN_TRY(fbn::CheckResult("text", text));
    FBN_TRY(fbn::FindBackend(backend, &found));
    description = found->Description();
    *text = description.c_str();
    return Status();
  });
}

fbn_status fbn_min_epsilon(int32_t backend, double* epsilon) {
  return Guard([&] {
    const Backend* found = nullptr;
    FBN_TRY(fbn::CheckResult("epsilon", epsilon));
    FBN_TRY(fbn::FindBackend(backend == FBN_BACKEND_AUTO ? FBN_BACKEND_CPU : backend, &found));
    *epsilon = found->MinEpsilon();
    return Status();
  });
}

fbn_status fbn_set_shape(fbn_problem* problem, int32_t rank, const int64_t* dims, int32_t layout,
                         int32_t mode, int64_t* parameter_dims) {
  return Guard([&] { return fbn::SetShape(problem, rank, dims, layout, mode, parameter_dims); });
}

fbn_status fbn_query_sizes(const fbn_problem* problem, fbn_context* context,
                           size_t* forward_workspace, size_t* backward_workspace, size_t* reserve) {
  return fbn_private_query_sizes(problem, {}, context, forward_workspace, backward_workspace,
                                 reserve);
}

fbn_status fbn_forward(const fbn_problem* problem, const fbn_forward_args* args,
                       const fbn_execution* execution) {
  return fbn_private_forward(problem, {}, args, {}, execution);
}

fbn_status fbn_backward(const fbn_problem* problem, const fbn_backward_args* args,
                        const fbn_execution* execution) {
  return fbn_private_backward(problem, {}, args, {}, execution);
}

fbn_status fbn_moments(const fbn_problem* problem, const void* x, double* moments,
                       const fbn_execution* execution) {
  return OnBackend(problem, {}, "moments", [&](const Backend& backend, const fbn::Problem& p) {
    fbn_execution on;
    FBN_TRY(fbn::ReadStruct("execution", execution, &on));
    return ComputeMoments(backend, p, x, moments, on);
  });
}

fbn_status fbn_gradient_sums(const fbn_problem* problem, const fbn_backward_args* args,
                             double* sums, const fbn_execution* execution) {
  return fbn_private_gradient_sums(problem, {}, args, {}, sums, execution);
}

fbn_status fbn_variance_to_inv_variance(int32_t device, int32_t dtype, int64_t count,
                                        double epsilon, const void* input, void* output,
                                        void* stream) {
  return Guard(
      [&] { return fbn::Convert(device, {dtype, count, input, output, epsilon}, stream); });
}

fbn_status fbn_inv_variance_to_variance(int32_t device, int32_t dtype, int64_t count,
                                        double epsilon, int64_t sample_size, const void* input,
                                        void* output, void* stream) {
  return Guard([&] {
    if (sample_size < 0) {
      return fbn::InvalidArgument("sample_size is ", sample_size, ": it must be at least 0");
    }
    const double correction = fbn::BesselCorrection(static_cast<double>(sample_size));
    return fbn::Convert(device, {dtype, count, input, output, epsilon, true, correction}, stream);
  });
}

fbn_status fbn_context_create(fbn_context** context) {
  return Guard([&] {
    FBN_TRY(fbn::CheckResult("context", context));
    *context = new fbn_context;
    return Status();
  });
}

void fbn_context_destroy(fbn_context* context) { delete context; }

fbn_status fbn_thread_pool_create(int32_t threads, fbn_thread_pool** pool) {
  return Guard([&] {
    FBN_TRY(fbn::CheckResult("pool", pool));
    if (threads < 1 || threads > fbn::kMostThreads) {
      return fbn::InvalidArgument("threads is ", threads, ": it must be from 1 to ",
                                  fbn::kMostThreads);
    }
    *pool = new fbn::ThreadPool(threads);
    return Status();
  });
}

void fbn_thread_pool_destroy(fbn_thread_pool* pool) { delete static_cast<fbn::ThreadPool*>(pool); }

fbn_private_traits fbn_private_traits_of(const char* backend) {
  return fbn::TraitsOf(FindName(fbn::kBackendNames, backend));
}

fbn_private_needs fbn_private_backward_needs(const char* backend, const char* activation,
                                             bool training, bool has_side_input,
                                             bool add_after_activation, bool pools) {
  fbn::Problem p{};
  p.pooling.window = pools ? 2 : 0;
  p.activation = FindName(fbn::kActivationNames, activation);
  p.training = training;
  p.has_side_input = has_side_input;
  p.add_after_activation = add_after_activation;
  return p.activation < 0 ? fbn::Needs{} : fbn::BackwardNeeds(p, fbn_private_traits_of(backend));
}

fbn_status fbn_private_query_sizes(const fbn_problem* problem,
                                   const fbn_private_neighbours& neighbours, fbn_context* context,
                                   size_t* forward_workspace, size_t* backward_workspace,
                                   size_t* reserve) {
  return OnBackend(problem, neighbours, nullptr,
                   [&](const Backend& backend, const fbn::Problem& p) {
                     fbn::Sizes sizes;
                     FBN_TRY(QuerySizes(backend, p, context, &sizes));
                     if (forward_workspace) *forward_workspace = sizes.forward_workspace;
                     if (backward_workspace) *backward_workspace = sizes.backward_workspace;
                     if (reserve) *reserve = sizes.reserve;
                     return Status();
                   });
}

fbn_status fbn_private_forward(const fbn_problem* problem, const fbn_private_neighbours& neighbours,
                               const fbn_forward_args* args, const fbn_private_buffers& buffers,
                               const fbn_execution* execution) {
  return fbn::Run("forward", problem, neighbours, args, buffers, execution, fbn::Forward);
}

fbn_status fbn_private_replay(const fbn_problem* problem, const fbn_private_neighbours& neighbours,
                              const fbn_forward_args* args, const fbn_private_buffers& buffers,
                              const fbn_execution* execution) {
  return fbn::Run("replay", problem, neighbours, args, buffers, execution, fbn::Replay);
}

fbn_status fbn_private_squeeze(const fbn_problem* problem, const fbn_private_neighbours& neighbours,
                               const fbn_forward_args* args, const fbn_private_buffers& buffers,
                               const fbn_execution* execution) {
  return fbn::Run("squeeze", problem, neighbours, args, buffers, execution, fbn::Squeeze);
}

fbn_status fbn_private_gate_gradient(const fbn_problem* problem,
                                     const fbn_private_neighbours& neighbours,
                                     const fbn_backward_args* args,
                                     const fbn_private_buffers& buffers,
                                     const fbn_execution* execution) {
  return fbn::Run("gate gradient", problem, neighbours, args, buffers, execution,
                  fbn::GateGradient);
}

fbn_status fbn_private_backward(const fbn_problem* problem,
                                const fbn_private_neighbours& neighbours,
                                const fbn_backward_args* args, const fbn_private_buffers& buffers,
                                const fbn_execution* execution) {
  return fbn::Run("backward", problem, neighbours, args, buffers, execution, fbn::Backward);
}

fbn_status fbn_private_gradient_sums(const fbn_problem* problem,
                                     const fbn_private_neighbours& neighbours,
                                     const fbn_backward_args* args,
                                     const fbn_private_buffers& buffers, double* sums,
                                     const fbn_execution* execution) {
  return fbn::Run(
      "gradient sums", problem, neighbours, args, buffers, execution,
      [&](const Backend& backend, const fbn::Problem& p, const fbn::BackwardArgs& given,
          const fbn_execution& on) { return ComputeGradientSums(backend, p, given, sums, on); });
}

int32_t fbn_private_driver_takes_ptx() { return fbn::DriverTakesPtx(); }
