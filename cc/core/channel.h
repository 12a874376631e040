// All arithmetic that happens once per channel, for every back end. The table of semantics in
// docs/numerics.md is implemented here.
#pragma once

#include <cmath>
#include <limits>

#include "cc/core/partials.h"
#include "cc/core/problem.h"
#include "cc/core/variance.h"

namespace fbn {

// normalized = (x - mean) * gain + bias. Subtracting first keeps a large mean from swamping x.
template <class Real>
struct Affine {
  Real mean;
  Real gain;
  Real bias;
};

// dx = (g + (x - mean) * slope) * gain + constant: what the batch's statistics add to the gradient.
// With the gain inside it, the slope of a widely spread x would underflow.
template <class Real>
struct Correction {
  Real slope;
  Real constant;
};

template <class Real>
FBN_HOST_DEVICE Real LoadOr(const void* vector, int64_t channel, Real absent) {
  return vector ? static_cast<const Real*>(vector)[channel] : absent;
}

template <class Real>
FBN_HOST_DEVICE void StoreIfWanted(void* vector, int64_t channel, double value) {
  if (vector) static_cast<Real*>(vector)[channel] = static_cast<Real>(value);
}

// What normalizes one channel. Backward builds the same Affine from the same values as forward,
// bit for bit, so both put an element on the same side of a kink.
template <class Real>
struct Normalization {
  Real scale;
  Real offset;
  Real mean;
  Real residual;  // The exact mean minus `mean`.
  Real inv_variance;

  FBN_HOST_DEVICE Affine<Real> affine() const {
    const Real gain = scale * inv_variance;
    return {mean, gain, std::fma(-residual, gain, offset)};
  }
};

// Inference. Args is ForwardArgs or BackwardArgs.
template <class Real, class Args>
FBN_HOST_DEVICE Normalization<Real> GivenNormalization(const Problem& p, const Args& args,
                                                       int64_t channel) {
  const Real variance = static_cast<const Real*>(args.variance)[channel];
  const double residual = p.replays ? LoadOr<double>(args.reserve, channel, 0) : 0;
  return {LoadOr<Real>(args.scale, channel, 1), LoadOr<Real>(args.offset, channel, 0),
          static_cast<const Real*>(args.mean)[channel], static_cast<Real>(residual),
          p.replays ? variance : static_cast<Real>(VarianceToInvVariance{p.epsilon}(variance))};
}

// Training forward. Loading is apart from the rest so that a GPU can do it while it waits.
template <class Real>
class ForwardChannel {
 public:
  FBN_HOST_DEVICE ForwardChannel(const ForwardArgs& args, int64_t channel)
      : channel_(channel),
        normalization_{LoadOr<Real>(args.scale, channel, 1), LoadOr<Real>(args.offset, channel, 0)},
        old_mean_(LoadOr<Real>(args.mean, channel, kNan)),
        old_variance_(LoadOr<Real>(args.variance, channel, kNan)),
        cancelled_bias_(LoadOr<Real>(args.cancelled_bias, channel, 0)) {}

  FBN_HOST_DEVICE Affine<Real> Resolve(const Problem& p, const Partial& moments) {
    const double variance = moments.second / moments.count;
    const bool finite = std::isfinite(moments.first + cancelled_bias_) && std::isfinite(variance);
    count_ = moments.count;
    // Merging the parts' means leaves noise far below what float32 sums resolve. It shows only
    // where the mean is 0.
    const bool is_noise = sizeof(Real) == 4 && moments.first * moments.first < 0x1p-90 * variance;
    mean_ = !finite ? kNan : (is_noise ? 0 : moments.first);
    variance_ = finite ? variance : kNan;
    normalization_.mean = static_cast<Real>(mean_);
    normalization_.residual = static_cast<Real>(mean_ - normalization_.mean);
    // A lone value normalizes to 0, even where that is 0 / 0.
    const bool lone = finite && count_ == 1 && p.epsilon == 0;
    normalization_.inv_variance =
        lone ? 0 : static_cast<Real>(VarianceToInvVariance{p.epsilon}(variance_));
    return normalization_.affine();
  }

  // After Resolve.
  FBN_HOST_DEVICE void Store(const Problem& p, const ForwardArgs& args) const {
    StoreIfWanted<Real>(args.saved_mean, channel_, normalization_.mean);
    StoreIfWanted<Real>(args.saved_inv_variance, channel_, normalization_.inv_variance);
    StoreIfWanted<double>(args.reserve, channel_, normalization_.residual);
    StoreRunning(p, args, mean_ + cancelled_bias_,
                 variance_ * (p.bessel ? BesselCorrection(count_) : 1));
  }

  FBN_HOST_DEVICE void StoreRunning(const Problem& p, const ForwardArgs& args, double batch_mean,
                                    double batch_variance) const {
    const bool usable = std::isfinite(batch_mean) && std::isfinite(batch_variance);
    StoreIfWanted<Real>(args.running_mean, channel_,
                        usable ? Average(p, old_mean_, batch_mean) : old_mean_);
    StoreIfWanted<Real>(args.running_variance, channel_,
                        usable ? Average(p, old_variance_, batch_variance) : old_variance_);
  }

