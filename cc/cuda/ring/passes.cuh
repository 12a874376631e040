// The two passes over a slice in the one-kernel path, for forward and for backward.
#pragma once

#include "cc/cuda/common/arithmetic.cuh"
#include "cc/cuda/common/mask.cuh"
#include "cc/cuda/ring/item_ring.cuh"

namespace fbn::cuda {

// Calls function(the activation). Each common one gets a loop of its own, with no branch in it.
// The smooth ones are bound by arithmetic, and so need it, only where nothing is added.
template <class T, bool kAdds, class Function>
FBN_DEVICE void WithLoopFor(const Problem& p, const Function& function) {
  const bool adds_after = kAdds && AddsAfter(p);
  if (!adds_after) {
    if (p.activation == FBN_ACTIVATION_RELU) return function(Relu());
    if (p.activation == FBN_ACTIVATION_NONE) return function(Identity());
    if (p.activation == FBN_ACTIVATION_RELU6) return function(Relu6());
    if (p.activation == FBN_ACTIVATION_SILU) return function(Silu());
  }
  if constexpr (!kAdds) {
    if (p.activation == FBN_ACTIVATION_GELU) return function(Gelu<sizeof(T) == 2>());
    if (p.activation == FBN_ACTIVATION_GELU_TANH) return function(GeluTanh());
    if (p.activation == FBN_ACTIVATION_MISH) return function(Mish());
  }
  function(AnyActivation{p});
}

template <class Tile, RingExtra kExtra>
struct RingForward {
  static constexpr bool kAdds = kExtra == RingExtra::kSideInput;
  using Args = ForwardArgs;
  using Math = ItemArithmetic<Tile>;
  using Real = typename Math::Real;
  using Item = typename Math::Item;
  using Items = ItemRing<Tile, false, kExtra>;
  using Channel = ForwardChannel<Real>;

  static FBN_DEVICE Items MakeRing(const Problem& /*p*/, const Args& args, const RingPlan& plan,
                                   const Tile& tile, int steps, void* shared) {
    return {plan, tile, steps, shared, args.x, nullptr, args.side_input, nullptr};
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
        Math::Unpack(entry.items[kX], x);
        sums.Add(x, x);
      });
      sums.Flush(ring.FirstPassIsOver());
    } while (!ring.FirstPassIsOver());
  }

  static FBN_DEVICE void Write(const Problem& p, const Args& args, const Tiling& t,
                               const Tile& tile, const Math& math, Items& ring) {
    uint8_t* mask = kAdds ? MaskIn(p, args.reserve) : nullptr;
    WithLoopFor<typename Tile::T, kAdds>(p, [&](auto activation) {
      ring.SecondPass([&](int k, const auto& entry, const Item& side) {
        typename Math::Values y;
        const unsigned positive = math.Normalize(activation, entry.items[kX], kAdds, side, y);
        StoreEvictFirst(tile.Has(k), static_cast<typename Tile::T*>(args.y) + tile.Index(k),
                        Item::Round(y));
        if (std::is_same_v<decltype(activation), Relu> && mask) {
          WriteMask(t, tile, k, mask, positive);
        }
      });
    });
  }
};

// It writes dz only for an add before the activation.
template <class Tile, RingExtra kExtra>
struct RingBackward {
  using Args = BackwardArgs;
  using Math = ItemArithmetic<Tile>;
  using Real = typename Math::Real;
  using Item = typename Math::Item;
  using Values = typename Math::Values;
  using Items = ItemRing<Tile, true, kExtra>;
  using Channel = BackwardChannel<Real>;

  static FBN_DEVICE Items MakeRing(const Problem& p, const Args& args, const RingPlan& plan,
                                   const Tile& tile, int steps, void* shared) {
    return {plan, tile, steps, shared, args.x, args.dy, args.side_input, MaskIn(p, args.reserve)};
  }

  static FBN_DEVICE Channel LoadChannel(const Problem& p, const Args& args, int64_t channel) {
    return {p, args, channel};
  }

  // Calls pass(activation, gate), where apply_slope(k, entry, centered, g) computes the last two.
  template <class Pass>
  static FBN_DEVICE void WithSlope(const Problem& p, const Math& math, const Tile& tile,
                                   const Pass& pass) {
    const auto run = [&](auto activation) {
      pass(activation, [&](int k, const typename Items::Entry& entry, Values& centered, Values& g) {
        math.Center(entry.items[kX], centered);
        if constexpr (kExtra == RingExtra::kMask) {
          return Math::GateByMask(entry.mask >> (tile.MaskBit(k) & 31), entry.items[kDy], g);
        } else if constexpr (kExtra == RingExtra::kSideInput) {
          math.BeforeActivation(centered, true, entry.items[kSide], g);
        } else {
          math.BeforeActivation(centered, false, {}, g);
        }
        Math::ApplySlope(activation, entry.items[kDy], g);
      });
    };
    if constexpr (kExtra == RingExtra::kMask) {
      run(Relu());
    } else if constexpr (kExtra == RingExtra::kSideInput) {
      run(AnyActivation{p});
    } else {
      WithLoopFor<typename Tile::T, false>(p, run);
    }
  }

  template <class Sums>
  static FBN_DEVICE void Sum(const Problem& p, const Tile& tile,
                             const SliceCoefficients<Real>& slice, Items& ring, Sums& sums) {
    const Math math(tile, slice);
    do {
      WithSlope(p, math, tile, [&](auto /*activation*/, const auto& apply_slope) {
        ring.FirstPass(sums.due(), [&](int k, const auto& entry) {
          Values centered, g;
          apply_slope(k, entry, centered, g);
          sums.Add(g, centered);
        });
      });
      sums.Flush(ring.FirstPassIsOver());
    } while (!ring.FirstPassIsOver());
  }

  static FBN_DEVICE void Write(const Problem& p, const Args& args, const Tiling& /*t*/,
                               const Tile& tile, const Math& math, Items& ring) {
    using T = typename Tile::T;
    WithSlope(p, math, tile, [&](auto activation, const auto& apply_slope) {
      ring.SecondPass([&](int k, const auto& entry, const Item& /*side*/) {
        Values centered, g, dx;
        apply_slope(k, entry, centered, g);
        math.InputGradient(true, centered, g, dx);
        StoreEvictFirst(tile.Has(k), static_cast<T*>(args.dx) + tile.Index(k), Item::Round(dx));
        if (kExtra != RingExtra::kNothing || std::is_same_v<decltype(activation), Identity>)
          StoreEvictFirst(tile.Has(k) & (args.dz != nullptr),
                          static_cast<T*>(args.dz) + tile.Index(k), Item::Round(g));
      });
    });
  }
};

}  // namespace fbn::cuda
