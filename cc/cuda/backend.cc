#include "cc/cuda/backend.h"

#include <type_traits>

#include "cc/core/arena.h"
#include "cc/core/channel.h"
#include "cc/core/pooling.h"
#include "cc/core/samples.h"
#include "cc/core/workspace.h"
#include "cc/cuda/common/coefficients.h"
#include "cc/cuda/device.h"
#include "cc/cuda/ring/launch.h"
#include "cc/cuda/two_pass/launch.h"

// Only their names are needed here.
struct __half;         // NOLINT(bugprone-reserved-identifier)
struct __nv_bfloat16;  // NOLINT(bugprone-reserved-identifier)

namespace fbn::cuda {
namespace {

struct Workspace {
  Workspace(const Problem& p, void* base) {
    Arena arena(base);
    partials = arena.Take<double>(PartialValues(p, MostParts(p), MostParts(WinnersProblem(p))));
    coefficients = arena.Take<char>(kCoefficients * VectorBytes(p));
    bytes = arena.bytes();
  }

  double* partials;
  void* coefficients;
  size_t bytes;
};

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
  static constexpr bool kBackward = std::is_same_v<Args, BackwardArgs>;

 public:
  Call(const Problem& p, const Args& args, const Execution& on)
      : p_(p),
        args_(args),
        stream_(static_cast<cudaStream_t>(on.stream)),
        workspace_(p, on.workspace) {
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
    if (Elements(p_) > 0) {
      const Tiling tiling = PlanSampleSums(p_, alignment_, device_);
      parts = tiling.parts;
      FBN_TRY(LaunchTwoPass([&](auto path) {
        return path.SumSamples(p_, args_, tiling, workspace_.partials, device_.launches_early,
                               stream_);
      }));
    }
    return FromCuda(MergeSamples(p_, args_, parts, workspace_.partials, stream_),
                    "merging the samples' sums");
  }

  Status Whole(bool needs_sums, const double* replica_table, const fbn_blend& blend) {
    bool wants_ring = p_.training && !p_.shares_device && !replica_table && !Blends(blend);
    if constexpr (kBackward) wants_ring &= !(AddsAfter(p_) && args_.dz);
    FBN_TRY(CurrentDevice(wants_ring, &device_));
    if (device_.runs_ring && !device_.captures_ring) device_.runs_ring = !IsCapturing(stream_);
    if (Elements(p_) > 0) {
      if (const auto plan = PlanRing(p_, kBackward, alignment_, device_)) {
        FBN_TRY(PrepareMask(plan->tiling));
        const cudaError_t error = LaunchRing(*plan);
        // Refused where this stream alone may use only some of the GPU.
        const Status status = FromCuda(error, "launching the ring kernel");
        if (error != cudaErrorCooperativeLaunchTooLarge && error != cudaErrorNotSupported)
          return status;
      }
      const bool is_plain = !replica_table && !Blends(blend);
      if (const auto tiling =
              is_plain ? PlanWholeChannels(p_, alignment_, device_) : std::nullopt) {
        FBN_TRY(PrepareMask(*tiling));
        return LaunchTwoPass([&](auto path) {
          return path.WholeChannels(p_, args_, *tiling, device_.launches_early, stream_);
        });
      }
    }
    if (needs_sums) FBN_TRY(Sums(replica_table, nullptr));
    int parts = 0;
    if (Elements(p_) > 0) FBN_TRY(SecondPass(&parts));
    return args_.dbias ? FinishBiasGradient(parts) : Status();
  }

 private:
  cudaError_t LaunchRing(const RingPlan& plan) const {
    return WithElement(p_.dtype, [&](auto* element) {
      using T = std::remove_pointer_t<decltype(element)>;
      if constexpr (std::is_same_v<T, double>) {
        return cudaErrorNotSupported;
      } else {
        return Ring<T>::Run(p_, args_, plan, workspace_.partials, stream_);
      }
    });
  }

  template <class Function>
  Status LaunchTwoPass(const Function& function) const {
    const auto launch = [&](auto* element) {
      return function(TwoPass<std::remove_pointer_t<decltype(element)>>());
    };
    return FromCuda(WithElement(p_.dtype, launch), "launching a two-pass kernel");
  }

