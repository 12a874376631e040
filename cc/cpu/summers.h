// The two kinds of summer that a Reduction runs.
#pragma once

#include "cc/core/activation.h"
#include "cc/cpu/reduction.h"

namespace fbn::cpu {

// One coefficient, for each column of a piece.
template <class Real>
struct ColumnValues {
  void Fill(const void* channels, int64_t channel, int64_t column, int64_t count) {
    std::fill_n(values + column, count, static_cast<const Real*>(channels)[channel]);
  }

  alignas(64) Real values[kMostColumns] = {};
};

template <class Real>
struct MomentSummer {
  using Sums = MomentSums;

  double Prepare(int64_t channel, int64_t index, int64_t column, int64_t count) {
    auto pivot = static_cast<Real>(kernels.element(x, index));
    if (!ActivatesInput(p)) return pivot;
    input_bias.Fill(channels.input_bias, channel, column, count);
    WithActivation<Real>(InputActivationOf(p), [&](auto activation) {
      pivot = activation.Value(pivot + input_bias.values[column]);
    });
    return pivot;
  }
  void Add(const Matrix& matrix, const ColumnSums& sums) {
    Coefficients columns{};
    columns.input_bias = input_bias.values;
    kernels.add_moments(p, x, columns, matrix, sums);
  }

  const Kernels& kernels;
  const Problem& p;
  const void* x;
  const Coefficients& channels;
  ColumnValues<Real> input_bias = {};
};

template <class Real>
struct GradientSummer {
  using Sums = GradientSums;

  double Prepare(int64_t channel, int64_t /*index*/, int64_t column, int64_t count) {
    mean.Fill(channels.mean, channel, column, count);
    gain.Fill(channels.gain, channel, column, count);
    bias.Fill(channels.bias, channel, column, count);
    if (ActivatesInput(p)) input_bias.Fill(channels.input_bias, channel, column, count);
    return 0;
  }
  void Add(const Matrix& matrix, const ColumnSums& sums) {
    Coefficients columns{mean.values, gain.values, bias.values};
    columns.input_bias = input_bias.values;
    kernels.add_gradient_sums(p, args, columns, matrix, sums);
  }

  const Kernels& kernels;
  const Problem& p;
  const BackwardArgs& args;
  const Coefficients& channels;
  ColumnValues<Real> mean = {}, gain = {}, bias = {}, input_bias = {};
};

}  // namespace fbn::cpu
