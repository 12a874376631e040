// A group norm is a batch norm of each sample alone, whose channels merge their sums between the
// two passes. So the passes are batch norm's own, and only that step is here.
//
// Each sample has a part of the reserve, which holds:
//   the reserve of reserve.h, padded to 8 bytes
//   double[channels]  how far each channel's own mean lies from its group's
#pragma once

#include <algorithm>

#include "cc/core/channel.h"
#include "cc/core/reserve.h"

namespace fbn {

constexpr Problem SampleOfGroups(Problem p) {
  p.outer /= std::max<int64_t>(p.grouping.samples, 1);
  p.grouping.samples = 1;
  return p;
}

constexpr int64_t GroupWidth(const Problem& p) { return p.channels / p.grouping.groups; }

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
FBN_HOST_DEVICE void Advance(size_t bytes, Void*&... buffers) {
  const auto moved = [bytes](const void* at) { return static_cast<const char*>(at) + bytes; };
  ((buffers = buffers ? const_cast<char*>(moved(buffers)) : nullptr), ...);
}

template <class Args>
FBN_HOST_DEVICE Args ArgsOfSample(const Problem& sample, Args args, int64_t index) {
  Advance(index * TensorBytes(sample), args.x, args.side_input, args.y);
  if constexpr (kIsBackward<Args>) {
    Advance(index * TensorBytes(sample), args.dy, args.dx, args.dz);
  }
  Advance(index * VectorBytes(sample), args.mean, args.variance, args.saved_mean,
          args.saved_inv_variance, args.shift, args.dshift);
  Advance(index * SampleReserveBytes(sample), args.reserve);
  return args;
}

// Below, args are one sample's, and `own` has the sums of its channel c.

// What the channel adds to doffset and dscale.
template <class Real>
FBN_HOST_DEVICE Partial ShareOfParameters(const BackwardArgs& args, int64_t c, const Partial& own) {
  const double centered = own.second - LoadOr<double>(args.reserve, c, 0) * own.first;
  return {own.count, own.first, centered * LoadOr<Real>(args.saved_inv_variance, c, 0)};
}

template <class Real>
FBN_HOST_DEVICE double GainOf(const BackwardArgs& args, int64_t c) {
  return LoadOr<Real>(args.scale, c, 1) * LoadOr<Real>(args.saved_inv_variance, c, 0);
}

// What it adds to its group. These merge as the parts of a channel do.
template <class Real>
FBN_HOST_DEVICE Partial ShareOfGroup(const ForwardArgs& args, int64_t c, const Partial& own) {
  return {own.count, own.first + LoadOr<Real>(args.shift, c, 0), own.second};
}

template <class Real>
FBN_HOST_DEVICE Partial ShareOfGroup(const BackwardArgs& args, int64_t c, const Partial& own) {
  const Partial share = ShareOfParameters<Real>(args, c, own);
  const double gain = GainOf<Real>(args, c);
  return {own.count, gain * share.first, gain * share.second};
}

// Stores what the `group`'s merged shares give, and calls use(the channel's Affine).
template <class Real, class Use>
FBN_HOST_DEVICE void ResolveInGroup(const Problem& sample, const ForwardArgs& args, int64_t c,
                                    const Partial& own, const Partial& group, const Use& use) {
  const Partial seen{group.count, group.first - LoadOr<Real>(args.shift, c, 0), group.second};
  ResolveChannel<Real>(sample, args, c, seen, use);
  void* distances = args.reserve;
  Advance(DistancesOffset(sample), distances);
  StoreIfWanted<double>(distances, c, own.first - seen.first);
}

// Stores dshift, and calls use(each kind of coefficient). Since a scale may be 0, the Correction is
// not multiplied by the gain here: dx = g * gain + (x - mean) * slope + constant.
template <class Real, class Use>
FBN_HOST_DEVICE void ResolveInGroup(const Problem& sample, const BackwardArgs& args, int64_t c,
                                    const Partial& own, const Partial& group, const Use& use) {
  const auto count = static_cast<double>(ValuesPerChannel(sample));
  const double residual = LoadOr<double>(args.reserve, c, 0);
  const double share = -1 / (count * static_cast<double>(GroupWidth(sample)));
  const double slope = share * group.second * LoadOr<Real>(args.saved_inv_variance, c, 0);
  const double constant = share * group.first - slope * residual;
  const Correction<Real> rounded{static_cast<Real>(slope), static_cast<Real>(constant)};
  use(rounded);
  use(BackwardChannel<Real>(sample, args, c).affine());
  const void* distances = args.reserve;
  Advance(DistancesOffset(sample), distances);
  // In a group of one channel the terms cancel. Their rounding is kept, as in SumOfDx.
  const double centered = LoadOr<double>(distances, c, 0) + residual;
  const double pull = count * (rounded.slope * centered + rounded.constant);
  StoreIfWanted<Real>(args.dshift, c,
                      count == 0 ? 0 : std::fma(GainOf<Real>(args, c), own.first, pull));
}

}  // namespace fbn
