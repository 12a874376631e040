// What the two-pass kernels do to x before the norm: nothing, or a bias and an activation.
#pragma once

#include "cc/cuda/common/compact_activation.cuh"
#include "cc/cuda/two_pass/block.cuh"

namespace fbn::cuda {

template <class AnyTile>
struct PlainInput {
  using Tile = AnyTile;
  using Item = typename ItemArithmetic<Tile>::Item;
  static constexpr bool kActivates = false;

  FBN_DEVICE PlainInput(const Problem& /*p*/, const void* /*bias*/, const Tiling& /*t*/,
                        const Place& /*place*/, const Tile& /*tile*/) {}

  static FBN_DEVICE AnyActivation After(const Problem& p) { return {p}; }
  FBN_DEVICE const Item& Value(const Item& x) const { return x; }
  FBN_DEVICE void PassBack(const Item& /*x*/, typename ItemArithmetic<Tile>::Values& /*dx*/,
                           unsigned /*owned*/ = 0) {}
  template <int kThreads>
  FBN_DEVICE void StoreBiasGradient(const Tiling& /*t*/, const Place& /*place*/,
                                    const Tile& /*tile*/, double* /*partials*/) const {}
};

template <class AnyTile>
class ActivatedInput {
 public:
  using Tile = AnyTile;
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  using Vector = Unpacked<typename Tile::T, Tile::kVector>;
  static constexpr bool kActivates = true;

  FBN_DEVICE ActivatedInput(const Problem& p, const void* bias, const Tiling& t, const Place& place,
                            const Tile& tile)
      : p_(p) {
    FBN_UNROLLED(i, Tile::kChannels)
    bias_[i] = LoadOr<typename Math::Real>(bias, place.Channel(p, t, tile.channel() + i), 0);
  }

  // The activation after the norm.
  static FBN_DEVICE Identity After(const Problem& /*p*/) { return {}; }

  FBN_DEVICE Vector Value(const Item& x) const {
    return With([&](auto activation) { return activation.Values(Biased(x)); });
  }

  // Turns the gradient of Value(x) into that of x.
  FBN_DEVICE void PassBack(const Item& x, typename Math::Values& dx,
                           unsigned owned = kWholeItem<Tile>) {
    Vector g;
    Math::Unpack(dx, g.values);
    g = With([&](auto activation) { return activation.Gradients(Biased(x), g); });
    FBN_UNROLLED(i, Tile::kVector) {
      dx[i] = g[i];
      if (owned & 1U << i) total_[i] += g[i];
    }
  }

  // The block's sums of all that was passed back, as the first term of a Partial.
  template <int kThreads>
  FBN_DEVICE void StoreBiasGradient(const Tiling& t, const Place& place, const Tile& tile,
                                    double* partials) const {
    using Sums = BlockSums<Tile, true, kThreads>;
    __shared__ typename Sums::Shared shared;
    Sums sums(p_, t, tile, shared);
    sums.Start(total_);
    if (tile.Has(0)) sums.Add(total_, {});
    sums.Flush(true);
    StorePartial<kThreads>(p_, t, place, TeamTotal<kThreads>(sums), partials);
  }

 private:
  template <class Function>
  FBN_DEVICE Vector With(const Function& function) const {
    return WithCompactActivation<FBN_ACTIVATION_RELU, Relu>(InputActivationOf(p_), function);
  }

  FBN_DEVICE Vector Biased(const Item& x) const {
    Vector v;
    FBN_UNROLLED(i, Tile::kVector) v.values[i] = x[i] + bias_[Tile::kChannels == 1 ? 0 : i];
    return v;
  }

  const Problem& p_;
  typename Math::Real bias_[Tile::kChannels];
  typename Math::Values total_ = {};
};

// Calls function(Tag<the problem's input step, on this tile>).
template <class Tile, class Function>
cudaError_t WithInput(const Problem& p, Tag<Tile> /*tile*/, const Function& function) {
  return ActivatesInput(p) ? function(Tag<ActivatedInput<Tile>>())
                           : function(Tag<PlainInput<Tile>>());
}

}  // namespace fbn::cuda
