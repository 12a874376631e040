#pragma once

#include <algorithm>
#include <atomic>

#include "cc/core/problem.h"

namespace fbn::cpu {

// `work` is in elements. Waking a thread takes about as long as this many.
inline int64_t ThreadsFor(const fbn_thread_pool* pool, int64_t work) {
  constexpr int64_t kWorkPerThread = 1 << 16;
  return std::min(pool ? int64_t{pool->threads} : 1, work / kWorkPerThread);
}

// Calls task(i) for each i below `tasks`.
template <class Task>
void ParallelFor(const fbn_thread_pool* pool, int64_t tasks, int64_t work, const Task& task) {
  const int64_t threads = std::min(tasks, ThreadsFor(pool, work));
  std::atomic<int64_t> next{0};
  auto drain = [&] {
    for (int64_t i = next++; i < tasks; i = next++) task(i);
  };
  if (threads <= 1) return drain();
  pool->run(
      pool->self, static_cast<int32_t>(threads - 1),
      [](void* closure) { (*static_cast<decltype(drain)*>(closure))(); }, &drain);
}

inline constexpr int64_t kChannelsPerRun = 64;
inline constexpr int64_t kWorkPerChannel = 32;  // Of finding its coefficients.

// Calls function(begin, end) to cover the channels, at a cost of about `work` elements each.
template <class Function>
void ForChannelRuns(const fbn_thread_pool* pool, int64_t channels, int64_t work,
                    const Function& function) {
  ParallelFor(pool, CeilDiv(channels, kChannelsPerRun), channels * work, [&](int64_t task) {
    function(task * kChannelsPerRun, std::min(channels, (task + 1) * kChannelsPerRun));
  });
}

}  // namespace fbn::cpu
