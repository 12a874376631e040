// The two passes over a slice in the one-kernel path, for forward and for backward.
#pragma once

#include "cc/cuda/common/arithmetic.cuh"
#include "cc/cuda/common/mask.cuh"
#include "cc/cuda/ring/item_ring.cuh"

namespace fbn::cuda {

template <class Tile, bool kAdds>
struct RingForward {
  using Args = ForwardArgs;
  using Math = ItemArithmetic<Tile>;
  using Real = typename Math::Real;
  using Item = typename Math::Item;
  using Items = ItemRing<Tile, false, kAdds>;
  using Channel = ForwardChannel<Real>;

  static FBN_DEVICE Items MakeRing(const Problem& /*p*/, const Args& args, const RingPlan& plan,
                                   const Tile& tile, int steps, void* shared) {
    return {plan, tile, steps, shared, args.x, args.side_input, nullptr};
  }

  static FBN_DEVICE Channel LoadChannel(const Problem& /*p*/, const Args& args, int64_t channel) {
    return {args, channel};
  }

  template <class Sums>
  static FBN_DEVICE void Sum(const Problem& /*p*/, const Tile& /*tile*/,
                             const SliceCoefficients<Real>& /*slice*/, Items& ring, Sums& sums) {
    typename Math::Values x;
    Math::Unpack(ring.FirstItem(), x);
    sums.Start(x);
    do {
      ring.FirstPass(sums.due(), [&](int /*k*/, const auto& entry) {
        Math::Unpack(entry.items[0], x);
        sums.Add(x, x);
      });
      sums.Flush(ring.FirstPassIsOver());
    } while (!ring.FirstPassIsOver());
  }

  static FBN_DEVICE void Write(const Problem& p, const Args& args, const Tiling& t,
                               const Tile& tile, const Math& math, Items& ring) {
    uint8_t* mask = kAdds ? MaskIn(p, args.reserve) : nullptr;
    WithActivation(p, [&](auto activation) {
      ring.SecondPass([&](int k, const auto& entry, const Item& side) {
        typename Math::Values y;
        const unsigned positive = math.Normalize(activation, entry.items[0], kAdds, side, y);
        StoreEvictFirst(tile.Has(k), static_cast<typename Tile::T*>(args.y) + tile.Index(k),
                        Item::Round(y));
        if (std::is_same_v<decltype(activation), Relu> && mask) {
          WriteMask<Tile::kVector>(t, mask, tile.MaskBit(k), positive, tile.Has(k));
        }
      });
    });
  }
};

// With kAdds, the problem keeps a mask. An add with no activation needs none.
template <class Tile, bool kAdds>
struct RingBackward {
  using Args = BackwardArgs;
  using Math = ItemArithmetic<Tile>;
  using Real = typename Math::Real;
  using Item = typename Math::Item;
  using Values = typename Math::Values;
  using Items = ItemRing<Tile, true, kAdds>;
  using Channel = BackwardChannel<Real>;

  static FBN_DEVICE Items MakeRing(const Problem& p, const Args& args, const RingPlan& plan,
                                   const Tile& tile, int steps, void* shared) {
    return {plan, tile, steps, shared, args.x, args.dy, MaskIn(p, args.reserve)};
  }

  static FBN_DEVICE Channel LoadChannel(const Problem& p, const Args& args, int64_t channel) {
    return {p, args, channel};
  }

  // Calls pass(activation, gate), where gate(k, entry, centered, g) computes the last two.
  template <class Pass>
  static FBN_DEVICE void WithGate(const Problem& p, const Math& math, const Tile& tile,
                                  const Pass& pass) {
    const auto run = [&](auto activation) {
      pass(activation, [&](int k, const typename Items::Entry& entry, Values& centered, Values& g) {
        math.Center(entry.items[0], centered);
        if (kAdds) return Math::GateByMask(entry.mask >> (tile.MaskBit(k) & 31), entry.items[1], g);
        math.Gate(activation, centered, false, {}, entry.items[1], g);
      });
    };
    if constexpr (kAdds) {
      run(Relu());
    } else {
      WithActivation(p, run);
    }
  }

  template <class Sums>
  static FBN_DEVICE void Sum(const Problem& p, const Tile& tile,
                             const SliceCoefficients<Real>& slice, Items& ring, Sums& sums) {
    const Math math(tile, slice);
    do {
      WithGate(p, math, tile, [&](auto /*activation*/, const auto& gate) {
        ring.FirstPass(sums.due(), [&](int k, const auto& entry) {
          Values centered, g;
          gate(k, entry, centered, g);
          sums.Add(g, centered);
        });
      });
      sums.Flush(ring.FirstPassIsOver());
    } while (!ring.FirstPassIsOver());
  }

  static FBN_DEVICE void Write(const Problem& p, const Args& args, const Tiling& /*t*/,
                               const Tile& tile, const Math& math, Items& ring) {
    using T = typename Tile::T;
    WithGate(p, math, tile, [&](auto activation, const auto& gate) {
      ring.SecondPass([&](int k, const auto& entry, const Item& /*side*/) {
        Values centered, g, dx;
        gate(k, entry, centered, g);
        math.InputGradient(true, centered, g, dx);
        StoreEvictFirst(tile.Has(k), static_cast<T*>(args.dx) + tile.Index(k), Item::Round(dx));
        if (kAdds || std::is_same_v<decltype(activation), Identity>)
          StoreEvictFirst(tile.Has(k) & (args.dz != nullptr),
                          static_cast<T*>(args.dz) + tile.Index(k), Item::Round(g));
      });
    });
  }
};

}  // namespace fbn::cuda
