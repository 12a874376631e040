#pragma once

#include "cc/cuda/item.cuh"

namespace fbn::cuda {

// An array in registers, indexed at run time by a tree of branches that the whole block takes
// together. An ordinary array with such an index would live in local memory.
template <class Value, int kSize>
class RegisterFile {
 public:
  FBN_DEVICE void Put(int index, const Value& value) {
    Visit<0, kSize>(index, [&](Value& kept) { Move(value, kept); });
  }

  FBN_DEVICE Value Get(int index) {
    Value value;
    Visit<0, kSize>(index, [&](Value& kept) { Move(kept, value); });
    return value;
  }

 private:
  template <int kBegin, int kEnd, class Function>
  FBN_DEVICE void Visit(int index, const Function& function) {
    constexpr int kMiddle = (kBegin + kEnd) / 2;
    if constexpr (kEnd - kBegin == 1) {
      function(values_[kBegin]);
    } else if (index < kMiddle) {
      Visit<kBegin, kMiddle>(index, function);
    } else {
      Visit<kMiddle, kEnd>(index, function);
    }
  }

  // Volatile, so that the branches are not merged back into an indexed access.
  static FBN_DEVICE void Move(const Value& from, Value& to) {
    FBN_UNROLLED(i, Value::kWords)
    asm volatile("mov.b32 %0, %1;" : "=r"(to.words[i]) : "r"(from.words[i]));
  }

  Value values_[kSize];
};

}  // namespace fbn::cuda
