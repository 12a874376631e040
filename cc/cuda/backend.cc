#include "cc/cuda/backend.h"

#include <type_traits>

#include "cc/core/channel.h"
#include "cc/core/groups.h"
#include "cc/core/pooling.h"
#include "cc/core/samples.h"
#include "cc/cuda/device.h"
#include "cc/cuda/ring/launch.h"
#include "cc/cuda/two_pass/launch.h"

// Only their names are needed here.
struct __half;         // NOLINT(bugprone-reserved-identifier)
struct __nv_bfloat16;  // NOLINT(bugprone-reserved-identifier)

namespace fbn::cuda {
namespace {

// The kernels take a group norm as so many problems of one sample.
int64_t SamplesOf(const Problem& p) { return IsGrouped(p) ? p.grouping.samples : 1; }
Problem SampleOf(const Problem& p) { return IsGrouped(p) ? SampleOfGroups(p) : p; }

template <class... Pointers>
uintptr_t Alignment(Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...);
}

// Calls function(a null pointer to the element type).
template <class Function>
cudaError_t WithElement(int dtype, const Function& function) {
  switch (DtypeOf(dtype)) {
    case FBN_FLOAT32:
      return function(static_cast<float*>(nullptr));
    case FBN_FLOAT16:
      return function(static_cast<__half*>(nullptr));
    case FBN_BFLOAT16:
      return function(static_cast<__nv_bfloat16*>(nullptr));
    case FBN_FLOAT64:
      return function(static_cast<double*>(nullptr));
  }
  return cudaErrorInvalidValue;
}

// The launches of one call.
template <class Args>
class Call {
  static constexpr bool kBackward = kIsBackward<Args>;

 public:
  Call(const Problem& p, const Args& args, const Execution& on)
      : p_(SampleOf(p)),
        samples_(SamplesOf(p)),
        is_empty_(Elements(p) == 0),
        args_(args),
        stream_(static_cast<cudaStream_t>(on.stream)),
        workspace_(p_, samples_, on.workspace) {
    if constexpr (kBackward) {
      alignment_ = Alignment(args.x, args.side_input, args.dy, args.dx, args.dz);
    } else {
      alignment_ = Alignment(args.x, args.side_input, args.y);
    }
    if (Pools(p)) alignment_ |= Alignment(args.reserve, args.unpooled, args.dunpooled);
  }

  // Reduces, and writes what is per channel. Both may be null.
  Status SumsOnly(const double* replica_table, double* totals) {
    FBN_TRY(CurrentDevice(false, &device_));
    return Sums(replica_table, totals);
  }

  Status SumSamples() {
    FBN_TRY(CurrentDevice(false, &device_));
    int parts = 0;
    if (!is_empty_) {
      const Tiling tiling = PlanSampleSums(p_, alignment_, device_);
      parts = tiling.parts;
      FBN_TRY(LaunchTwoPass([&](auto path) {
        return path.SumSamples(p_, args_, tiling, workspace_.partials, queue());
      }));
    }
    return FromCuda(MergeSamples(p_, args_, parts, workspace_.partials, stream_),
                    "merging the samples' sums");
  }

  Status Whole(bool needs_sums, const double* replica_table, const fbn_blend& blend) {
    const bool may_join = p_.training && !replica_table && !Blends(blend) && !is_empty_;
    FBN_TRY(CurrentDevice(may_join && !p_.shares_device, &device_));
    if (device_.cooperates && !device_.cooperates_in_graphs)
      device_.cooperates = !IsCapturing(stream_);
    if (may_join) {
      bool ran = false;
      FBN_TRY(InOneKernel(&ran));
      if (ran) return {};
    }
    if (needs_sums) FBN_TRY(Sums(replica_table, nullptr));
    int64_t rows = 0;
    if (!is_empty_) FBN_TRY(SecondPass(&rows));
    return args_.dbias ? FinishBiasGradient(rows) : Status();
  }

 private:
  Queue queue() const { return {stream_, device_.launches_early}; }

