// What an fbn_context holds for cuDNN.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "cc/cudnn/engine.h"

namespace fbn::cudnn {

struct Engines {
  EnginePointer plain;
  EnginePointer fast;  // The Ex calls, or the graph API where it is faster. May be null.
};

class Context {
 public:
  static constexpr size_t kMostCachedShapes = 256;

  // A handle that no other thread has, until the last copy goes.
  using Lease = std::shared_ptr<void>;

  explicit Context(const Library& library) : library_(library) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // `device` is the calling thread's current GPU.
  Status LeaseHandle(int device, Lease* lease);
  Status FindEngines(int device, const Problem& p, Engines* engines);

 private:
  using Key = std::array<int64_t, 10>;

  const Library& library_;
  std::mutex mutex_;
  std::map<int, std::vector<Handle>> idle_handles_;
  std::map<Key, Engines> cache_;
  std::deque<Key> oldest_first_;
};

}  // namespace fbn::cudnn
