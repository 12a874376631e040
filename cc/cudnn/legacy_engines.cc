// The calls that cuDNN 9 deprecates.
#include <algorithm>

#include "cc/cudnn/engine.h"
#include "cc/cudnn/traits.h"

namespace fbn::cudnn {
namespace {

using Owned = std::unique_ptr<void, int (*)(Descriptor)>;

// Blending factors are float, or double for float64 data.
In Scalar(const Problem& p, bool one) {
  static constexpr std::array<float, 2> kFloats = {0, 1};
  static constexpr std::array<double, 2> kDoubles = {0, 1};
  return p.dtype == FBN_FLOAT64 ? static_cast<In>(&kDoubles[one]) : &kFloats[one];
}

int ModeOf(const Library& library, const Problem& p) {
  if (p.inner != 1) return kSpatial;  // In NCHW, persistent mode can overflow on finite input.
  if (p.mode == FBN_MODE_PER_ACTIVATION) return kPerActivation;
  const bool persistent =
      p.mode == FBN_MODE_PERSISTENT && library.features.persistent && p.training;
  return persistent ? kPersistent : kSpatial;
}

class PlainEngine : public Engine {
 public:
  PlainEngine(const Library& library, const Problem& p)
      : library_(library),
        call_(library.call),
        p_(p),
        mode_(ModeOf(library, p)),
        one_(Scalar(p, true)),
        zero_(Scalar(p, false)) {}

  Status Describe() {
    FBN_TRY(DescribeTensor(p_.outer, &tensor_));
    FBN_TRY(CreateTensor(&vector_));
    return library_.Check(call_.derive_vector(vector_.get(), tensor_.get(), mode_), "this mode");
  }

  bool takes_inv_variance() const override { return library_.interface.takes_inv_variance; }

  Status Training(Handle handle, const Buffers& b, double epsilon) const override {
    Descriptor t = tensor_.get();
    return library_.Check(
        call_.training(handle, mode_, one_, zero_, t, b.x, t, b.y, vector_.get(), b.scale, b.offset,
                       1, nullptr, nullptr, epsilon, b.mean, b.inv_variance),
        "training on this problem");
  }

  Status Inference(Handle handle, const Buffers& b, double epsilon) const override {
    // A multiple of 8 keeps each piece aligned.
    const int64_t batch = IsOneImage() ? p_.outer : library_.features.most_inference_batch / 8 * 8;
    for (int64_t first = 0; first < p_.outer; first += batch) {
      Owned piece{nullptr, nullptr};
      if (batch < p_.outer) FBN_TRY(DescribeTensor(std::min(batch, p_.outer - first), &piece));
      Descriptor t = piece ? piece.get() : tensor_.get();
      const size_t skipped = TensorBytes(p_) / p_.outer * first;
      FBN_TRY(library_.Check(
          call_.inference(handle, mode_, one_, zero_, t, static_cast<const char*>(b.x) + skipped, t,
                          static_cast<char*>(b.y) + skipped, vector_.get(), b.scale, b.offset,
                          b.mean, takes_inv_variance() ? b.inv_variance : b.variance, epsilon),
          "inference on this problem"));
    }
    return {};
  }

  Status Backward(Handle handle, const Buffers& b, double epsilon) const override {
    Descriptor t = tensor_.get();
    const auto run = [&](auto function, auto... blends) {
      return library_.Check(
          function(handle, mode_, blends..., t, b.x, t, b.dy, t, b.dx, vector_.get(), b.scale,
                   b.dscale, b.doffset, epsilon, b.mean, b.inv_variance),
          "backward on this problem");
    };
    if (!library_.interface.one_blend_pair) return run(call_.backward, one_, zero_, one_, zero_);
    return run(reinterpret_cast<BackwardWithOnePair>(reinterpret_cast<void (*)()>(call_.backward)),
               one_, zero_);
  }

 protected:
  const Library& library_;
  const Functions& call_;
  Problem p_;
  int mode_;
  In one_;
  In zero_;
  Owned tensor_{nullptr, nullptr};
  Owned vector_{nullptr, nullptr};

 private:
  // Channels last is described as one tall image, which no batch limit touches.
  bool IsOneImage() const { return p_.inner == 1 && mode_ != kPerActivation; }

  Status CreateTensor(Owned* owned) const {
    Descriptor created = nullptr;
    FBN_TRY(library_.Check(call_.create_tensor(&created), "creating a descriptor"));
    *owned = Owned(created, call_.destroy_tensor);
    return {};
  }

