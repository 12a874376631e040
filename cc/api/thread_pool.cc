#include "cc/api/thread_pool.h"

namespace fbn {

ThreadPool::ThreadPool(int32_t thread_count) : fbn_thread_pool{nullptr, this, thread_count} {
  run = [](void* pool, int32_t helpers, void (*work)(void*), void* argument) {
    static_cast<ThreadPool*>(pool)->Run({work, argument, helpers, 0, nullptr});
  };
  try {
    for (int32_t i = 1; i < thread_count; ++i) workers_.emplace_back([this] { Serve(); });
  } catch (...) {
    Stop();
    throw;
  }
}

void ThreadPool::Run(Job job) {
  const int32_t helpers = job.wanted;
  std::unique_lock lock(mutex_);
  job.next = jobs_;
  jobs_ = &job;
  lock.unlock();
  for (int32_t i = 0; i < helpers; ++i) posted_.notify_one();
  job.work(job.argument);

  lock.lock();
  Job** link = &jobs_;
  while (*link != &job) link = &(*link)->next;
  *link = job.next;
  finished_.wait(lock, [&] { return job.working == 0; });
}

ThreadPool::Job* ThreadPool::OpenJob() const {
  Job* job = jobs_;
  while (job && job->wanted <= 0) job = job->next;
  return job;
}

void ThreadPool::Serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [this] { return stopping_ || OpenJob(); });
    if (stopping_) return;
    Job* job = OpenJob();
    --job->wanted;
    ++job->working;
    lock.unlock();
    job->work(job->argument);
    lock.lock();
    if (--job->working == 0) finished_.notify_all();
  }
}

void ThreadPool::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

}  // namespace fbn
