#include "cc/cpu/backend.h"

#include "cc/core/environment.h"
#include "cc/cpu/call.h"
#include "cc/cpu/grouped_call.h"

namespace fbn::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Target& target, Status available = {})
      : target_(target), available_(std::move(available)) {}

  Status Available() const override { return available_; }
  std::string Description() const override { return std::string(target_.name); }

  Status QuerySizes(const Problem& p, fbn_context* /*context*/, Sizes* sizes) const override {
    return RunWhole(p, {}, [&](const auto& call) {
      *sizes = {call.workspace_bytes(), call.workspace_bytes(), WholeReserveBytes(p)};
    });
  }

  Status Forward(const Problem& p, const ForwardArgs& args, const Execution& on) const override {
    return RunWhole(p, on, [&](const auto& call) { call.Forward(args); });
  }

  Status Backward(const Problem& p, const BackwardArgs& args, const Execution& on) const override {
    return RunWhole(p, on, [&](const auto& call) { call.Backward(args); });
  }

  Status ComputeMoments(const Problem& p, const void* x, double* moments,
                        const Execution& on) const override {
    return Run(p, on, [&](const auto& call) { call.Moments(x, {moments, 1, p.channels}); });
  }

  Status ComputeGradientSums(const Problem& p, const BackwardArgs& args, double* sums,
                             const Execution& on) const override {
    return Run(p, on, [&](const auto& call) { call.Sums(args, sums); });
  }

  Status SumSamples(const Problem& p, const BackwardArgs& args,
                    const Execution& on) const override {
    return Run(p, on, [&](const auto& call) { call.SumSamples(args); });
  }

  Status Convert(const VarianceConversion& conversion, void* /*stream*/) const override {
    for (int64_t i = 0; i < conversion.count; ++i) conversion(i);
    return {};
  }

 private:
  template <template <class> class AnyCall = Call, class Function>
  Status Run(const Problem& p, const Execution& on, const Function& function) const {
    WithReal(p.dtype, [&](auto real) { function(AnyCall<decltype(real)>(target_, p, on)); });
    return {};
  }

  // For the calls that a group norm has too.
  template <class Function>
  Status RunWhole(const Problem& p, const Execution& on, const Function& function) const {
    return IsGrouped(p) ? Run<GroupedCall>(p, on, function) : Run(p, on, function);
  }

  Target target_;
  Status available_;
};

CpuBackend ChooseTarget() {
  const std::vector<Target> targets = SupportedTargets();
  const std::string_view wanted = Environment("FUSED_BN_CPU_TARGET");
  std::string names;
  for (const Target& target : targets) {
    if (wanted.empty() || wanted == target.name) return CpuBackend(target);
    names += Concat(" ", target.name);
  }
  return CpuBackend(targets[0], Unsupported("FUSED_BN_CPU_TARGET is '", wanted,
                                            "': unset it, or use one of", names));
}

}  // namespace

const Backend& GetBackend() {
  // Never destroyed: other threads may still call while the process exits.
  static const Backend& backend = *new CpuBackend(ChooseTarget());
  return backend;
}

std::unique_ptr<Backend> MakeBackend(const Target& target) {
  return std::make_unique<CpuBackend>(target);
}

}  // namespace fbn::cpu
