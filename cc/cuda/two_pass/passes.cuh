// The two passes over a block's part of a slice, as kernels of their own or joined in one.
//
// The second pass takes the last step first, which the first has just left in the cache.
#pragma once

#include "cc/core/pooling.h"
#include "cc/cuda/common/mask.cuh"
#include "cc/cuda/two_pass/inputs.cuh"
#include "cc/cuda/two_pass/plan.h"
#include "cc/cuda/two_pass/stash.cuh"

namespace fbn::cuda {

// With one block on a multiprocessor, nothing else keeps memory busy while a batch is used. A warp
// can tell only about four groups of loads apart.
template <int kBatch, class Stash, class Load>
using QueueOf = ItemQueue<kBatch, Stash::kIsJoined ? kBatch / 4 : kBatch, Load>;

// A loop that asks, for each item, what the call needs. Activation may be AnyActivation.
template <class Activation>
struct AnyLoop {
  static constexpr bool kIsUsual = false;
  Activation activation;
};

// One with no such branch, for a call that IsUsual. Those branches cost as much as the arithmetic.
template <class Activation>
struct UsualLoop {
  static constexpr bool kIsUsual = true;
  Activation activation;
};

struct ReluByMask {};

// Calls function(the loop). The joined kernel has one for each activation, and runs no other call.
template <class Input, class Stash, class Args, class Function>
FBN_DEVICE void WithLoop(const Problem& p, bool is_usual, const Function& function) {
  const auto usual = [&](auto activation) {
    function(UsualLoop<decltype(activation)>{activation});
  };
  if constexpr (kIsBackward<Args> && !Input::kActivates && Input::Tile::kVector > 1) {
    if (is_usual && KeepsMask(p)) return usual(ReluByMask());
  }
  if constexpr (Stash::kIsJoined) {
    WithActivation<typename Input::Tile::T>(ActivationOf(p), usual);
  } else {
    if constexpr (!Input::kActivates && Input::Tile::kVector > 1) {
      if (is_usual && p.activation == FBN_ACTIVATION_RELU) return usual(Relu());
    }
    function(AnyLoop<decltype(Input::After(p))>{Input::After(p)});
  }
}

template <class Loop, class Stash, class Tile, class Real>
FBN_DEVICE void StoreItem(const Tile& tile, int k, Real (&values)[Tile::kVector],
                          const fbn_blend& blend, bool blends, void* tensor) {
  using Item = typename ItemArithmetic<Tile>::Item;
  const auto index = tile.Index(k);
  if (!Loop::kIsUsual && blends) {
    const Item old = blend.beta == 0 ? Item{} : Item::Load(tensor, index);
    FBN_UNROLLED(i, Tile::kVector)
    values[i] = Real(blend.alpha) * values[i] + Real(blend.beta) * old[i];
  }
  const Item item = Item::Round(values);
  if (Owned(tile, k) != kWholeItem<Tile>) return item.StoreSome(tensor, index, Owned(tile, k));
  Stash::Store(item, tensor, index);
}

// What backward reads of each item.
template <class Tile, class Stash>
class BackwardItems {
 public:
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  using Values = typename Math::Values;
  static constexpr int kBatch = Tile::kVector == 8 && !Stash::kIsJoined ? 2 : 4;

  struct Entry {
    Item x, dy, side;
    unsigned mask;
  };

  FBN_DEVICE BackwardItems(const Problem& p, const BackwardArgs& args, const Tile& tile,
                           const Stash& stash)
      : p_(p),
        args_(args),
        tile_(tile),
        stash_(stash),
        mask_(MaskIn(p, args.reserve)),
        has_side_(!Stash::kIsJoined && (RereadsSideInput(p) || DropsPadding(p))) {}

  template <bool kIsAgain>
  FBN_DEVICE Entry Load(int k) const {
    Entry entry{};
    const auto index = tile_.Index(k);
    if (tile_.Has(k) && !(kIsAgain && stash_.Has(k))) {
      if constexpr (kIsAgain) {
        entry.x = stash_.LoadLast(args_.x, index), entry.dy = stash_.LoadLast(args_.dy, index);
      } else {
        entry.x = stash_.LoadFirst(k, args_.x, index),
        entry.dy = stash_.LoadFirst(k, args_.dy, index);
      }
    }
    if (tile_.Has(k) && has_side_) entry.side = Item::Load(args_.side_input, index);
    if (tile_.Has(k) && mask_)
      entry.mask = Pack<uint8_t, 1>::Load(mask_, tile_.MaskBit(k) >> 3).words[0];
    return entry;
  }

