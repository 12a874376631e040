// A thread's private queue of items, which keeps as many as it can on chip between the two passes.
//
// Items move in pairs, which halves the bookkeeping. Pair n goes through slot n % slots of a ring
// in shared memory. The first pass moves the first few pairs to registers, and leaves the last ones
// in the ring. The second pass walks back, and refills each slot that it frees with the earlier
// pair that belongs there.
#pragma once

#include "cc/cuda/common/tiles.cuh"
#include "cc/cuda/ring/async_memory.cuh"
#include "cc/cuda/ring/plan.h"

namespace fbn::cuda {

// Where an entry has each tensor.
enum RingInput { kX, kDy, kSide, kRingInputs };

template <class Tile, bool kBackward, RingExtra kExtra>
class ItemRing {
  static constexpr RingShape kShape = RingShapeFor(kBackward, kExtra);
  static constexpr int kDepth = kShape.depth;
  static constexpr int kSecondDepth = kShape.second_depth;
  static constexpr int kSideSlots = kShape.side_slots;
  static constexpr int kRegisters = kShape.registers;
  static constexpr int kInputs = kShape.inputs;
  static constexpr bool kHasMask = kShape.has_mask;

  using T = typename Tile::T;
  using Item = Pack<T, Tile::kVector>;
  static constexpr int kItemBytes = sizeof(Item);
  static constexpr int kTensorBytes = kRingThreads * kItemBytes;  // Per step.
  static constexpr int kSlotBytes = kShape.SlotBytes(kItemBytes);
  static constexpr int kStepBytes = kSlotBytes / kPair;

 public:
  // x, then for backward dy and any side input, then the word of the ReLU mask with their bits.
  struct Entry {
    Item items[kInputs];
    uint32_t mask;
  };

  FBN_DEVICE ItemRing(const RingPlan& plan, const Tile& tile, int steps, void* shared,
                      const void* x, const void* dy, const void* side, const uint8_t* mask)
      : plan_(plan),
        tile_(tile),
        pairs_((steps + 1) / kPair),
        kept_(max(min(pairs_ - plan.slots, min(plan.slots - kDepth, kRegisters)), 0)),
        first_in_l2_(max(kept_, pairs_ - plan.slots - plan.l2_pairs)),
        in_l2_(max(pairs_ - plan.slots - first_in_l2_, 0)),
        tensors_{static_cast<const T*>(x), static_cast<const T*>(dy), static_cast<const T*>(side)},
        mask_(reinterpret_cast<const uint32_t*>(mask)),
        base_(SharedAddress(shared) + threadIdx.x * kItemBytes) {}

  FBN_DEVICE void Start() {
    slot_ = ZeroPerThread() - kSlotBytes;
    ahead_ = slot_;
    FBN_UNROLLED(n, kDepth) {
      FillIf<true>(true, n, ahead_ += kSlotBytes);
      CommitCopies();
    }
  }

  FBN_DEVICE Item FirstItem() const {
    AwaitCopies<kDepth - 1>();
    return LoadShared<Item>(base_);
  }

  FBN_DEVICE bool FirstPassIsOver() const { return next_ == pairs_; }

  // Goes on for an even number of steps, and calls use(k, entry) for each that the tile has.
  template <class Use>
  FBN_DEVICE void FirstPass(int steps, const Use& use) {
    const int end = min(next_ + steps / kPair, pairs_);
#pragma unroll 1
    do {
      slot_ = After(slot_);
      ahead_ = After(ahead_);
      AwaitCopies<kDepth - 1>();
      const Pair pair = Read(slot_);
      Fill(next_ + kDepth, ahead_, !StaysInL2(next_ + kDepth));
      CommitCopies();
      if (__builtin_expect(tile_.Has(next_ * kPair + 1), true)) {
        EachStep(next_, [&](int i, int k) { use(k, pair.entries[i]); });
      } else if (tile_.Has(next_ * kPair)) {
        use(next_ * kPair, pair.entries[0]);
      }
      if (__builtin_expect(++next_ == kept_, false))
        EachKept([&](int n) { registers_[n] = Read(n * kSlotBytes); });
    } while (next_ < end);
  }

  // Between the passes: gives memory work for the time that the blocks exchange their sums.
  FBN_DEVICE void Turn(const Tile& next) const {
    FBN_UNROLLED(i, kSideSlots) {
      FillSide(pairs_ - 1 - i);
      CommitCopies();
    }
#pragma unroll 1
    for (int i = 0; i < plan_.prefetched; ++i) {
      if (kSideSlots) {
        Prefetch(tile_, pairs_ - 1 - kSideSlots - i, tensors_[kSide]);
      } else {
        PrefetchInputs(next, i);
      }
    }
  }

