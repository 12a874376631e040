// The step between the passes: from the parts' sums to the coefficients.
#pragma once

#include "cc/core/groups.h"
#include "cc/cuda/sums/sums.cuh"
#include "cc/cuda/two_pass/workspace.h"

namespace fbn::cuda {

// Into one channel's column of the coefficients.
template <class Real>
struct CoefficientWriter {
  FBN_DEVICE void operator()(const Affine<Real>& affine) const {
    column[kMean * channels] = affine.mean;
    column[kGain * channels] = affine.gain;
    column[kBias * channels] = affine.bias;
  }
  FBN_DEVICE void operator()(const Correction<Real>& correction) const {
    column[kSlope * channels] = correction.slope;
    column[kConstant * channels] = correction.constant;
  }

  Real* column;
  int64_t channels;
};

// Whole warps call it. Each aligned run of `lanes`, a power of two, shares a channel.
template <bool kBackward, class Table>
FBN_DEVICE Partial MergeParts(const Table& table, int64_t channel, int lanes) {
  constexpr int kBatch = 5;
  SumsOf<kBackward> sums;
  if (table.parts == 0) return {};
  const Partial lead = kBackward ? Partial() : table.Get(0, channel);
  const int lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
  for (int64_t first = 0; first < table.parts; first += kBatch * lanes) {
    Partial found[kBatch];
    FBN_UNROLLED(i, kBatch) {
      if (const int64_t part = first + i * lanes + lane; part < table.parts)
        found[i] = table.Get(part, channel);
    }
    // Only now, so that all these loads overlap.
    if (!kBackward && first == 0)
      sums.pivot = lead.count != 0 ? lead.first : PivotOf(table, channel);
    FBN_UNROLLED(i, kBatch) {
      if (first + i * lanes < table.parts) sums.Add(found[i]);
    }
  }
  AddAcrossLanes(lanes, sums.count, sums.first, sums.second);
  return sums.Finish();
}

// A group's channels, as the parts of one.
template <class Real, class Args>
struct GroupTable {
  FBN_DEVICE Partial Get(int64_t part, int64_t first) const {
    return ShareOfGroup<Real>(args, first + part, own.Get(0, first + part));
  }

  const Args& args;
  const PartialTable<double>& own;
  int64_t parts;
};

// A warp calls it. `index` counts the groups of all samples, whose tables have `rows` each.
template <class Real, class Args>
FBN_DEVICE void FinishGroup(const Problem& p, const Args& all, int64_t index, int64_t rows,
                            const Workspace& workspace) {
  const int64_t sample = index / p.grouping.groups, width = GroupWidth(p);
  const int64_t first = (index - sample * p.grouping.groups) * width, end = first + width;
  const Args args = ArgsOfSample(p, all, sample);
  const auto table = TableOfSample(workspace.partials, rows, p.channels, sample);
  const auto own = rows == 1 ? table : TableOfSample(workspace.merged, 1, p.channels, sample);
  const int lane = threadIdx.x % kWarp;
  int lanes = kWarp;
  while (lanes > 1 && kWarp / lanes < width) lanes /= 2;
  for (int64_t next = first; rows != 1 && next < end; next += kWarp / lanes) {
    const int64_t c = next + lane / lanes;
    const Partial sums = MergeParts<kIsBackward<Args>>(table, min(c, end - 1), lanes);
    if (c < end && lane % lanes == 0) own.Set(0, c, sums);
  }
  __syncwarp();
  const Partial group =
      MergeParts<kIsBackward<Args>>(GroupTable<Real, Args>{args, own, width}, first, kWarp);
  for (int64_t c = first + lane; c < end; c += kWarp) {
    const CoefficientWriter<Real> writer{workspace.Coefficients<Real>(sample) + c, p.channels};
    ResolveInGroup<Real>(p, args, c, own.Get(0, c), group, writer);
  }
}

}  // namespace fbn::cuda
