// What stays on chip between the two passes. `input` is 0 for x and 1 for dy.
#pragma once

#include "cc/cuda/common/item.cuh"
#include "cc/cuda/two_pass/joined_plan.h"
#include "cc/cuda/two_pass/plan.h"

namespace fbn::cuda {

// For separate kernels, where cache hints cost more than they gain.
template <class Item>
struct NoStash {
  static constexpr bool kIsJoined = false;

  FBN_DEVICE bool Has(int /*step*/) const { return false; }
  FBN_DEVICE void Keep(int /*step*/, int /*input*/, const Item& /*item*/) const {}
  FBN_DEVICE void Restore(int /*step*/, int /*input*/, Item& /*item*/) const {}

  FBN_DEVICE Item LoadFirst(int /*step*/, const void* tensor, int64_t index) const {
    return Item::Load(tensor, index);
  }
  FBN_DEVICE Item LoadLast(const void* tensor, int64_t index) const {
    return Item::Load(tensor, index);
  }
  static FBN_DEVICE void Store(const Item& item, void* tensor, int64_t index) {
    item.Store(tensor, index);
  }
};

// A thread's first steps stay in shared memory. Hints leave the cache to its last ones.
template <class Item, int kInputs>
class SharedStash {
  static_assert(sizeof(Item) == sizeof(uint4));

 public:
  static constexpr bool kIsJoined = true;

  FBN_DEVICE SharedStash(void* shared, const JoinedPlan& plan)
      : slots_(static_cast<Item*>(shared) + threadIdx.x),
        steps_(plan.kept_steps),
        streams_(plan.streams) {}

  FBN_DEVICE bool Has(int step) const { return step < steps_; }
  FBN_DEVICE void Keep(int step, int input, const Item& item) const {
    if (Has(step)) Slot(step, input) = item;
  }
  FBN_DEVICE void Restore(int step, int input, Item& item) const {
    if (Has(step)) item = Slot(step, input);
  }

  FBN_DEVICE Item LoadFirst(int step, const void* tensor, int64_t index) const {
    if (!Has(step)) return Item::Load(tensor, index);
    uint4 bits;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "l"(At(tensor, index)));
    return FromBits(bits);
  }
  FBN_DEVICE Item LoadLast(const void* tensor, int64_t index) const {
    return streams_ ? Item::Load(tensor, index) : FromBits(__ldcs(At(tensor, index)));
  }
  static FBN_DEVICE void Store(const Item& item, void* tensor, int64_t index) {
    uint4 bits;
    memcpy(&bits, &item, sizeof(bits));
    __stcs(const_cast<uint4*>(At(tensor, index)), bits);
  }

 private:
  FBN_DEVICE Item& Slot(int step, int input) const {
    return slots_[(step * kInputs + input) * kTwoPassThreads];
  }
  static FBN_DEVICE const uint4* At(const void* tensor, int64_t index) {
    return reinterpret_cast<const uint4*>(static_cast<const typename Item::Element*>(tensor) +
                                          index);
  }
  static FBN_DEVICE Item FromBits(const uint4& bits) {
    Item item;
    memcpy(&item, &bits, sizeof(bits));
    return item;
  }

  Item* slots_;
  int steps_;
  bool streams_;
};

}  // namespace fbn::cuda
