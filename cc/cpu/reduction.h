// Cuts the per-channel sums into tasks, by shape and instruction set alone, so that any number of
// threads gives the same bits. A piece takes one group of channels and one part of their values, as
// matrices whose columns each belong to one channel. A task is a run of pieces.
#pragma once

#include <algorithm>
#include <numeric>

#include "cc/core/partials.h"
#include "cc/cpu/kernels.h"

namespace fbn::cpu {

class Reduction {
 public:
  // A piece's sums and coefficients then fit the first-level cache, and its rows a page.
  static constexpr int64_t kMostColumns = 1024;

  // Summing across samples reads kSamples planes at once. Without `many_streams` they are fetched
  // one after another, ahead of their use, and so must be short enough to stay in the cache.
  Reduction(const Problem& p, bool many_streams)
      : p_(p),
        by_samples_(p.outer >= kSamples && p.inner >= 128 &&
                    p.inner < (many_streams ? 1 << 14 : 1 << 10)),
        by_planes_(!by_samples_ && p.inner > kLongestRun) {
    const int64_t inner = std::max<int64_t>(p.inner, 1);
    const int64_t width = p.channels * inner;
    const int64_t elements = Elements(p);
    if (by_planes_) {
      rows_ = ValuesPerChannel(p);
    } else if (by_samples_) {
      rows_ = p.outer;
    } else {
      // Narrower groups make more tasks of a small tensor.
      const int64_t columns = TasksFor(elements) >= kAmpleTasks ? kMostColumns : 256;
      group_ = std::clamp<int64_t>(columns / inner, 1, p.channels);
      if (group_ == p.channels) fold_ = RowsToFold(width);
      rows_ = p.inner == 0 ? 0 : p.outer;
    }
    groups_ = CeilDiv(p.channels, group_);
    const int64_t wanted = std::max<int64_t>(TasksFor(elements) / groups_, by_samples_ ? 8 : 1);
    const int64_t step = by_planes_ ? 16 * kPlaneColumns : (by_samples_ ? kSamples : 64 * fold_);
    part_rows_ = RoundUp(std::max<int64_t>(CeilDiv(rows_, wanted), 1), step);
    parts_ = CeilDiv(rows_, part_rows_);
  }

  int64_t parts() const { return parts_; }
  int64_t tasks() const { return std::min(parts_ * groups_, 2 * TasksFor(Elements(p_))); }

  // Runs one task. `summer` has three members:
  //   Prepare(channel, index of a value of it, first column, columns) returns the pivot;
  //   Add(matrix, column sums) is the vector kernel;
  //   Sums is MomentSums or GradientSums.
  template <class Summer>
  void Run(int64_t task, const PartialTable<double>& table, Summer& summer) const {
    int64_t run = by_planes_ ? kPlaneColumns : p_.inner;  // Entries in a row per channel.
    if (by_samples_) run = kMostLanes + p_.inner % kMostLanes;
    const int64_t pieces = parts_ * groups_;
    const int64_t end = (task + 1) * pieces / tasks();
    for (int64_t piece = task * pieces / tasks(); piece < end; ++piece) {
      // Wide rows have many channels to visit, and constants make that quick.
      constexpr std::integral_constant<int64_t, 1> kOne;
      run == 1 && fold_ == 1 ? RunPiece(piece, table, summer, kOne, kOne)
                             : RunPiece(piece, table, summer, run, fold_);
    }
  }

 private:
  static constexpr int64_t kPlaneColumns = 64;
  static constexpr int64_t kLongestRun = 512;  // Longer planes are summed one by one.
  // Each is a stream, which goes on in the next piece.
  static constexpr int64_t kSamples = 16;
  static constexpr int64_t kAmpleTasks = 32;

  // Each task starts its streams cold and visits each of its channels, so once there are enough to
  // share out, they grow before they multiply.
  static int64_t TasksFor(int64_t elements) {
    const int64_t large = std::clamp<int64_t>(elements >> 19, kAmpleTasks, 128);
    return std::min(CeilDiv<int64_t>(elements, 1 << 16), large);
  }