  Status DescribeTensor(int64_t outer, Owned* owned) const {
    FBN_TRY(CreateTensor(owned));
    const auto n = static_cast<int>(IsOneImage() ? 1 : outer);
    const auto h = static_cast<int>(IsOneImage() ? outer : p_.inner);
    return library_.Check(
        call_.set_tensor(owned->get(), IsOneImage() ? kNhwc : kNchw, DataTypeOf(p_.dtype), n,
                         static_cast<int>(p_.channels), h, 1),
        "this shape and dtype");
  }
};

class ExEngine final : public PlainEngine {
 public:
  using PlainEngine::PlainEngine;

  Status Prepare(Handle handle) {
    FBN_TRY(Describe());
    if (fuses()) {
      Descriptor created = nullptr;
      FBN_TRY(library_.Check(call_.create_activation(&created), "creating a descriptor"));
      relu_ = Owned(created, call_.destroy_activation);
      FBN_TRY(library_.Check(call_.set_activation(created, kRelu, kPropagateNan, 0), "ReLU"));
    }
    Descriptor t = tensor_.get();
    Descriptor v = vector_.get();
    for (const int status : {
             call_.training_ex_workspace(handle, mode_, Ops(), t, Side(), t, v, relu_.get(),
                                         &sizes_.forward_workspace),
             call_.backward_ex_workspace(handle, mode_, Ops(), t, t, t, Side(), t, v, relu_.get(),
                                         &sizes_.backward_workspace),
             call_.ex_reserve(handle, mode_, Ops(), relu_.get(), t, &sizes_.reserve),
         }) {
      FBN_TRY(library_.Check(status, "sizing the Ex calls"));
    }
    return {};
  }

  bool fuses() const override { return BackwardNeeds(p_, kTraits).y; }

  Status Training(Handle handle, const Buffers& b, double epsilon) const override {
    Descriptor t = tensor_.get();
    return library_.Check(
        call_.training_ex(handle, mode_, Ops(), one_, zero_, t, b.x, Side(),
                          Side() ? b.side_input : nullptr, t, b.y, vector_.get(), b.scale, b.offset,
                          1, nullptr, nullptr, epsilon, b.mean, b.inv_variance, relu_.get(),
                          b.workspace, sizes_.forward_workspace, b.reserve, sizes_.reserve),
        "Ex training on this problem");
  }

  Status Backward(Handle handle, const Buffers& b, double epsilon) const override {
    Descriptor t = tensor_.get();
    return library_.Check(
        call_.backward_ex(handle, mode_, Ops(), one_, zero_, one_, zero_, t, b.x,
                          fuses() ? t : nullptr, fuses() ? b.y : nullptr, t, b.dy, Side(),
                          Side() ? b.dz : nullptr, t, b.dx, vector_.get(), b.scale, b.offset,
                          b.dscale, b.doffset, epsilon, b.mean, b.inv_variance, relu_.get(),
                          b.workspace, sizes_.backward_workspace, b.reserve, sizes_.reserve),
        "Ex backward on this problem");
  }

 private:
  int Ops() const {
    if (!fuses()) return kOpsPlain;
    return p_.has_side_input ? kOpsAddActivation : kOpsActivation;
  }
  Descriptor Side() const { return Ops() == kOpsAddActivation ? tensor_.get() : nullptr; }

  Owned relu_{nullptr, nullptr};
};

}  // namespace

Status MakePlainEngine(const Library& library, const Problem& p, EnginePointer* engine) {
  auto made = std::make_shared<PlainEngine>(library, p);
  FBN_TRY(made->Describe());
  *engine = std::move(made);
  return {};
}

Status MakeExEngine(const Library& library, Handle handle, const Problem& p,
                    EnginePointer* engine) {
  // The size queries cannot decide this: they succeed for calls that fail.
  const Features& has = library.features;
  const bool adds = AddsBefore(p) && p.activation == FBN_ACTIVATION_RELU;
  const bool dtype_fits = p.dtype == FBN_FLOAT16 || (has.ex_any_dtype && p.dtype != FBN_FLOAT64);
  const bool channels_fit = p.channels % 4 == 0 || (has.ex_any_channels && !adds);
  if (!has.ex || ModeOf(library, p) != kPersistent || !dtype_fits || !channels_fit) {
    return Unsupported("the Ex calls do not take this problem");
  }
  auto made = std::make_shared<ExEngine>(library, p);
  FBN_TRY(made->Prepare(handle));
  *engine = std::move(made);
  return {};
}

}  // namespace fbn::cudnn
