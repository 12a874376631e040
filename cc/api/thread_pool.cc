#include "cc/api/thread_pool.h"

namespace fbn {

ThreadPool::ThreadPool(int32_t thread_count)
    : PoolAdapter(thread_count, [this](std::function<void()> closure) {
        const std::lock_guard lock(mutex_);
        queue_.push_back(std::move(closure));
        changed_.notify_one();
      }) {
  try {
    for (int32_t i = 1; i < thread_count; ++i) workers_.emplace_back([this] { Serve(); });
  } catch (...) {
    Stop();
    throw;
  }
}

void ThreadPool::Serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    const std::function<void()> closure = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    closure();
    lock.lock();
  }
}

void ThreadPool::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

}  // namespace fbn
