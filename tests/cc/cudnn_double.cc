#include "tests/cc/cudnn_double.h"

#include <array>
#include <cmath>
#include <cstring>
#include <mutex>
#include <set>
#include <vector>

#include "tests/cc/trial.h"

namespace fbn::test {
namespace {

using namespace cudnn;

constexpr size_t kScratchBytes = 100;
constexpr char kReserveMark = 'R';

struct Object {
  int format = 0, type = 0, n = 0, c = 0, h = 0;  // Of a tensor.
  std::atomic<bool> busy = false;                 // Of a handle.
};

std::mutex objects_mutex;
std::set<In> objects;

int Version() { return CudnnDouble().version; }
int NotSupported() { return Version() >= 90000 ? 3000 : 9; }

int Misuse(bool unsupported = false) {
  ++CudnnDouble().misuses;
  if (unsupported) return NotSupported();
  return Version() >= 90000 ? 2000 : 3;
}

Object* Find(In pointer) {
  const std::lock_guard lock(objects_mutex);
  return objects.count(pointer) ? static_cast<Object*>(const_cast<Out>(pointer)) : nullptr;
}

int Create(void** created) {
  const std::lock_guard lock(objects_mutex);
  objects.insert(*created = new Object);
  ++CudnnDouble().live_objects;
  return 0;
}

int Destroy(void* object) {
  const std::lock_guard lock(objects_mutex);
  objects.erase(object);
  delete static_cast<Object*>(object);
  --CudnnDouble().live_objects;
  return 0;
}

int SetTensor(Descriptor descriptor, int format, int type, int n, int c, int h, int w) {
  if (n < 1 || c < 1 || h < 1 || w < 1 || (type == kBfloat16 && Version() < 80100)) return Misuse();
  Object& t = *Find(descriptor);
  t.format = format, t.type = type, t.n = n, t.c = c, t.h = h * w;
  return 0;
}

// One call on one tensor, with alpha 1 and beta 0.
class Work {
 public:
  Work(Handle handle, int mode, Descriptor tensor, double epsilon)
      : handle_(Find(handle)), t_(Find(tensor)) {
    const bool shared = handle_->busy.exchange(true);
    const bool valid = t_ && !shared && epsilon >= (Version() < 70500 ? 1e-5 : 0) &&
                       (mode != kPersistent || Version() >= 70000);
    status = valid ? 0 : Misuse();
    if (!valid) return;
    // It can overflow, and nothing reports that.
    if (mode == kPersistent && t_->format == kNchw) status = Misuse();
    dtype_ = std::array{FBN_FLOAT32, FBN_FLOAT64, FBN_FLOAT16, FBN_BFLOAT16}[std::min(t_->type, 3)];
    real_ = dtype_ == FBN_FLOAT64 ? dtype_ : FBN_FLOAT32;
  }
  ~Work() { handle_->busy = false; }

  void Training(int ops, In x, In z, Out y, In scale, In offset, double epsilon, Out mean,
                Out inv) const {
    for (int c = 0; c < t_->c; ++c) {
      double sum = 0, squares = 0;
      Each(c, [&](int64_t i) { sum += At(x, i); });
      Each(c, [&](int64_t i) { squares += std::pow(At(x, i) - sum / Count(), 2); });
      SetElement(real_, mean, c, sum / Count());
      SetElement(real_, inv, c, 1 / std::sqrt(squares / Count() + epsilon));
      Each(c, [&](int64_t i) {
        const double v = (At(x, i) - sum / Count()) * Of(inv, c) * Of(scale, c) + Of(offset, c) +
                         (ops == kOpsAddActivation ? At(z, i) : 0);
        SetElement(dtype_, y, i, ops != kOpsPlain && v < 0 ? 0 : v);
      });
    }
  }

