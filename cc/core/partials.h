// Partial reductions of one channel, and how they merge. Threads, blocks and replicas all
// exchange the same three float64 values.
#pragma once

#include <type_traits>

#include "cc/core/problem.h"

namespace fbn {

// Forward: the count, the mean and the sum of squared deviations from it.
// Backward: the count, sum(g) and sum(g * (x - saved_mean)), for g = dy * activation'.
struct Partial {
  double count = 0;
  double first = 0;
  double second = 0;
};

// Partials stored as [parts, 3, channels].
template <class Double>
struct PartialTable {
  Double* values;
  int64_t parts;
  int64_t channels;

  FBN_HOST_DEVICE Partial Get(int64_t part, int64_t channel) const {
    const double* at = values + part * 3 * channels + channel;
    return {at[0], at[channels], at[2 * channels]};
  }

  FBN_HOST_DEVICE void Set(int64_t part, int64_t channel, const Partial& partial) const {
    double* at = values + part * 3 * channels + channel;
    at[0] = partial.count;
    at[channels] = partial.first;
    at[2 * channels] = partial.second;
  }
};

// Sums of (x - pivot) and its square. The pivot is a value from the data, or a part's mean, so a
// large mean cancels nothing and a constant channel has a variance of exactly 0. An outlier as
// pivot multiplies the rounding error by at most the number of terms, which float64 can afford.
struct MomentSums {
  double pivot = 0;
  double count = 0;
  double first = 0;
  double second = 0;

  // Adds n values, given as the sums of (x - shift) and of its square.
  FBN_HOST_DEVICE void AddShifted(double n, double shift, double sum, double squares) {
    if (n == 0) return;
    const double distance = shift - pivot;
    const double moved = sum + n * distance;
    count += n;
    first += moved;
    second += squares + distance * (sum + moved);
  }

  FBN_HOST_DEVICE void Add(const Partial& part) {
    AddShifted(part.count, part.first, 0, part.second);
  }

  FBN_HOST_DEVICE Partial Finish() const {
    if (count == 0) return {};
    const double distance = first / count;
    const double deviations = second - first * distance;
    // Rounding can take it below zero. NaN must get through.
    return {count, pivot + distance, deviations < 0 ? 0 : deviations};
  }
};

// The same interface for backward, whose sums need no pivot.
struct GradientSums {
  double pivot = 0;
  double count = 0;
  double first = 0;
  double second = 0;

  FBN_HOST_DEVICE void AddShifted(double n, double /*shift*/, double sum, double products) {
    count += n;
    first += sum;
    second += products;
  }

  FBN_HOST_DEVICE void Add(const Partial& part) {
    AddShifted(part.count, 0, part.first, part.second);
  }

  FBN_HOST_DEVICE Partial Finish() const { return {count, first, second}; }
};

template <bool kBackward>
using SumsOf = std::conditional_t<kBackward, GradientSums, MomentSums>;

// The mean of the first part that is not empty.
template <class Table>
FBN_HOST_DEVICE double PivotOf(const Table& table, int64_t channel) {
  for (int64_t part = 0; part < table.parts; ++part) {
    const Partial partial = table.Get(part, channel);
    if (partial.count != 0) return partial.first;
  }
  return 0;
}

}  // namespace fbn
