#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "cc/include/fused_bn.h"

namespace fbn {

// An fbn_thread_pool over any pool that can schedule a closure. The caller works too, and waits
// only for helpers that have begun, so a pool that is busy or has one thread cannot deadlock it.
class PoolAdapter : public fbn_thread_pool {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  PoolAdapter(int32_t thread_count, Schedule schedule)
      : fbn_thread_pool{&Run, this, thread_count}, schedule_(std::move(schedule)) {}
  PoolAdapter(const PoolAdapter&) = delete;
  PoolAdapter& operator=(const PoolAdapter&) = delete;

 private:
  // Outlives the call, for the helpers that start late.
  class Gate {
   public:
    void Help(void (*work)(void*), void* argument) {
      std::unique_lock lock(mutex_);
      if (closed_) return;
      ++working_;
      lock.unlock();
      work(argument);
      lock.lock();
      if (--working_ == 0) idle_.notify_one();
    }

    void CloseAndWait() {
      std::unique_lock lock(mutex_);
      closed_ = true;
      idle_.wait(lock, [this] { return working_ == 0; });
    }

   private:
    std::mutex mutex_;
    std::condition_variable idle_;
    int working_ = 0;
    bool closed_ = false;
  };

  static void Run(void* self, int32_t helpers, void (*work)(void*), void* argument) {
    std::shared_ptr<Gate> gate;
    try {
      gate = std::make_shared<Gate>();
      for (int32_t i = 0; i < helpers; ++i) {
        static_cast<PoolAdapter*>(self)->schedule_([=] { gate->Help(work, argument); });
      }
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): fewer helpers will do.
    }
    work(argument);
    if (gate) gate->CloseAndWait();
  }

  Schedule schedule_;
};

}  // namespace fbn
