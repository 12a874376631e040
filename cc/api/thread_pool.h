#pragma once

#include <deque>
#include <thread>
#include <vector>

#include "cc/api/pool_adapter.h"

namespace fbn {

// The pool behind fbn_thread_pool_create.
class ThreadPool : public PoolAdapter {
 public:
  explicit ThreadPool(int32_t thread_count);
  ~ThreadPool() { Stop(); }

 private:
  void Serve();
  void Stop();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace fbn
