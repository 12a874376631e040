// Cuts the per-channel sums into tasks, by shape and processor alone, so that any number of threads
// gives the same bits. A piece takes one group of channels and one part of their values, in one of
// the ways of readings.h. A task is a run of pieces.
#pragma once

#include <algorithm>
#include <variant>

#include "cc/core/partials.h"
#include "cc/cpu/readings.h"

namespace fbn::cpu {

class Reduction {
 public:
  Reduction(const Problem& p, bool many_streams)
      : reading_(Choose(p, many_streams)),
        cut_(std::visit([](const auto& reading) { return reading.cut(); }, reading_)),
        channels_(p.channels),
        groups_(CeilDiv(p.channels, cut_.group)) {
    const int64_t wanted = std::max(TasksFor(p) / groups_, cut_.least_parts);
    part_rows_ = RoundUp(std::max<int64_t>(CeilDiv(cut_.rows, wanted), 1), cut_.row_step);
    parts_ = CeilDiv(cut_.rows, part_rows_);
    tasks_ = std::min(parts_ * groups_, 2 * TasksFor(p));
  }

  int64_t parts() const { return parts_; }
  int64_t tasks() const { return tasks_; }

  // Runs one task. `summer` has three members:
  //   Prepare(channel, index of a value of it, first column, columns) returns the pivot;
  //   Add(matrix, column sums) is the vector kernel;
  //   Sums is MomentSums or GradientSums.
  template <class Summer>
  void Run(int64_t task, const PartialTable<double>& table, Summer& summer) const {
    const int64_t pieces = parts_ * groups_;
    for (int64_t i = task * pieces / tasks_; i < (task + 1) * pieces / tasks_; ++i) {
      std::visit([&](const auto& reading) { RunPiece(reading, i, table, summer); }, reading_);
    }
  }

 private:
  using Reading =
      std::variant<WideRows<One>, WideRows<int64_t>, FoldedRows, AcrossSamples, LongPlanes>;

  static constexpr int64_t kAmpleTasks = 32;

  // Adds matrices to one piece's column sums.
  template <class Summer>
  struct Columns {
    void Add(const Matrix& matrix) const { summer.Add(matrix, sums); }

    // `size` adjacent elements, in rows of `columns`.
    void AddFlat(int64_t start, int64_t size, int64_t columns, int64_t next) const {
      Add({start, size / columns, columns, columns, 0, next});
      const int64_t rest = size % columns;
      if (rest == 0) return;
      // Here the columns that collect garbage are in use.
      const int64_t spoiled = RoundUp(rest, kMostLanes) - rest;
      double saved[2][kMostLanes];
      std::copy_n(sums.first + rest, spoiled, saved[0]);
      std::copy_n(sums.second + rest, spoiled, saved[1]);
      Add({start + size - rest, 1, columns, rest, 0, next});
      std::copy_n(saved[0], spoiled, sums.first + rest);
      std::copy_n(saved[1], spoiled, sums.second + rest);
    }

    Summer& summer;
    ColumnSums sums;
  };

  // Each task starts its streams cold and visits each of its channels, so once there are enough to
  // share out, they grow before they multiply.
  static int64_t TasksFor(const Problem& p) {
    const int64_t large = std::clamp<int64_t>(Elements(p) >> 19, kAmpleTasks, 128);
    return std::min(CeilDiv<int64_t>(Elements(p), 1 << 16), large);
  }

  static Reading Choose(const Problem& p, bool many_streams) {
    if (AcrossSamples::Suits(p, many_streams)) return AcrossSamples(p);
    if (LongPlanes::Suits(p)) return LongPlanes(p);
    const int64_t inner = std::max<int64_t>(p.inner, 1);
    // Narrower groups make more tasks of a small tensor. But they cut one stream into pieces, which
    // costs a fifth of the time, so there the rows make the tasks if they can.
    const bool has_rows = !many_streams && p.outer / OuterRows::kRowStep >= TasksFor(p);
    const int64_t columns =
        has_rows || TasksFor(p) >= kAmpleTasks ? kMostColumns : kMostColumns / 4;
    const int64_t group = std::clamp<int64_t>(columns / inner, 1, p.channels);
    const int64_t copies = group == p.channels ? FoldedRows::CopiesFor(p.channels * inner) : 1;
    if (copies > 1) return FoldedRows(p, copies);
    if (p.inner == 1) return WideRows(p, group, One());
    return WideRows(p, group, p.inner);
  }

  template <class AnyReading, class Summer>
  void RunPiece(const AnyReading& reading, int64_t index, const PartialTable<double>& table,
                Summer& summer) const {
    const int64_t part = index / groups_;
    Piece piece{};
    piece.top = part * part_rows_;
    piece.rows = std::min(part_rows_, cut_.rows - piece.top);
    piece.first_channel = index % groups_ * cut_.group;
    piece.channels = std::min(cut_.group, channels_ - piece.first_channel);
    piece.next =
        reading.IndexOf((index + 1) / groups_ * part_rows_, (index + 1) % groups_ * cut_.group);

    const auto run = reading.run();
    const int64_t width = piece.channels * run;
    const auto each_run = [&](int64_t i, const auto& function) {
      for (int64_t copy = 0; copy < reading.copies(); ++copy) function(copy * width + i * run);
    };
    alignas(64) double pivots[kMostColumns];
    alignas(64) double firsts[kMostColumns];
    alignas(64) double seconds[kMostColumns];
    const int64_t padded = RoundUp(width * reading.copies(), kMostLanes);
    for (double* sums : {pivots, firsts, seconds}) std::fill_n(sums, padded, 0.0);
    for (int64_t i = 0; i < piece.channels; ++i) {
      const int64_t channel = piece.first_channel + i;
      each_run(i, [&](int64_t column) {
        std::fill_n(pivots + column, run,
                    summer.Prepare(channel, reading.IndexOf(piece.top, channel), column, run));
      });
    }

    reading.Read(piece, Columns<Summer>{summer, {pivots, firsts, seconds}});

    const auto count = static_cast<double>(reading.Values(piece.rows));
    for (int64_t i = 0; i < piece.channels; ++i) {
      typename Summer::Sums total{pivots[i * run], count};
      each_run(i, [&](int64_t column) {
        total.first += Sum(firsts + column, run);
        total.second += Sum(seconds + column, run);
      });
      table.Set(part, piece.first_channel + i, total.Finish());
    }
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

  Reading reading_;
  Cut cut_;
  int64_t channels_;
  int64_t groups_;
  int64_t part_rows_;
  int64_t parts_;
  int64_t tasks_;
};

}  // namespace fbn::cpu
