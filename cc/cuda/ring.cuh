// A thread's private queue of items, which keeps as many as it can on chip between the two passes.
//
// Item k goes through slot k % slots of a ring in shared memory. The first pass leaves the first
// few items in registers, and the last ones in the ring. The second pass walks back, and refills
// each slot that it frees with the earlier item that belongs there.
#pragma once

#include "cc/cuda/async_memory.cuh"
#include "cc/cuda/register_file.cuh"
#include "cc/cuda/tiles.cuh"

namespace fbn::cuda {

template <class Tile, bool kBackward, bool kAdds>
class ItemRing {
  static constexpr RingShape kShape = RingShapeFor(kBackward, kAdds);
  static constexpr int kDepth = kShape.depth;
  static constexpr int kSideSlots = kShape.side_slots;
  static constexpr int kKept = kShape.registers;
  static constexpr int kPrefetched = 4;
  static constexpr int kInputs = kShape.inputs;
  static constexpr bool kHasMask = kShape.has_mask;

  using T = typename Tile::T;
  using Item = Pack<T, Tile::kVector>;
  static constexpr int kItemBytes = sizeof(Item);
  static constexpr int kTensorBytes = kThreads * kItemBytes;  // Per slot.
  static constexpr int kSlotBytes = kShape.SlotBytes(kItemBytes);

 public:
  // x, then for backward dy, then the word of the ReLU mask that has their bits.
  struct Entry {
    static constexpr int kItemWords = kItemBytes / 4;
    static constexpr int kWords = kInputs * kItemWords + kHasMask;

    FBN_DEVICE Item item(int input) const {
      Item value;
      memcpy(&value, words + input * kItemWords, kItemBytes);
      return value;
    }
    FBN_DEVICE uint32_t mask() const { return words[kWords - 1]; }

    uint32_t words[kWords];
  };

  // `second` is dy for backward, and the side input for forward.
  FBN_DEVICE ItemRing(const RingPlan& plan, int steps, void* shared, const void* x,
                      const void* second, const uint8_t* mask)
      : plan_(plan),
        steps_(steps),
        first_in_l2_(max(kKept, steps - plan.slots - plan.l2_items)),
        in_l2_(max(steps - plan.slots - first_in_l2_, 0)),
        x_(static_cast<const T*>(x)),
        second_(static_cast<const T*>(second)),
        mask_(reinterpret_cast<const uint32_t*>(mask)),
        base_(SharedAddress(shared) + threadIdx.x * kItemBytes) {}

  FBN_DEVICE void Start(const Tile& tile) const {
    FBN_UNROLLED(k, kDepth) {
      FirstFill(tile, k, k * kSlotBytes + ZeroPerThread());
      CommitCopies();
    }
  }

  // Calls use(k, entry) for each step, in order. An entry that the tile lacks holds garbage.
  template <class Use>
  FBN_DEVICE void FirstPass(const Tile& tile, const Use& use) {
    slot_ = ZeroPerThread() - kSlotBytes;
    int ahead = slot_ + kDepth * kSlotBytes;
#pragma unroll 1
    for (int k = 0; k < steps_; ++k) {
      slot_ = After(slot_);
      ahead = After(ahead);
      AwaitCopies<kDepth - 1>();
      const Entry entry = Read();
      FirstFill(tile, k + kDepth, ahead);
      CommitCopies();
      if (k < min(kKept, steps_ - plan_.slots)) kept_.Put(k, entry);
      use(k, entry);
    }
  }

  // Between the passes: gives memory work for the time that the blocks exchange their sums.
  FBN_DEVICE void Turn(const Tile& tile, const Tile& next) const {
    FBN_UNROLLED(i, kSideSlots) {
      FillSide(tile, steps_ - 1 - i);
      CommitCopies();
    }
#pragma unroll 1
    for (int i = 0; i < kPrefetched; ++i) {
      if (kSideSlots) {
        const int k = steps_ - 1 - kSideSlots - i;
        if (k >= 0 && tile.Has(k)) PrefetchToL2(second_ + tile.Index(k));
      } else if (first_in_l2_ - 1 - i >= kKept) {
        Prefetch(tile, first_in_l2_ - 1 - i);
      } else {
        Prefetch(next, i);
      }
    }
  }