  template <class Summer, class Count>
  void RunPiece(int64_t piece, const PartialTable<double>& table, Summer& summer, Count run,
                Count fold) const {
    const int64_t part = piece / groups_;
    const int64_t first = piece % groups_ * group_;
    const int64_t channels = std::min(group_, p_.channels - first);
    const int64_t top = part * part_rows_;
    const int64_t rows = std::min(part_rows_, rows_ - top);
    const int64_t width = channels * run;

    alignas(64) double pivots[kMostColumns];
    alignas(64) double firsts[kMostColumns];
    alignas(64) double seconds[kMostColumns];
    const int64_t padded = RoundUp(width * fold, kMostLanes);
    for (double* sums : {pivots, firsts, seconds}) std::fill_n(sums, padded, 0.0);
    const auto each_run = [&](int64_t i, const auto& function) {
      for (int64_t copy = 0; copy < fold; ++copy) function(copy * width + i * run);
    };
    for (int64_t i = 0; i < channels; ++i) {
      each_run(i, [&](int64_t column) {
        std::fill_n(pivots + column, run,
                    summer.Prepare(first + i, IndexOf(top, first + i), column, run));
      });
    }

    const int64_t next_piece =
        IndexOf((piece + 1) / groups_ * part_rows_, (piece + 1) % groups_ * group_);
    const ColumnSums sums{pivots, firsts, seconds};
    const auto add_flat = [&](int64_t start, int64_t size, int64_t columns, int64_t next) {
      summer.Add(Matrix{start, size / columns, columns, columns, 0, next}, sums);
      if (const int64_t rest = size % columns) {
        // Here the columns that collect garbage are in use.
        const int64_t spoiled = RoundUp(rest, kMostLanes) - rest;
        double saved[2][kMostLanes];
        std::copy_n(firsts + rest, spoiled, saved[0]);
        std::copy_n(seconds + rest, spoiled, saved[1]);
        summer.Add(Matrix{start + size - rest, 1, columns, rest, 0, next}, sums);
        std::copy_n(saved[0], spoiled, firsts + rest);
        std::copy_n(saved[1], spoiled, seconds + rest);
      }
    };
    if (by_planes_) {
      for (int64_t row = top, size = 0; row < top + rows; row += size) {
        size = std::min(p_.inner - row % p_.inner, top + rows - row);
        add_flat(IndexOf(row, first), size, kPlaneColumns,
                 row + size < top + rows ? IndexOf(row + size, first) : next_piece);
      }
    } else if (by_samples_) {
      summer.Add(Matrix{IndexOf(top, first), rows, p_.channels * p_.inner, p_.inner,
                        p_.inner / kMostLanes * kMostLanes, next_piece},
                 sums);
    } else if (fold > 1) {
      add_flat(IndexOf(top, 0), rows * width, fold * width, next_piece);
    } else {
      summer.Add(Matrix{IndexOf(top, first), rows, p_.channels * p_.inner, width, 0, next_piece},
                 sums);
    }

    const auto count = static_cast<double>(by_planes_ ? rows : rows * p_.inner);
    for (int64_t i = 0; i < channels; ++i) {
      typename Summer::Sums total{pivots[i * run], count};
      each_run(i, [&](int64_t column) {
        total.first += Sum(firsts + column, run);
        total.second += Sum(seconds + column, run);
      });
      table.Set(part, first + i, total.Finish());
    }
  }

  // How many narrow rows to read as one, to fill the vectors.
  static int64_t RowsToFold(int64_t width) {
    const int64_t aligning = kMostLanes / std::gcd(width, kMostLanes);
    const int64_t fold = RoundUp(CeilDiv(kPlaneColumns, width), aligning);
    return std::min(fold, kMostColumns / width);
  }

  // Four chains hide the latency of an addition.
  [[gnu::always_inline]] static double Sum(const double* values, int64_t count) {
    if (count == 1) return *values;
    double sums[4] = {};
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
      for (int chain = 0; chain < 4; ++chain) sums[chain] += values[i + chain];
    }
    for (; i < count; ++i) sums[0] += values[i];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  int64_t IndexOf(int64_t row, int64_t channel) const {
    if (!by_planes_) return (row * p_.channels + channel) * p_.inner;
    return (row / p_.inner * p_.channels + channel) * p_.inner + row % p_.inner;
  }

  const Problem& p_;
  bool by_samples_;    // Whether a row is one plane, whose columns wrap around.
  bool by_planes_;     // Whether a row is one value of a channel, and not one step of `outer`.
  int64_t group_ = 1;  // Channels per piece.
  int64_t fold_ = 1;
  int64_t rows_;
  int64_t groups_;
  int64_t part_rows_;
  int64_t parts_;
};

}  // namespace fbn::cpu
