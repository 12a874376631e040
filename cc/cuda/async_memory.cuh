// Asynchronous copies to shared memory, and cache hints: compute capability 8.0 and later.
#pragma once

#include "cc/cuda/item.cuh"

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

template <int kBytes, bool kLastUse>
FBN_DEVICE void CopyAsync(unsigned to, const void* from) {
  if constexpr (kBytes == 16 && kLastUse) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to),
                 "l"(from), "l"(EvictFirst())
                 : "memory");
  } else if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(kBytes)
                 : "memory");
  }
}

FBN_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's commits but the last kPending.
template <int kPending>
FBN_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

template <class Value>
FBN_DEVICE Value& SharedAt(unsigned address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

template <class Item>
FBN_DEVICE void StoreEvictFirst(void* to, const Item& item) {
  const auto* w = reinterpret_cast<const uint32_t*>(&item);
  if constexpr (sizeof(Item) == 16) {
    asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(w[0]),
                 "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(EvictFirst()));
  } else {
    asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(to), "r"(w[0]),
                 "r"(w[1]), "l"(EvictFirst()));
  }
}

FBN_DEVICE void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace fbn::cuda