 private:
  static constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();

  static FBN_HOST_DEVICE double Average(const Problem& p, double old, double batch) {
    return p.factor == 1 ? batch : (1 - p.factor) * old + p.factor * batch;
  }

  int64_t channel_;
  Normalization<Real> normalization_;
  Real old_mean_;
  Real old_variance_;
  Real cancelled_bias_;
  double count_ = 0;
  double mean_ = 0;
  double variance_ = 0;
};

template <class Real>
FBN_HOST_DEVICE void StoreBlended(void* vector, int64_t channel, double value,
                                  const fbn_blend& blend) {
  if (!vector) return;
  Real& destination = static_cast<Real*>(vector)[channel];
  destination =
      static_cast<Real>(blend.alpha * value + (blend.beta == 0 ? 0 : blend.beta * destination));
}

template <class Real>
class BackwardChannel {
 public:
  FBN_HOST_DEVICE BackwardChannel(const Problem& p, const BackwardArgs& args, int64_t channel)
      : channel_(channel),
        normalization_(p.training ? Saved(args, channel)
                                  : GivenNormalization<Real>(p, args, channel)),
        residual_(p.training ? LoadOr<double>(args.reserve, channel, 0) : 0) {}

  FBN_HOST_DEVICE Affine<Real> affine() const {
    Normalization<Real> whole = normalization_;
    whole.residual = static_cast<Real>(residual_);
    return whole.affine();
  }

  FBN_HOST_DEVICE Correction<Real> Resolve(const Problem& /*p*/, const Partial& sums) {
    sums_ = sums;
    const double share = -1 / sums.count;
    const double slope = share * normalization_.inv_variance * ScaleGradient();
    const double constant = (share * sums.first - slope * residual_) * affine().gain;
    return {static_cast<Real>(slope), static_cast<Real>(constant)};
  }

  // After Resolve.
  FBN_HOST_DEVICE void Store(const Problem& /*p*/, const BackwardArgs& args) const {
    StoreBlended<Real>(args.dscale, channel_, ScaleGradient(), args.parameter_blend);
    StoreBlended<Real>(args.doffset, channel_, sums_.first, args.parameter_blend);
    if (args.dcancelled_bias) static_cast<Real*>(args.dcancelled_bias)[channel_] = SumOfDx();
  }

 private:
  static FBN_HOST_DEVICE Normalization<Real> Saved(const BackwardArgs& args, int64_t channel) {
    return {LoadOr<Real>(args.scale, channel, 1), LoadOr<Real>(args.offset, channel, 0),
            static_cast<const Real*>(args.saved_mean)[channel], 0,
            static_cast<const Real*>(args.saved_inv_variance)[channel]};
  }

  FBN_HOST_DEVICE double ScaleGradient() const {
    if (sums_.count == 0) return 0;  // An empty batch's statistics are NaN.
    const double centered = residual_ == 0 ? sums_.second : sums_.second - residual_ * sums_.first;
    return centered * normalization_.inv_variance;
  }

  // In training its terms cancel, and only their rounding is left. That must not be dropped: an
  // optimizer that divides by the gradient's norm would turn exact zeros into NaN.
  FBN_HOST_DEVICE Real SumOfDx() const {
    if (sums_.count == 0) return 0;
    const Real gain = normalization_.scale * normalization_.inv_variance;
    const auto rounding = [gain](Real sum) { return std::fma(gain, sum, -(gain * sum)); };
    return rounding(static_cast<Real>(sums_.first)) + rounding(static_cast<Real>(ScaleGradient()));
  }

  int64_t channel_;
  Normalization<Real> normalization_;
  double residual_;  // Kept as loaded: a GPU would wait for the load to convert it.
  Partial sums_;
};

// Stores what a channel's sums give, and calls use(each kind of coefficient for the second pass).
template <class Real, class Use>
FBN_HOST_DEVICE void ResolveChannel(const Problem& p, const ForwardArgs& args, int64_t index,
                                    const Partial& sums, const Use& use) {
  ForwardChannel<Real> channel(args, index);
  use(channel.Resolve(p, sums));
  channel.Store(p, args);
}

template <class Real, class Use>
FBN_HOST_DEVICE void ResolveChannel(const Problem& p, const BackwardArgs& args, int64_t index,
                                    const Partial& sums, const Use& use) {
  BackwardChannel<Real> channel(p, args, index);
  use(channel.Resolve(p, sums));
  use(channel.affine());
  channel.Store(p, args);
}

// Whether backward must reduce over the batch.
constexpr bool NeedsGradientSums(const Problem& p, const BackwardArgs& args) {
  return p.training || args.dscale || args.doffset;
}

}  // namespace fbn