  // Calls use(k, entry, forward's side input) for each step, last first.
  template <class Use>
  FBN_DEVICE void SecondPass(const Tile& tile, const Use& use) {
#pragma unroll 1
    for (int k = steps_ - 1; k >= 0; --k) {
      AwaitCopies<(kSideSlots ? kSideSlots : kDepth) - 1>();
      const Entry entry = Read();
      Item side{};
      if constexpr (kSideSlots > 0) {
        side = SharedAt<Item>(SideSlot(k));
        FillSide(tile, k - kSideSlots);
      }
      const int earlier = k - plan_.slots;
      if (static_cast<unsigned>(earlier) < kKept) Write(kept_.Get(earlier));
      if (earlier >= kKept && tile.Has(earlier)) Fill<true>(tile, earlier, slot_);
      CommitCopies();
      slot_ = (slot_ == 0 ? plan_.slots * kSlotBytes : slot_) - kSlotBytes;
      use(k, entry, side);
    }
  }

 private:
  // For the first pass. L2 is left to the last of the items that are read twice.
  FBN_DEVICE void FirstFill(const Tile& tile, int k, int slot) const {
    if (!tile.Has(k)) return;
    static_cast<unsigned>(k - first_in_l2_) < in_l2_ ? Fill<false>(tile, k, slot)
                                                     : Fill<true>(tile, k, slot);
  }

  template <bool kLastUse>
  FBN_DEVICE void Fill(const Tile& tile, int k, int slot) const {
    const auto index = tile.Index(k);
    CopyAsync<kItemBytes, kLastUse>(base_ + slot, x_ + index);
    if (kBackward) CopyAsync<kItemBytes, kLastUse>(base_ + slot + kTensorBytes, second_ + index);
    if (kHasMask) CopyAsync<4, false>(MaskSlot(slot), mask_ + (tile.MaskBit(k) >> 5));
  }

  FBN_DEVICE void Prefetch(const Tile& tile, int k) const {
    if (!tile.Has(k)) return;
    PrefetchToL2(x_ + tile.Index(k));
    if (kBackward) PrefetchToL2(second_ + tile.Index(k));
  }

  FBN_DEVICE void FillSide(const Tile& tile, int k) const {
    if (k >= 0 && tile.Has(k)) CopyAsync<kItemBytes, true>(SideSlot(k), second_ + tile.Index(k));
  }

  FBN_DEVICE Entry Read() const {
    Entry entry;
    FBN_UNROLLED(input, kInputs) {
      const Item item = SharedAt<Item>(base_ + slot_ + input * kTensorBytes);
      memcpy(entry.words + input * Entry::kItemWords, &item, kItemBytes);
    }
    if (kHasMask) entry.words[Entry::kWords - 1] = SharedAt<uint32_t>(MaskSlot(slot_));
    return entry;
  }

  FBN_DEVICE void Write(const Entry& entry) const {
    FBN_UNROLLED(input, kInputs)
    SharedAt<Item>(base_ + slot_ + input * kTensorBytes) = entry.item(input);
    if (kHasMask) SharedAt<uint32_t>(MaskSlot(slot_)) = entry.mask();
  }

  FBN_DEVICE int After(int slot) const {
    return slot + kSlotBytes == plan_.slots * kSlotBytes ? 0 : slot + kSlotBytes;
  }

  FBN_DEVICE unsigned MaskSlot(int slot) const {
    return base_ + slot + kInputs * kTensorBytes - threadIdx.x * (kItemBytes - 4);
  }

  FBN_DEVICE unsigned SideSlot(int k) const {
    return base_ + (plan_.slots + ((k + ZeroPerThread()) & (kSideSlots - 1))) * kSlotBytes;
  }

  const RingPlan& plan_;
  int steps_;
  int first_in_l2_;
  unsigned in_l2_;
  const T* x_;
  const T* second_;
  const uint32_t* mask_;
  unsigned base_;
  int slot_;  // Of the current item, in bytes.
  RegisterFile<Entry, kKept> kept_;
};

}  // namespace fbn::cuda