  Status InOneKernel(bool* ran) const {
    if constexpr (kBackward) {
      if (AddsAfter(p_) && args_.dz) return {};
    }
    if (const auto plan = PlanRing(p_, kBackward, alignment_, device_))
      return LaunchWhole<Ring>(*plan, workspace_.partials, ran);
    const auto plan = PlanJoined(p_, samples_, kBackward, alignment_, device_);
    if (!plan) return {};
    FBN_TRY(LaunchWhole<Joined>(*plan, workspace_, ran));
    return *ran ? SumParametersOfGroups(plan->tiling.TableRows()) : Status();
  }

  template <template <class> class Kernel, class Plan, class Scratch>
  Status LaunchWhole(const Plan& plan, const Scratch& scratch, bool* ran) const {
    FBN_TRY(PrepareMask(plan.tiling));
    const cudaError_t error = WithElement(p_.dtype, [&](auto* element) {
      using T = std::remove_pointer_t<decltype(element)>;
      if constexpr (std::is_same_v<T, double>) {
        return cudaErrorNotSupported;
      } else {
        return Kernel<T>::Run(p_, args_, plan, scratch, queue());
      }
    });
    const Status status = FromCuda(error, "launching both passes");
    // Refused where this stream alone may use only some of the GPU.
    *ran = error != cudaErrorCooperativeLaunchTooLarge && error != cudaErrorNotSupported;
    return *ran ? status : Status();
  }

  template <class Function>
  Status LaunchTwoPass(const Function& function) const {
    const auto launch = [&](auto* element) {
      return function(TwoPass<std::remove_pointer_t<decltype(element)>>());
    };
    return FromCuda(WithElement(p_.dtype, launch), "launching a two-pass kernel");
  }

  Status Sums(const double* replica_table, double* totals) const {
    if (replica_table) return Finish(args_, {replica_table, args_.replicas, p_.channels}, totals);
    int64_t rows = 0;
    if constexpr (kBackward) {
      if (HasSamples(p_)) {
        return FromCuda(FinishGatedChannels(p_, args_, workspace_.coefficients, totals, queue()),
                        "merging the samples' sums");
      }
      FBN_TRY(AddParts(WinnersProblem(p_), WinnersArgs(p_, args_), &rows));
      if (p_.keeps_unpooled) FBN_TRY(AddParts(UnpooledProblem(p_), UnpooledArgs(args_), &rows));
    } else {
      FBN_TRY(AddParts(p_, args_, &rows));
    }
    if (!IsGrouped(p_)) return Finish(args_, {workspace_.partials, rows, p_.channels}, totals);
    if (samples_ > 0) {
      FBN_TRY(
          FromCuda(FinishGroups(p_, samples_, args_, rows, workspace_, queue()), "merging groups"));
    }
    return SumParametersOfGroups(rows);
  }

  // Sums into the workspace's table, after the `rows` that it has.
  Status AddParts(const Problem& p, const Args& args, int64_t* rows) const {
    if (Elements(p) == 0) return {};
    const Tiling tiling = PlanSums(p, samples_, kBackward, alignment_, device_);
    double* const free = workspace_.partials + *rows * 3 * p.channels;
    *rows += tiling.TableRows();
    return LaunchTwoPass(
        [&](auto path) { return path.Sums(p, samples_, args, tiling, free, queue()); });
  }

  Status Finish(const Args& args, const PartialTable<const double>& table, double* totals) const {
    return FromCuda(FinishChannels(p_, args, table, workspace_.coefficients, totals, queue()),
                    "merging partial sums");
  }

  Status SumParametersOfGroups([[maybe_unused]] int64_t rows) const {
    if constexpr (kBackward) {
      if (IsGrouped(p_) && (args_.dscale || args_.doffset)) {
        return FromCuda(SumParameters(p_, samples_, args_, rows, workspace_.partials, queue()),
                        "merging the samples' sums");
      }
    }
    return {};
  }

  // It is a plain sum, as doffset is.
  Status FinishBiasGradient(int64_t rows) const {
    Args args = args_;
    if constexpr (kBackward) args.dscale = nullptr, args.doffset = args.dbias;
    return Finish(args, {workspace_.partials, rows, p_.channels}, nullptr);
  }

  const void* Coefficients() const { return p_.training ? workspace_.coefficients : nullptr; }