  int Inference(In x, Out y, In scale, In offset, In mean, In variance, double epsilon) const {
    if (t_->n > (Version() < 50110 ? 1024 : 65535)) return Misuse(true);
    if (!IsAligned(x, 16) || !IsAligned(y, 16)) return Misuse();
    for (int c = 0; c < t_->c; ++c) {
      const double inv =
          Version() < 50000 ? Of(variance, c) : 1 / std::sqrt(Of(variance, c) + epsilon);
      Each(c, [&](int64_t i) {
        SetElement(dtype_, y, i, (At(x, i) - Of(mean, c)) * inv * Of(scale, c) + Of(offset, c));
      });
    }
    return 0;
  }

  void Backward(In x, In relu_output, In dy, Out dz, Out dx, In scale, Out dscale, Out doffset,
                In mean, In inv) const {
    for (int c = 0; c < t_->c; ++c) {
      const auto g = [&](int64_t i) {
        return relu_output && At(relu_output, i) <= 0 ? 0 : At(dy, i);
      };
      const auto unit = [&](int64_t i) { return (At(x, i) - Of(mean, c)) * Of(inv, c); };
      double sum = 0, products = 0;
      Each(c, [&](int64_t i) { sum += g(i), products += g(i) * unit(i); });
      Each(c, [&](int64_t i) {
        SetElement(dtype_, dx, i,
                   Of(scale, c) * Of(inv, c) * (g(i) - (sum + unit(i) * products) / Count()));
        if (dz) SetElement(dtype_, dz, i, g(i));
      });
      SetElement(real_, dscale, c, products);
      SetElement(real_, doffset, c, sum);
    }
  }

  int CheckEx(int mode, int ops, Out workspace, size_t workspace_bytes,
              size_t reserve_bytes) const {
    if (Version() < 70402 || workspace_bytes < kScratchBytes || reserve_bytes < kScratchBytes)
      return Misuse();
    const bool type_fits = t_->type == kHalf || (Version() >= 90000 && t_->type != kDouble);
    const bool channels_fit = t_->c % 4 == 0 || (Version() >= 80200 && ops != kOpsAddActivation);
    if (mode != kPersistent || t_->format != kNhwc || !type_fits || !channels_fit)
      return Misuse(true);
    if (CudnnDouble().refuses_ex_calls) return NotSupported();
    std::memset(workspace, 0, kScratchBytes);
    CudnnDouble().fused_calls += ops != kOpsPlain;
    return 0;
  }

  int status;

 private:
  double At(In tensor, int64_t i) const { return GetElement(dtype_, tensor, i); }
  double Of(In vector, int c) const { return GetElement(real_, vector, c); }
  double Count() const { return 1.0 * t_->n * t_->h; }

  template <class Function>
  void Each(int c, const Function& function) const {
    for (int64_t n = 0; n < t_->n; ++n) {
      for (int64_t h = 0; h < t_->h; ++h)
        function(t_->format == kNhwc ? (n * t_->h + h) * t_->c + c : (n * t_->c + c) * t_->h + h);
    }
  }