  template <class Loop, class Input>
  FBN_DEVICE void ApplySlope(Loop loop, const Input& input, const Math& math, int k,
                             const Entry& entry, Values& centered, Values& g) const {
    math.Center(input.Value(entry.x), centered);
    const auto by_mask = [&] {
      Math::GateByMask(Tile::kVector == 8 ? entry.mask : entry.mask >> (tile_.MaskBit(k) & 7),
                       entry.dy, g);
    };
    if constexpr (std::is_same_v<Loop, UsualLoop<ReluByMask>>) {
      by_mask();
    } else if constexpr (Loop::kIsUsual) {
      math.BeforeActivation(centered, false, {}, g);
      Math::ApplySlope(loop.activation, entry.dy, g);
    } else if (mask_) {
      by_mask();
    } else {
      math.BeforeActivation(centered, RereadsSideInput(p_), entry.side, g);
      if (GatesByResult(p_, args_)) Math::Unpack(entry.x, g);
      Math::ApplySlope(loop.activation, entry.dy, g);
      if (DropsPadding(p_))
        FBN_UNROLLED(i, Tile::kVector) g[i] = entry.side[i] == kNoTap ? 0 : g[i];
    }
  }

 private:
  const Problem& p_;
  const BackwardArgs& args_;
  const Tile& tile_;
  const Stash& stash_;
  const uint8_t* mask_;
  bool has_side_;
};

template <class Sums, class Tile, class Values>
FBN_DEVICE void AddItem(Sums& sums, const Tile& tile, int k, const Values& u, const Values& v) {
  if (!tile.Has(k)) return;
  if constexpr (Tile::kIsRagged) {
    sums.Add(u, v, tile.Owned(k));
  } else {
    sums.Add(u, v);
  }
}

// These two give the block's sums for the channel of this thread's team.
template <class Input, class Tile, class Stash>
FBN_DEVICE Partial SumPart(const Problem& p, const ForwardArgs& args, const Tiling& t,
                           const Place& place, const Tile& tile, const Stash& stash) {
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  using Sums = BlockSums<Tile, false, kTwoPassThreads>;
  __shared__ typename Sums::Shared shared;
  const Input input(p, args.input_bias, t, place, tile);
  Sums sums(p, t, tile, shared);
  const auto load = [&](int k) {
    return tile.Has(k) ? stash.LoadFirst(k, args.x, tile.Index(k)) : Item{};
  };
  int due = sums.due();
  QueueOf<Stash::kIsJoined ? 8 : 4, Stash, decltype(load)>(StepsIn(t, place.part), load)
      .TakeAll([&](int k, const Item& item) {
        typename Math::Values x;
        stash.Keep(k, 0, item);
        Math::Unpack(input.Value(item), x);
        if constexpr (Tile::kIsRagged) {
          if (k == 0) sums.Start(x, tile.Owned(k));
        } else {
          if (k == 0) sums.Start(x);
        }
        if (k % 2 == 0 && k == due) {
          sums.Flush(false);
          due += sums.due();
        }
        AddItem(sums, tile, k, x, x);
      });
  sums.Flush(true);
  return TeamTotal<kTwoPassThreads>(sums);
}

template <class Input, class Tile, class Stash>
FBN_DEVICE Partial SumPart(const Problem& p, const BackwardArgs& args, const Tiling& t,
                           const Place& place, const Tile& tile, const Stash& stash) {
  using Items = BackwardItems<Tile, Stash>;
  using Sums = BlockSums<Tile, true, kTwoPassThreads>;
  __shared__ typename Sums::Shared shared;
  const Input input(p, args.input_bias, t, place, tile);
  Sums sums(p, t, tile, shared);
  const Items items(p, args, tile, stash);
  const auto load = [&](int k) { return items.template Load<false>(k); };
  QueueOf<Items::kBatch, Stash, decltype(load)> queue(StepsIn(t, place.part), load);
  const auto math = LoadArithmetic<Tile, BackwardArgs, RealOf<typename Tile::T>>(p, args, t, place,
                                                                                 tile, nullptr);
  const bool is_usual = Stash::kIsJoined || IsUsual(p, args);
  do {
    WithLoop<Input, Stash, BackwardArgs>(p, is_usual, [&](auto loop) {
      queue.Take(sums.due(), [&](int k, const auto& entry) {
        typename Items::Values centered, g;
        stash.Keep(k, 0, entry.x);
        stash.Keep(k, 1, entry.dy);
        items.ApplySlope(loop, input, math, k, entry, centered, g);
        AddItem(sums, tile, k, g, centered);
      });
    });
    sums.Flush(queue.IsOver());
  } while (!queue.IsOver());
  return TeamTotal<kTwoPassThreads>(sums);
}

// `prepare` gives the arithmetic, while the first loads are under way.
template <bool kAdds, class Tile, class Input, class Stash, class Prepare>
FBN_DEVICE void WritePart(const Problem& p, const ForwardArgs& args, const Tiling& t,
                          const Place& place, const Tile& tile, const Input& input,
                          const Stash& stash, bool blends, const Prepare& prepare) {
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  struct Entry {
    Item x, side;
  };
  uint8_t* const mask = kAdds ? MaskIn(p, args.reserve) : nullptr;
  if (place.slice == 0 && place.part == 0) ClearMaskPadding(p, t, mask);
  const int last = StepsIn(t, place.part) - 1;
  const auto load = [&](int n) {
    const int k = last - n;
    Entry entry{};
    if (tile.Has(k) && !stash.Has(k)) entry.x = stash.LoadLast(args.x, tile.Index(k));
    if (kAdds && tile.Has(k)) entry.side = stash.LoadLast(args.side_input, tile.Index(k));
    return entry;
  };
  constexpr int kBatch = kAdds && Tile::kVector > 1 && !Stash::kIsJoined ? 2 : 4;
  QueueOf<kBatch, Stash, decltype(load)> queue(last + 1, load);
  const Math math = prepare();
  const bool adds_after = kAdds && AddsAfter(p);
  WithLoop<Input, Stash, ForwardArgs>(p, !blends, [&](auto loop) {
    using Loop = decltype(loop);
    queue.TakeAll([&](int n, Entry entry) {
      const int k = last - n;
      stash.Restore(k, 0, entry.x);
      typename Math::Values y;
      const unsigned positive = math.Normalize(loop.activation, input.Value(entry.x),
                                               kAdds && !adds_after, entry.side, y);
      if (adds_after) FBN_UNROLLED(i, Tile::kVector) y[i] += entry.side[i];
      if (tile.Has(k)) StoreItem<Loop, Stash>(tile, k, y, args.blend, blends, args.y);
      if (!Loop::kIsUsual || std::is_same_v<Loop, UsualLoop<Relu>>) {
        if (mask) WriteMask(t, tile, k, mask, positive);
      }
    });
  });
}

template <bool kAdds, class Tile, class Input, class Stash, class Prepare>
FBN_DEVICE void WritePart(const Problem& p, const BackwardArgs& args, const Tiling& t,
                          const Place& place, const Tile& tile, Input& input, const Stash& stash,
                          bool blends, const Prepare& prepare) {
  using Math = ItemArithmetic<Tile>;
  using Items = BackwardItems<Tile, Stash>;
  const Items items(p, args, tile, stash);
  const int last = StepsIn(t, place.part) - 1;
  const auto load = [&](int n) { return items.template Load<true>(last - n); };
  QueueOf<Items::kBatch, Stash, decltype(load)> queue(last + 1, load);
  const Math math = prepare();
  const bool is_usual = Stash::kIsJoined || (!blends && IsUsual(p, args));
  WithLoop<Input, Stash, BackwardArgs>(p, is_usual, [&](auto loop) {
    using Loop = decltype(loop);
    queue.TakeAll([&](int n, typename Items::Entry entry) {
      const int k = last - n;
      stash.Restore(k, 0, entry.x);
      stash.Restore(k, 1, entry.dy);
      if (!tile.Has(k)) return;
      typename Math::Values centered, g, dx;
      items.ApplySlope(loop, input, math, k, entry, centered, g);
      if (!Input::kActivates && IsGrouped(p)) {
        math.InputGradientInGroup(centered, g, dx);
      } else {
        math.InputGradient(Loop::kIsUsual || p.training, centered, g, dx);
      }
      input.PassBack(entry.x, dx, Owned(tile, k));
      StoreItem<Loop, Stash>(tile, k, dx, args.data_blend, blends, args.dx);
      constexpr bool kMayAdd = !Loop::kIsUsual || std::is_same_v<Loop, UsualLoop<ReluByMask>> ||
                               std::is_same_v<Loop, UsualLoop<Identity>>;
      if (!kMayAdd || !args.dz) return;
      if (!Loop::kIsUsual && AddsAfter(p)) Math::Unpack(entry.dy, g);
      StoreItem<Loop, Stash>(tile, k, g, args.data_blend, blends, args.dz);
    });
  });
}

}  // namespace fbn::cuda