  // Calls use(k, entry, forward's side input) for each step, last first. An entry that the tile
  // lacks holds garbage.
  template <class Use>
  FBN_DEVICE void SecondPass(const Use& use) {
    int n = pairs_ - 1;
#pragma unroll 1
    do {
      AwaitCopies<kSecondDepth - 1>();
      const Pair pair = Read(slot_);
      Item sides[kPair] = {};
      if constexpr (kSideSlots > 0) {
        FBN_UNROLLED(i, kPair) sides[i] = LoadShared<Item>(SideSlot(n, i));
        FillSide(n - kSideSlots);
      }
      if (const int earlier = n - plan_.slots; earlier >= kept_)
        Fill(earlier, slot_, StaysInL2(earlier) && !plan_.streams);
      CommitCopies();
      slot_ = (slot_ == 0 ? plan_.slots * kSlotBytes : slot_) - kSlotBytes;
      EachStep(n, [&](int i, int k) { use(k, pair.entries[i], sides[i]); });
      if (__builtin_expect(n == plan_.slots, false))
        EachKept([&](int kept) { Write(kept * kSlotBytes, registers_[kept]); });
    } while (--n >= 0);
  }

 private:
  struct Pair {
    Entry entries[kPair];
  };

  template <class Function>
  static FBN_DEVICE void EachStep(int n, const Function& function) {
    FBN_UNROLLED(i, kPair) function(i, n * kPair + i);
  }

  // Unrolled, since an array with a run-time index would live in local memory.
  template <class Function>
  FBN_DEVICE void EachKept(const Function& function) const {
    FBN_UNROLLED(n, kRegisters) {
      if (n < kept_) function(n);
    }
  }

  // L2 is left to the last of the pairs that are read twice.
  FBN_DEVICE bool StaysInL2(int n) const {
    return static_cast<unsigned>(n - first_in_l2_) < in_l2_;
  }

  FBN_DEVICE void Fill(int n, int slot, bool evicts) const {
    FillIf<true>(evicts, n, slot);
    FillIf<false>(!evicts, n, slot);
  }

  template <bool kEvicts>
  FBN_DEVICE void FillIf(bool wanted, int n, int slot) const {
    EachStep(n, [&](int i, int k) {
      const auto index = tile_.Index(k);
      const bool has = wanted & tile_.Has(k);
      const int at = slot + i * kStepBytes;
      FBN_UNROLLED(input, kInputs)
      CopyAsync<kItemBytes, kEvicts>(has, base_ + at + input * kTensorBytes,
                                     tensors_[input] + index);
      if (kHasMask) CopyAsync<4, false>(has, MaskAt(at), mask_ + (tile_.MaskBit(k) >> 5));
    });
  }

  FBN_DEVICE void FillSide(int n) const {
    EachStep(n, [&](int i, int k) {
      CopyAsync<kItemBytes, false>(tile_.Has(k), SideSlot(n, i), tensors_[kSide] + tile_.Index(k));
    });
  }

  static FBN_DEVICE void Prefetch(const Tile& tile, int n, const T* tensor) {
    EachStep(n, [&](int /*i*/, int k) {
      if (tile.Has(k)) PrefetchToL2(tensor + tile.Index(k));
    });
  }

  FBN_DEVICE void PrefetchInputs(const Tile& tile, int n) const {
    FBN_UNROLLED(input, kInputs) Prefetch(tile, n, tensors_[input]);
  }

  FBN_DEVICE Pair Read(int slot) const {
    Pair pair;
    FBN_UNROLLED(i, kPair) {
      const int at = slot + i * kStepBytes;
      FBN_UNROLLED(input, kInputs)
      pair.entries[i].items[input] = LoadShared<Item>(base_ + at + input * kTensorBytes);
      if (kHasMask) pair.entries[i].mask = LoadShared<uint32_t>(MaskAt(at));
    }
    return pair;
  }

  FBN_DEVICE void Write(int slot, const Pair& pair) const {
    FBN_UNROLLED(i, kPair) {
      const int at = slot + i * kStepBytes;
      FBN_UNROLLED(input, kInputs)
      StoreShared(base_ + at + input * kTensorBytes, pair.entries[i].items[input]);
      if (kHasMask) StoreShared(MaskAt(at), pair.entries[i].mask);
    }
  }

  FBN_DEVICE int After(int slot) const {
    return slot + kSlotBytes == plan_.slots * kSlotBytes ? 0 : slot + kSlotBytes;
  }

  FBN_DEVICE unsigned MaskAt(int step) const {
    return base_ + step + kInputs * kTensorBytes - threadIdx.x * (kItemBytes - 4);
  }

  FBN_DEVICE unsigned SideSlot(int n, int i) const {
    const int slot = plan_.slots + ((n + ZeroPerThread()) & (kSideSlots - 1));
    return base_ + slot * kSlotBytes + i * kStepBytes;
  }

  const RingPlan& plan_;
  const Tile& tile_;
  int pairs_;
  int kept_;  // Pairs in registers. They must leave the ring before it wraps around.
  int first_in_l2_;
  unsigned in_l2_;
  const T* tensors_[kRingInputs];
  const uint32_t* mask_;
  unsigned base_;
  int next_ = 0;  // The first pass's next pair.
  int slot_;      // Of the current pair, in bytes.
  int ahead_;     // Of the pair that the first pass asked for last.
  Pair registers_[kRegisters];
};

}  // namespace fbn::cuda
