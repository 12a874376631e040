#pragma once

#include "cc/core/problem.h"

namespace fbn {

// Cuts a workspace into aligned pieces. Over a null base it only measures, so one piece of code
// both sizes a workspace and lays it out.
class Arena {
 public:
  explicit Arena(void* base = nullptr) : base_(static_cast<char*>(base)) {
    if (base_) base_ += -reinterpret_cast<uintptr_t>(base) % kAlignment;
  }

  template <class T>
  T* Take(size_t count) {
    void* piece = base_ ? base_ + used_ : nullptr;
    used_ += RoundUp(count * sizeof(T), kAlignment);
    return static_cast<T*>(piece);
  }

  // Includes room to align any base.
  size_t bytes() const { return used_ + kAlignment; }

 private:
  static constexpr size_t kAlignment = 256;

  char* base_;
  size_t used_ = 0;
};

}  // namespace fbn