  Status Sums(const double* replica_table, double* totals) const {
    PartialTable<const double> table{replica_table, args_.replicas, p_.channels};
    if (!replica_table) {
      table = {workspace_.partials, 0, p_.channels};
      if constexpr (kBackward) {
        if (HasSamples(p_)) {
          return FromCuda(FinishGatedChannels(p_, args_, workspace_.coefficients, totals, stream_),
                          "merging the samples' sums");
        }
        FBN_TRY(AddParts(WinnersProblem(p_), WinnersArgs(p_, args_), &table.parts));
        if (p_.keeps_unpooled)
          FBN_TRY(AddParts(UnpooledProblem(p_), UnpooledArgs(args_), &table.parts));
      } else {
        FBN_TRY(AddParts(p_, args_, &table.parts));
      }
    }
    return Finish(args_, table, totals);
  }

  // Sums into the workspace's table, after the `parts` that it has.
  Status AddParts(const Problem& p, const Args& args, int64_t* parts) const {
    if (Elements(p) == 0) return {};
    const Tiling tiling = PlanSums(p, alignment_, device_);
    double* const free = workspace_.partials + *parts * 3 * p.channels;
    *parts += tiling.parts;
    return LaunchTwoPass([&](auto path) { return path.Sums(p, args, tiling, free, stream_); });
  }

  Status Finish(const Args& args, const PartialTable<const double>& table, double* totals) const {
    return FromCuda(FinishChannels(p_, args, table, workspace_.coefficients, totals, stream_),
                    "merging partial sums");
  }

  // It is a plain sum, as doffset is.
  Status FinishBiasGradient(int parts) const {
    Args args = args_;
    if constexpr (kBackward) args.dscale = nullptr, args.doffset = args.dbias;
    return Finish(args, {workspace_.partials, parts, p_.channels}, nullptr);
  }

  const void* Coefficients() const { return p_.training ? workspace_.coefficients : nullptr; }

  // `parts` becomes the number that it ran in.
  Status SecondPass(int* parts) const {
    if (HasSamples(p_)) {
      const Tiling tiling = PlanGated(p_, alignment_, device_);
      return LaunchTwoPass([&](auto path) {
        return path.Gated(p_, args_, tiling, Coefficients(), device_.launches_early, stream_);
      });
    }
    if (!Pools(p_)) return Elementwise(p_, args_, parts);
    if (!kBackward && p_.keeps_unpooled && !WindowsWriteUnpooled(p_)) {
      FBN_TRY(Elementwise(UnpooledProblem(p_), UnpooledArgs(args_), parts));
    }
    if (!kBackward && PooledRows(p_) == 0) return {};  // No window fits.
    const Tiling tiling = PlanPooled(p_, kBackward, alignment_, device_);
    *parts = tiling.parts;
    return LaunchTwoPass([&](auto path) {
      return path.Pooled(p_, args_, tiling, Coefficients(), workspace_.partials,
                         device_.launches_early, stream_);
    });
  }

  Status Elementwise(const Problem& p, const Args& args, int* parts) const {
    const Tiling tiling = PlanElementwise(p, kBackward, alignment_, device_);
    *parts = tiling.parts;
    FBN_TRY(PrepareMask(tiling));
    return LaunchTwoPass([&](auto path) {
      return path.Elementwise(p, args, tiling, Coefficients(), workspace_.partials,
                              device_.launches_early, stream_);
    });
  }

  Status PrepareMask(const Tiling& tiling) const {
    if constexpr (!kBackward) {
      if (uint8_t* mask = MaskIn(p_, args_.reserve); mask && !tiling.fills_mask_bytes) {
        return FromCuda(cudaMemsetAsync(mask, 0, MaskBytes(p_), stream_), "clearing the mask");
      }
    }
    return {};
  }

  const Problem& p_;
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
    const size_t bytes = Workspace(p, nullptr).bytes;
    *sizes = {p.training || HasSamples(p) ? bytes : 0, bytes, ReserveBytes(p)};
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
