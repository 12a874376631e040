// A group norm is a batch norm of each sample alone, whose channels merge their sums between the
// two passes. So the passes are batch norm's own, and only that step is here.
//
// Each sample has a part of the reserve, which holds:
//   the reserve of reserve.h, padded to 8 bytes
//   double[channels]  how far each channel's own mean lies from its group's
#pragma once

#include <algorithm>
#include <type_traits>

#include "cc/core/channel.h"
#include "cc/core/reserve.h"

namespace fbn {

constexpr Problem SampleOfGroups(Problem p) {
  p.outer /= std::max<int64_t>(p.grouping.samples, 1);
  p.grouping.samples = 1;
  return p;
}

// These two take one sample's problem. A replay reads the reserve that training wrote.
constexpr size_t DistancesOffset(Problem sample) {
  sample.training = 1;
  return RoundUp(ReserveBytes(sample), sizeof(double));
}
constexpr size_t SampleReserveBytes(const Problem& sample) {
  return DistancesOffset(sample) + sample.channels * sizeof(double);
}

// Of either kind of norm.
constexpr size_t WholeReserveBytes(const Problem& p) {
  if (!IsGrouped(p)) return ReserveBytes(p);
  return p.grouping.samples * SampleReserveBytes(SampleOfGroups(p));
}

// Moves each buffer that is there on by `bytes`.
template <class... Void>
void Advance(size_t bytes, Void*&... buffers) {
  const auto moved = [bytes](const void* at) { return static_cast<const char*>(at) + bytes; };
  ((buffers = buffers ? const_cast<char*>(moved(buffers)) : nullptr), ...);
}

template <class Args>
Args ArgsOfSample(const Problem& sample, Args args, int64_t index) {
  Advance(index * TensorBytes(sample), args.x, args.side_input, args.y);
  if constexpr (std::is_same_v<Args, BackwardArgs>) {
    Advance(index * TensorBytes(sample), args.dy, args.dx, args.dz);
  }
  Advance(index * VectorBytes(sample), args.mean, args.variance, args.saved_mean,
          args.saved_inv_variance, args.shift, args.dshift);
  Advance(index * SampleReserveBytes(sample), args.reserve);
  return args;
}

// `own` has the moments of each of a sample's channels. This stores what the group's give, and
// calls use(channel, its Affine).
template <class Real, class Use>
void ResolveGroup(const Problem& sample, const ForwardArgs& args, int64_t group,
                  const PartialTable<double>& own, const Use& use) {
  const int64_t width = sample.channels / sample.grouping.groups, first = group * width;
  const auto shift = [&](int64_t c) -> double { return LoadOr<Real>(args.shift, c, 0); };
  MomentSums sums{own.Get(0, first).first + shift(first)};
  for (int64_t c = first; c < first + width; ++c) {
    const Partial moments = own.Get(0, c);
    sums.Add({moments.count, moments.first + shift(c), moments.second});
  }
  const Partial total = sums.Finish();
  void* distances = args.reserve;
  Advance(DistancesOffset(sample), distances);
  for (int64_t c = first; c < first + width; ++c) {
    const Partial seen{total.count, total.first - shift(c), total.second};
    ResolveChannel<Real>(sample, args, c, seen, [&](const auto& found) { use(c, found); });
    StoreIfWanted<double>(distances, c, own.Get(0, c).first - seen.first);
  }
}

// `own` has each channel's gradient sums, and then its shares of doffset and dscale. This stores
// dshift, and calls use(channel, its Correction). Since a scale may be 0, that is not multiplied by
// the gain here: dx = g * gain + (x - mean) * slope + constant.
template <class Real, class Use>
void ResolveGroup(const Problem& sample, const BackwardArgs& args, int64_t group,
                  const PartialTable<double>& own, const Use& use) {
  const int64_t width = sample.channels / sample.grouping.groups, first = group * width;
  const auto count = static_cast<double>(ValuesPerChannel(sample));
  const auto residual = [&](int64_t c) { return LoadOr<double>(args.reserve, c, 0); };
  const Real inv_variance = LoadOr<Real>(args.saved_inv_variance, first, 0);
  const auto gain = [&](int64_t c) -> double {
    return LoadOr<Real>(args.scale, c, 1) * inv_variance;
  };
  double of_mean = 0, of_variance = 0;
  for (int64_t c = first; c < first + width; ++c) {
    const Partial sums = own.Get(0, c);
    const double dscale = (sums.second - residual(c) * sums.first) * inv_variance;
    own.Set(0, c, {count, sums.first, dscale});
    of_mean += gain(c) * sums.first;
    of_variance += gain(c) * dscale;
  }
  const double share = -1 / (count * static_cast<double>(width));
  const double slope = share * of_variance * inv_variance;
  const void* distances = args.reserve;
  Advance(DistancesOffset(sample), distances);
  for (int64_t c = first; c < first + width; ++c) {
    const double constant = share * of_mean - slope * residual(c);
    const Correction<Real> rounded{static_cast<Real>(slope), static_cast<Real>(constant)};
    use(c, rounded);
    // In a group of one channel the terms cancel. Their rounding is kept, as in SumOfDx.
    const double centered = LoadOr<double>(distances, c, 0) + residual(c);
    const double pull = count * (rounded.slope * centered + rounded.constant);
    StoreIfWanted<Real>(args.dshift, c, std::fma(gain(c), own.Get(0, c).first, pull));
  }
}

}  // namespace fbn
