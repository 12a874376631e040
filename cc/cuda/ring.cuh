// A thread's private queue of items, which keeps as many as it can on chip between the two passes.
//
// Items stream through a ring of slots in shared memory. The first pass leaves the first few in
// registers and the last ones in the ring. The second pass walks back, and refills each slot that
// it frees: with an earlier item, or at the end with the next slice's first ones.
#pragma once

#include "cc/cuda/async_memory.cuh"
#include "cc/cuda/register_file.cuh"
#include "cc/cuda/tiles.cuh"

namespace fbn::cuda {

template <class Tile, bool kBackward, bool kAdds>
class ItemRing {
  static constexpr RingShape kShape = RingShapeFor(kBackward, kAdds);
  static constexpr int kSlots = kShape.slots;
  static constexpr int kSideSlots = kShape.side_slots;
  static constexpr int kKept = kShape.registers;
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
        x_(static_cast<const T*>(x)),
        second_(static_cast<const T*>(second)),
        mask_(reinterpret_cast<const uint32_t*>(mask)),
        base_(SharedAddress(shared) + threadIdx.x * kItemBytes),
        slot_(ZeroPerThread()) {}

  FBN_DEVICE void Start(const Tile& tile) { FillFrom(tile, 0); }

  // Calls use(k, entry) for each step, in order. An entry that the tile lacks holds garbage.
  template <class Use>
  FBN_DEVICE void FirstPass(const Tile& tile, const Use& use) {
#pragma unroll 1
    for (int k = 0; k < steps_; ++k) {
      AwaitSlot();
      const Entry entry = Read();
      if (k + plan_.slots < steps_) {
        if (k < kKept) kept_.Put(k, entry);
        Fill(tile, k + plan_.slots, FirstPolicy(k + plan_.slots));
      }
      Advance();
      use(k, entry);
    }
  }

  // Between the passes. Keeps memory busy while the blocks exchange their sums.
  FBN_DEVICE void Turn(const Tile& tile, const Tile& next, bool has_next) {
    direction_ = -direction_;
    Rotate();
    FBN_UNROLLED(i, kSideSlots) {
      FillSide(tile, steps_ - 1 - i);
      CommitCopies();
    }
    const int uncached = steps_ - plan_.slots - plan_.l2_items;
#pragma unroll 1
    for (int i = 0; i < plan_.hints >> 4; ++i) {
      if (kSideSlots) {
        const int k = steps_ - 1 - kSideSlots - i;
        if (k >= 0 && tile.Has(k)) PrefetchToL2(second_ + tile.Index(k));
      } else if (uncached - 1 - i >= kKept) {
        Prefetch(tile, uncached - 1 - i);
      } else if (has_next) {
        Prefetch(next, i);
      }
    }
  }

  // Calls use(k, entry, forward's side input) for each step, last first.
  template <class Use>
  FBN_DEVICE void SecondPass(const Tile& tile, const Tile& next, bool has_next, const Use& use) {
    int ahead = 0;
#pragma unroll 1
    for (int k = steps_ - 1; k >= 0; --k) {
      Item side{};
      if constexpr (kSideSlots > 0) {
        AwaitCopies<kSideSlots - 1>();
        side = SharedAt<Item>(SideSlot(k));
        FillSide(tile, k - kSideSlots);
      } else {
        AwaitSlot();
      }
      const Entry entry = Read();
      const int earlier = k - plan_.slots;
      if (earlier >= kKept) {
        Fill(tile, earlier, Once());
      } else if (earlier >= 0) {
        Write(kept_.Get(earlier));
      } else if (has_next) {
        Fill(next, ahead, FirstPolicy(ahead));
        ++ahead;
      }
      Advance();
      use(k, entry, side);
    }
    if (has_next) FillFrom(next, ahead);
  }

  FBN_DEVICE CachePolicy Once() const { return plan_.hints & 1 ? CachePolicy::EvictFirst() : CachePolicy::Normal(); }

 private:
  FBN_DEVICE void FillFrom(const Tile& tile, int first) {
#pragma unroll 1
    for (int k = first; k < plan_.slots; ++k) {
      Fill(tile, k, FirstPolicy(k));
      Advance();
    }
  }

  // L2 is left to the last of the items that are read twice.
  FBN_DEVICE CachePolicy FirstPolicy(int k) const {
    const int end = steps_ - plan_.slots;
    return k >= max(kKept, end - plan_.l2_items) && k < end ? CachePolicy::Normal() : Once();
  }

  FBN_DEVICE void Fill(const Tile& tile, int k, CachePolicy policy) const {
    if (!tile.Has(k)) return;
    const int64_t index = tile.Index(k);
    CopyAsync<kItemBytes>(base_ + slot_, x_ + index, policy);
    if (kBackward) CopyAsync<kItemBytes>(base_ + slot_ + kTensorBytes, second_ + index, policy);
    if (kHasMask) CopyWordAsync(MaskSlot(), mask_ + (tile.MaskBit(k) >> 5));
  }

  FBN_DEVICE void Prefetch(const Tile& tile, int k) const {
    if (!tile.Has(k)) return;
    PrefetchToL2(x_ + tile.Index(k));
    if (kBackward) PrefetchToL2(second_ + tile.Index(k));
  }

  FBN_DEVICE void FillSide(const Tile& tile, int k) const {
    if (k >= 0 && tile.Has(k)) CopyAsync<kItemBytes>(SideSlot(k), second_ + tile.Index(k), Once());
  }

  FBN_DEVICE Entry Read() const {
    Entry entry;
    FBN_UNROLLED(input, kInputs) {
      const Item item = SharedAt<Item>(base_ + slot_ + input * kTensorBytes);
      memcpy(entry.words + input * Entry::kItemWords, &item, kItemBytes);
    }
    if (kHasMask) entry.words[Entry::kWords - 1] = SharedAt<uint32_t>(MaskSlot());
    return entry;
  }

  FBN_DEVICE void Write(const Entry& entry) const {
    FBN_UNROLLED(input, kInputs) SharedAt<Item>(base_ + slot_ + input * kTensorBytes) = entry.item(input);
    if (kHasMask) SharedAt<uint32_t>(MaskSlot()) = entry.mask();
  }

  FBN_DEVICE unsigned MaskSlot() const {
    return base_ + slot_ + kInputs * kTensorBytes - threadIdx.x * (kItemBytes - 4);
  }

  FBN_DEVICE unsigned SideSlot(int k) const {
    return base_ + plan_.slots * kSlotBytes + ((k + ZeroPerThread()) & (kSideSlots - 1)) * kTensorBytes;
  }

  // Each step commits once, so this slot's copy is `slots` commits old. The count must be a
  // constant; a GPU with fewer slots waits for more than it needs.
  FBN_DEVICE void AwaitSlot() const {
    plan_.slots == kSlots ? AwaitCopies<kSlots - 1>() : AwaitCopies<kLeastRingSlots - 1>();
  }

  FBN_DEVICE void Advance() {
    CommitCopies();
    Rotate();
  }

  FBN_DEVICE void Rotate() {
    const int end = plan_.slots * kSlotBytes;
    slot_ += direction_;
    slot_ = slot_ == end ? 0 : slot_ < 0 ? end - kSlotBytes : slot_;
  }

  const RingPlan& plan_;
  int steps_;
  const T* x_;
  const T* second_;
  const uint32_t* mask_;
  unsigned base_;
  int slot_;  // In bytes.
  int direction_ = kSlotBytes;
  RegisterFile<Entry, kKept> kept_;
};

}  // namespace fbn::cuda
