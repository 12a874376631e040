#include "cc/cudnn/context.h"

namespace fbn::cudnn {
namespace {

// Measured on an H100 against the Ex calls: 7% faster at 205 MB, 9% at 51 MB, 8% slower at 6 MB.
// With ReLU, only the Ex calls fuse.
bool GraphIsFaster(const Library& library, const Problem& p) {
  constexpr size_t kLeastBytes = size_t{48} << 20;
  return library.features.graph && p.training && p.inner == 1 && p.dtype == FBN_FLOAT16 &&
         p.activation != FBN_ACTIVATION_RELU && TensorBytes(p) >= kLeastBytes;
}

}  // namespace

Context::~Context() {
  cache_.clear();  // Plans refer to handles.
  for (const auto& [device, handles] : idle_handles_) {
    for (Handle handle : handles) library_.call.destroy(handle);
  }
}

Status Context::LeaseHandle(int device, Lease* lease) {
  Handle handle = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (std::vector<Handle>& idle = idle_handles_[device]; !idle.empty()) {
      handle = idle.back();
      idle.pop_back();
    }
  }
  if (!handle) FBN_TRY(library_.Check(library_.call.create(&handle), "creating a handle"));
  *lease = Lease(handle, [this, device](Handle returned) {
    const std::lock_guard lock(mutex_);
    idle_handles_[device].push_back(returned);
  });
  return {};
}

Status Context::FindEngines(int device, const Problem& p, Engines* engines) {
  const Key key = {device, p.outer,    p.channels,   p.inner,          p.dtype,
                   p.mode, p.training, p.activation, p.has_side_input, AddsAfter(p)};
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = cache_.find(key); found != cache_.end()) {
      *engines = found->second;
      return {};
    }
  }
  Lease handle;
  FBN_TRY(LeaseHandle(device, &handle));
  FBN_TRY(library_.uses_graph ? MakeGraphEngine(library_, handle.get(), p, &engines->plain)
                              : MakePlainEngine(library_, p, &engines->plain));
  Status fast = Unsupported("the graph API is slower");
  if (GraphIsFaster(library_, p)) fast = MakeGraphEngine(library_, handle.get(), p, &engines->fast);
  if (!fast.ok()) fast = MakeExEngine(library_, handle.get(), p, &engines->fast);
  if (fast.code() != FBN_UNSUPPORTED) FBN_TRY(fast);
  const std::lock_guard lock(mutex_);
  if (cache_.emplace(key, *engines).second) oldest_first_.push_back(key);
  if (cache_.size() > kMostCachedShapes) {
    cache_.erase(oldest_first_.front());
    oldest_first_.pop_front();
  }
  return {};
}

}  // namespace fbn::cudnn
