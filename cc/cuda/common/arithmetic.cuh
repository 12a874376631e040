// What happens to one item, for both the two-pass kernels and the ring.
#pragma once

#include "cc/core/activation.h"
#include "cc/core/channel.h"
#include "cc/cuda/common/coefficients.h"
#include "cc/cuda/common/tiles.cuh"

namespace fbn::cuda {

// The problem's activation, chosen anew for each item. One loop then serves many activations.
struct AnyActivation {
  const Problem& p;
};

// A slice's coefficients, in shared memory.
template <class Real>
struct SliceCoefficients {
  alignas(16) Real values[kCoefficients][kMostWidth];
  Real pivots[kMostWidth];  // What the ring's moments are shifted by.

  FBN_DEVICE void Set(int channel, const Affine<Real>& affine) {
    values[kMean][channel] = affine.mean;
    values[kGain][channel] = affine.gain;
    values[kBias][channel] = affine.bias;
  }
  FBN_DEVICE void Set(int channel, const Correction<Real>& correction) {
    values[kSlope][channel] = correction.slope;
    values[kConstant][channel] = correction.constant;
  }
};

// One thread's coefficients, in registers. Those that a kernel never uses cost nothing.
template <class Tile>
class ItemArithmetic {
 public:
  static constexpr int kVector = Tile::kVector;
  using T = typename Tile::T;
  using Real = RealOf<T>;
  using Item = Pack<T, kVector>;
  using Values = Real[kVector];

  FBN_DEVICE ItemArithmetic(const Tile& tile, const SliceCoefficients<Real>& slice) {
    FBN_UNROLLED(row, kCoefficients) {
      if constexpr (Tile::kLayout == Layout::kShortPlanes) {
        FBN_UNROLLED(i, kVector) k_[row][i] = slice.values[row][tile.channel(i)];
      } else {
        const auto* from = static_cast<const Real*>(__builtin_assume_aligned(
            &slice.values[row][tile.channel()], Tile::kChannels > 1 ? 16 : sizeof(Real)));
        FBN_UNROLLED(i, Tile::kChannels) k_[row][i] = from[i];
      }
    }
  }

  template <class X>
  static FBN_DEVICE void Unpack(const X& item, Values& values) {
    FBN_UNROLLED(i, kVector) values[i] = item[i];
  }

  // X is an Item, or what an input step has made of one.
  template <class X>
  FBN_DEVICE void Center(const X& x, Values& centered) const {
    FBN_UNROLLED(i, kVector) centered[i] = x[i] - K(kMean, i);
  }

  // Adds before the activation. Returns the ReLU mask's bits.
  template <class Activation, class X>
  FBN_DEVICE unsigned Normalize(Activation activation, const X& x, bool adds, const Item& side,
                                Values& y) const {
    Center(x, y);
    BeforeActivation(y, adds, side, y);
    unsigned positive = 0;
    FBN_UNROLLED(i, kVector) {
      if (y[i] > 0) positive |= 1U << i;
    }
    FBN_UNROLLED(i, kVector) y[i] = activation.Value(y[i]);
    return positive;
  }

  // Adds on the problem's side of the activation.
  FBN_DEVICE unsigned Normalize(AnyActivation any, const Item& x, bool adds, const Item& side,
                                Values& y) const {
    const bool adds_after = adds && AddsAfter(any.p);
    const unsigned positive = Normalize(Identity(), x, adds && !adds_after, side, y);
    WithActivation<T>(ActivationOf(any.p), [&](auto activation) {
      FBN_UNROLLED(i, kVector) y[i] = activation.Value(y[i]);
    });
    if (adds_after) FBN_UNROLLED(i, kVector) y[i] += side[i];
    return positive;
  }

  FBN_DEVICE void BeforeActivation(const Values& centered, bool adds, const Item& side,
                                   Values& v) const {
    FBN_UNROLLED(i, kVector) v[i] = fma(centered[i], K(kGain, i), K(kBias, i));
    if (adds) FBN_UNROLLED(i, kVector) v[i] += side[i];
  }

  // Turns what came before the activation into dy times its slope. Dy is Item or Values.
  template <class Activation, class Dy>
  static FBN_DEVICE void ApplySlope(Activation activation, const Dy& dy, Values& g) {
    FBN_UNROLLED(i, kVector) g[i] = Gradient(activation, g[i], dy[i]);
  }

  template <class Dy>
  static FBN_DEVICE void ApplySlope(AnyActivation any, const Dy& dy, Values& g) {
    WithActivation<T>(ActivationOf(any.p), [&](auto activation) { ApplySlope(activation, dy, g); });
  }

  static FBN_DEVICE void GateByMask(unsigned positive, const Item& dy, Values& g) {
    Unpack(dy, g);
    FBN_UNROLLED(i, kVector) {
      if (!(positive & 1U << i)) g[i] = 0;
    }
  }

  FBN_DEVICE void InputGradient(bool training, const Values& centered, const Values& g,
                                Values& dx) const {
    FBN_UNROLLED(i, kVector) {
      dx[i] = training ? fma(fma(centered[i], K(kSlope, i), g[i]), K(kGain, i), K(kConstant, i))
                       : g[i] * K(kGain, i);
    }
  }

  // With the Correction of cc/core/groups.h.
  FBN_DEVICE void InputGradientInGroup(const Values& centered, const Values& g, Values& dx) const {
    FBN_UNROLLED(i, kVector)
    dx[i] = fma(g[i], K(kGain, i), fma(centered[i], K(kSlope, i), K(kConstant, i)));
  }

 private:
  FBN_DEVICE Real K(Coefficient row, int i) const { return k_[row][Tile::kChannels == 1 ? 0 : i]; }

  Real k_[kCoefficients][Tile::kChannels];
};

}  // namespace fbn::cuda
