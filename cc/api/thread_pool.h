#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "cc/include/fused_bn.h"

namespace fbn {

// The pool behind fbn_thread_pool_create. Running on it allocates nothing.
class ThreadPool : public fbn_thread_pool {
 public:
  explicit ThreadPool(int32_t thread_count);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { Stop(); }

 private:
  // Lives on its caller's stack, and is listed until the caller has done its own share.
  struct Job {
    void (*work)(void*);
    void* argument;
    int32_t wanted;  // Helpers that may still begin.
    int32_t working;
    Job* next;
  };

  void Run(Job job);
  Job* OpenJob() const;
  void Serve();
  void Stop();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  Job* jobs_ = nullptr;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace fbn