  // `rows` becomes the number that the gradient of a bias has in the workspace's table.
  Status SecondPass(int64_t* rows) const {
    if (HasSamples(p_)) {
      const Tiling tiling = PlanGated(p_, alignment_, device_);
      return LaunchTwoPass(
          [&](auto path) { return path.Gated(p_, args_, tiling, Coefficients(), queue()); });
    }
    if (!Pools(p_)) return Elementwise(p_, args_, rows);
    if (!kBackward && p_.keeps_unpooled && !WindowsWriteUnpooled(p_)) {
      FBN_TRY(Elementwise(UnpooledProblem(p_), UnpooledArgs(args_), rows));
    }
    if (!kBackward && PooledRows(p_) == 0) return {};  // No window fits.
    const Tiling tiling = PlanPooled(p_, kBackward, alignment_, device_);
    *rows = tiling.TableRows();
    return LaunchTwoPass([&](auto path) {
      return path.Pooled(p_, args_, tiling, Coefficients(), workspace_.partials, queue());
    });
  }

  Status Elementwise(const Problem& p, const Args& args, int64_t* rows) const {
    const Tiling tiling = PlanElementwise(p, samples_, kBackward, alignment_, device_);
    *rows = tiling.TableRows();
    FBN_TRY(PrepareMask(tiling));
    return LaunchTwoPass([&](auto path) {
      return path.Elementwise(p, samples_, args, tiling, workspace_, queue());
    });
  }

  Status PrepareMask(const Tiling& tiling) const {
    if constexpr (!kBackward) {
      if (uint8_t* mask = MaskIn(p_, args_.reserve); mask && !tiling.fills_mask_bytes) {
        const size_t bytes = MaskBytes(p_);
        return FromCuda(samples_ == 1 ? cudaMemsetAsync(mask, 0, bytes, stream_)
                                      : cudaMemset2DAsync(mask, SampleReserveBytes(p_), 0, bytes,
                                                          samples_, stream_),
                        "clearing the mask");
      }
    }
    return {};
  }

  Problem p_;
  int64_t samples_;
  bool is_empty_;
  const Args& args_;
  cudaStream_t stream_;
  Workspace workspace_;
  uintptr_t alignment_;
  Device device_;
};

class CudaBackend final : public Backend {
 public:
  Status Available() const override { return CheckForDevices(); }
  std::string Description() const override { return DescribeDevices(); }

  Status QuerySizes(const Problem& p, fbn_context* /*context*/, Sizes* sizes) const override {
    const size_t bytes = Workspace(SampleOf(p), SamplesOf(p), nullptr).bytes;
    *sizes = {p.training || HasSamples(p) ? bytes : 0, bytes, WholeReserveBytes(p)};
    return {};
  }

  Status Forward(const Problem& p, const ForwardArgs& args, const Execution& on) const override {
    Call call(p, args, on);
    if (!args.y && !args.unpooled && Elements(p) > 0)
      return p.training ? call.SumsOnly(args.replica_moments, nullptr) : Status();
    return call.Whole(p.training, args.replica_moments, args.blend);
  }

  Status Backward(const Problem& p, const BackwardArgs& args, const Execution& on) const override {
    return Call(p, args, on).Whole(NeedsGradientSums(p, args), args.replica_sums, args.data_blend);
  }

  Status ComputeMoments(const Problem& p, const void* x, double* moments,
                        const Execution& on) const override {
    ForwardArgs args = FBN_FORWARD_ARGS_INIT;
    args.x = x;
    return Call(p, args, on).SumsOnly(nullptr, moments);
  }

  Status ComputeGradientSums(const Problem& p, const BackwardArgs& args, double* sums,
                             const Execution& on) const override {
    return Call(p, args, on).SumsOnly(nullptr, sums);
  }

  Status SumSamples(const Problem& p, const BackwardArgs& args,
                    const Execution& on) const override {
    return Call(p, args, on).SumSamples();
  }

  Status Convert(const VarianceConversion& conversion, void* stream) const override {
    return FromCuda(ConvertVariance(conversion, static_cast<cudaStream_t>(stream)),
                    "converting variances");
  }
};

}  // namespace

bool DriverTakesPtx() {
  int driver = 0;
  return cudaDriverGetVersion(&driver) == cudaSuccess && driver >= CUDART_VERSION;
}

const Backend& GetBackend() {
  static const Backend& backend = *new CudaBackend;
  return backend;
}

}  // namespace fbn::cuda