  Object* handle_;
  const Object* t_;
  int dtype_ = 0;
  int real_ = 0;
};

int BackwardOfEarlyV4(Handle handle, int mode, In, In, Descriptor t, In x, Descriptor, In dy,
                      Descriptor, Out dx, Descriptor, In scale, Out dscale, Out doffset,
                      double epsilon, In mean, In inv) {
  const Work work(handle, mode, t, epsilon);
  if (work.status == 0 && x == dx) return Misuse();
  if (work.status == 0)
    work.Backward(x, nullptr, dy, nullptr, dx, scale, dscale, doffset, mean, inv);
  return work.status;
}

void AddExCalls(Functions& f) {
  f.create_activation = Create;
  f.destroy_activation = Destroy;
  f.set_activation = [](Descriptor, int kind, int, double) {
    return kind == kRelu ? 0 : Misuse(true);
  };
  static constexpr auto kAnswer = [](size_t* bytes) { return *bytes = kScratchBytes, 0; };
  f.training_ex_workspace = [](Handle, int, int, Descriptor, Descriptor, Descriptor, Descriptor,
                               Descriptor, size_t* bytes) { return kAnswer(bytes); };
  f.backward_ex_workspace = [](Handle, int, int, Descriptor, Descriptor, Descriptor, Descriptor,
                               Descriptor, Descriptor, Descriptor,
                               size_t* bytes) { return kAnswer(bytes); };
  f.ex_reserve = [](Handle, int, int, Descriptor, Descriptor, size_t* bytes) {
    return kAnswer(bytes);
  };
  f.training_ex = [](Handle handle, int mode, int ops, In, In, Descriptor t, In x, Descriptor, In z,
                     Descriptor, Out y, Descriptor, In scale, In offset, double, Out, Out,
                     double epsilon, Out mean, Out inv, Descriptor, Out workspace,
                     size_t workspace_bytes, Out reserve, size_t reserve_bytes) {
    const Work work(handle, mode, t, epsilon);
    if (const int status = work.status
                               ? work.status
                               : work.CheckEx(mode, ops, workspace, workspace_bytes, reserve_bytes))
      return status;
    std::memset(reserve, kReserveMark, kScratchBytes);
    work.Training(ops, x, z, y, scale, offset, epsilon, mean, inv);
    return 0;
  };
  f.backward_ex = [](Handle handle, int mode, int ops, In, In, In, In, Descriptor t, In x,
                     Descriptor, In y, Descriptor, In dy, Descriptor, Out dz, Descriptor, Out dx,
                     Descriptor, In scale, In, Out dscale, Out doffset, double epsilon, In mean,
                     In inv, Descriptor, Out workspace, size_t workspace_bytes, Out reserve,
                     size_t reserve_bytes) {
    const Work work(handle, mode, t, epsilon);
    if (const int status = work.status
                               ? work.status
                               : work.CheckEx(mode, ops, workspace, workspace_bytes, reserve_bytes))
      return status;
    if (*static_cast<char*>(reserve) != kReserveMark) return Misuse();
    work.Backward(x, ops == kOpsPlain ? nullptr : y, dy, dz, dx, scale, dscale, doffset, mean, inv);
    return 0;
  };
}

}  // namespace

DoubleState& CudnnDouble() {
  static DoubleState state;
  return state;
}

Functions InstallCudnnDouble(int version) {
  DoubleState& state = CudnnDouble();
  state.version = version;
  state.refuses_ex_calls = false;
  state.misuses = state.fused_calls = 0;

  Functions f;
  f.create = f.create_tensor = Create;
  f.destroy = f.destroy_tensor = Destroy;
  f.set_stream = [](Handle, void*) { return 0; };
  f.set_tensor = SetTensor;
  f.derive_vector = [](Descriptor, Descriptor, int mode) {
    return mode == kPersistent && Version() < 70000 ? Misuse() : 0;
  };
  f.inference = [](Handle handle, int mode, In, In, Descriptor t, In x, Descriptor, Out y,
                   Descriptor, In scale, In offset, In mean, In variance, double epsilon) {
    const Work work(handle, mode, t, epsilon);
    return work.status ? work.status : work.Inference(x, y, scale, offset, mean, variance, epsilon);
  };
  f.training = [](Handle handle, int mode, In, In, Descriptor t, In x, Descriptor, Out y,
                  Descriptor, In scale, In offset, double, Out running_mean, Out, double epsilon,
                  Out mean, Out inv) {
    const Work work(handle, mode, t, epsilon);
    // Running statistics are not modelled: the back end must not depend on them.
    if (running_mean) return Misuse();
    if (work.status == 0)
      work.Training(kOpsPlain, x, nullptr, y, scale, offset, epsilon, mean, inv);
    return work.status;
  };
  f.backward = [](Handle handle, int mode, In alpha, In beta, In, In, auto... rest) {
    return BackwardOfEarlyV4(handle, mode, alpha, beta, rest...);
  };
  if (version < 40005)
    f.backward =
        reinterpret_cast<decltype(f.backward)>(reinterpret_cast<void (*)()>(&BackwardOfEarlyV4));
  AddExCalls(f);  // To every version, so that using them too early is a misuse and no crash.
  return f;
}

}  // namespace fbn::test
