// What the GPU keeps between a call's passes. A group norm has all of it for each sample.
#pragma once

#include "cc/core/arena.h"
#include "cc/core/groups.h"
#include "cc/core/pooling.h"
#include "cc/core/workspace.h"
#include "cc/cuda/common/coefficients.h"
#include "cc/cuda/common/tiling.h"

namespace fbn::cuda {

template <class Double>
FBN_HOST_DEVICE PartialTable<Double> TableOfSample(Double* tables, int64_t rows, int64_t channels,
                                                   int64_t sample) {
  return {tables + sample * rows * 3 * channels, rows, channels};
}

struct Workspace {
  // `p` is one sample's.
  Workspace(const Problem& p, int64_t samples, void* base) : channels(p.channels) {
    Arena arena(base);
    const int64_t rows = MostTableRows(p, samples),
                  of_winners = MostTableRows(WinnersProblem(p), samples);
    partials = arena.Take<double>(samples * PartialValues(p, rows, of_winners));
    merged = arena.Take<double>(IsGrouped(p) ? samples * 3 * p.channels : 0);
    coefficients = arena.Take<char>(samples * kCoefficients * VectorBytes(p));
    bytes = arena.bytes();
  }

  template <class Real>
  FBN_HOST_DEVICE Real* Coefficients(int64_t sample) const {
    return static_cast<Real*>(coefficients) + sample * kCoefficients * channels;
  }

  int64_t channels;
  double* partials;
  double* merged;  // A group norm's sums of each channel.
  void* coefficients;
  size_t bytes;
};

}  // namespace fbn::cuda
