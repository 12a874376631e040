// Asynchronous copies to shared memory, and cache hints: compute capability 8.0 and later.
#pragma once

#include "cc/cuda/common/item.cuh"

// An instruction that operand 0 switches on. A branch would keep the code around it from
// overlapping.
#define FBN_IF(instruction) "{.reg .pred p; setp.ne.b32 p, %0, 0; @p " instruction ";}"

namespace fbn::cuda {

// The cache hint for data that is not needed again soon.
FBN_DEVICE uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

FBN_DEVICE unsigned SharedAddress(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Zero in a block of one dimension. A part of CopyAsync's `to` that all threads share must include
// it: given such a part and a cache hint, ptxas 12.9 and 13.0 emit an illegal instruction.
FBN_DEVICE int ZeroPerThread() { return threadIdx.y; }

// Whole lines are fetched, for narrow slices' sake.
template <int kBytes, bool kEvicts>
FBN_DEVICE void CopyAsync(bool wanted, unsigned to, const void* from) {
#define FBN_COPY_IF(copy)                                                               \
  asm volatile(FBN_IF("cp.async." copy)::"r"(+wanted), "r"(to), "l"(from), "n"(kBytes), \
               "l"(EvictFirst())                                                        \
               : "memory")
  if constexpr (kBytes == 16 && kEvicts) {
    FBN_COPY_IF("cg.shared.global.L2::cache_hint.L2::128B [%1], [%2], %3, %4");
  } else if constexpr (kBytes == 16) {
    FBN_COPY_IF("cg.shared.global.L2::128B [%1], [%2], %3");
  } else {
    FBN_COPY_IF("ca.shared.global [%1], [%2], %3");
  }
#undef FBN_COPY_IF
}

FBN_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's commits but the last kPending.
template <int kPending>
FBN_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// In assembly: given a pointer made from such an address, nvcc 12.9 may never finish.
template <class Value>
FBN_DEVICE Value LoadShared(unsigned from) {
  uint32_t w[4];
  if constexpr (sizeof(Value) == 16) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(from));
  } else if constexpr (sizeof(Value) == 8) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(from));
  } else {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(w[0]) : "r"(from));
  }
  Value value;
  memcpy(&value, w, sizeof(value));
  return value;
}

template <class Value>
FBN_DEVICE void StoreShared(unsigned to, const Value& value) {
  uint32_t w[4];
  memcpy(w, &value, sizeof(value));
  if constexpr (sizeof(Value) == 16) {
    asm volatile("st.shared.v4.b32 [%4], {%0, %1, %2, %3};" ::"r"(w[0]), "r"(w[1]), "r"(w[2]),
                 "r"(w[3]), "r"(to));
  } else if constexpr (sizeof(Value) == 8) {
    asm volatile("st.shared.v2.b32 [%2], {%0, %1};" ::"r"(w[0]), "r"(w[1]), "r"(to));
  } else {
    asm volatile("st.shared.b32 [%1], %0;" ::"r"(w[0]), "r"(to));
  }
}

template <class Item>
FBN_DEVICE void StoreEvictFirst(bool wanted, void* to, const Item& item) {
  const auto* w = reinterpret_cast<const uint32_t*>(&item);
  if constexpr (sizeof(Item) == 16) {
    asm volatile(FBN_IF("st.global.L2::cache_hint.v4.b32 [%1], {%3, %4, %5, %6}, %2")::"r"(+wanted),
                 "l"(to), "l"(EvictFirst()), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  } else {
    asm volatile(FBN_IF("st.global.L2::cache_hint.v2.b32 [%1], {%3, %4}, %2")::"r"(+wanted),
                 "l"(to), "l"(EvictFirst()), "r"(w[0]), "r"(w[1]));
  }
}

}  // namespace fbn::cuda
