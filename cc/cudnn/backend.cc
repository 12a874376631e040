#include "cc/cudnn/backend.h"

#include <algorithm>

#include "cc/cudnn/call.h"
#include "cc/cudnn/traits.h"

namespace fbn::cudnn {
namespace {

class CudnnBackend final : public Backend {
 public:
  CudnnBackend(const Platform& platform, const Library& library, Status opened)
      : platform_(platform), library_(library), opened_(std::move(opened)) {}

  Status Available() const override {
    FBN_TRY(opened_);
    if (const Status device = platform_.native.Available(); !device.ok()) {
      return Unsupported("found ", library_.Describe(), "; but ", device.message());
    }
    return {};
  }

  Status Accepts(const Problem& p) const override {
    const auto name = [&] {
      return "cuDNN " + ToString(library_.cap ? library_.cap : library_.version);
    };
    if (p.deterministic) return Unsupported("cuDNN does not promise repeatable results");
    if (Elements(p) > kMostElements) {
      return Unsupported("x has ", Elements(p), " elements, and cuDNN takes at most ",
                         kMostElements);
    }
    if (p.dtype == FBN_BFLOAT16 && !library_.features.bfloat16)
      return Unsupported(name(), " has no bfloat16");
    // In float, so that a float 1e-5, which is a little less, passes.
    if (static_cast<float>(p.epsilon) < static_cast<float>(MinEpsilon())) {
      return Unsupported("epsilon is ", p.epsilon, ", and ", name(), " needs at least ",
                         MinEpsilon());
    }
    if (p.training && ValuesPerChannel(p) == 1 && p.epsilon == 0) {
      return Unsupported("cuDNN divides 0 by 0 for one value per channel with epsilon 0");
    }
    return {};
  }

  std::string Description() const override { return library_.Describe(); }
  double MinEpsilon() const override { return library_.features.min_epsilon; }
  BackendTraits traits() const override { return kTraits; }

  Status QuerySizes(const Problem& p, fbn_context* context, Sizes* sizes) const override {
    if (Elements(p) == 0) {
      FBN_TRY(platform_.native.QuerySizes(p, nullptr, sizes));
      sizes->reserve = 0;
      return {};
    }
    Setting setting;
    FBN_TRY(Find(p, context, &setting));
    const Engines& engines = setting.engines;
    *sizes = {Workspace(p, engines, setting.native_bytes, false, nullptr).bytes,
              Workspace(p, engines, setting.native_bytes, true, nullptr).bytes,
              engines.fast ? engines.fast->sizes().reserve : 0};
    return {};
  }

  Status Forward(const Problem& p, const ForwardArgs& args, const Execution& on) const override {
    if (Elements(p) == 0) return platform_.native.Forward(p, WithoutReserve(args), on);
    return Run(p, on, false, [&](const Call& call) { return call.Forward(args); });
  }

  Status Backward(const Problem& p, const BackwardArgs& args, const Execution& on) const override {
    if (Elements(p) == 0) return platform_.native.Backward(p, WithoutReserve(args), on);
    return Run(p, on, true, [&](const Call& call) { return call.Backward(args); });
  }

  Status Convert(const VarianceConversion& conversion, void* stream) const override {
    return platform_.native.Convert(conversion, stream);
  }

 private:
  struct Setting {
    Context* context = nullptr;
    int device = 0;
    Engines engines;
    size_t native_bytes = 0;
  };

  // For an empty batch, which cuDNN rejects and which needs no arithmetic.
  template <class Args>
  static Args WithoutReserve(Args args) {
    args.reserve = nullptr;
    return args;
  }

  Status Find(const Problem& p, fbn_context* context, Setting* setting) const {
    if (!context)
      return InvalidArgument("context is NULL, but cudnn needs one: see fbn_context_create");
    std::call_once(context->created, [&] { context->state = std::make_shared<Context>(library_); });
    setting->context = static_cast<Context*>(context->state.get());
    Sizes native;
    FBN_TRY(platform_.native.QuerySizes(p, nullptr, &native));
    setting->native_bytes = native.backward_workspace;
    FBN_TRY(platform_.current_device(&setting->device));
    return setting->context->FindEngines(setting->device, p, &setting->engines);
  }

  template <class Function>
  Status Run(const Problem& p, const Execution& on, bool backward, const Function& function) const {
    Setting setting;
    Context::Lease handle;
    FBN_TRY(Find(p, on.context, &setting));
    FBN_TRY(setting.context->LeaseHandle(setting.device, &handle));
    FBN_TRY(
        library_.Check(library_.call.set_stream(handle.get(), on.stream), "setting the stream"));
    return function(Call{
        platform_, p, setting.engines, handle.get(), std::max(p.epsilon, MinEpsilon()), on.stream,
        Workspace(p, setting.engines, setting.native_bytes, backward, on.workspace)});
  }

  Platform platform_;
  Library library_;
  Status opened_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(const Platform& platform, const Library& library,
                                     Status opened) {
  return std::make_unique<CudnnBackend>(platform, library, std::move(opened));
}

}  // namespace fbn::cudnn
