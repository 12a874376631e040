// The four ways to read a tensor as matrices whose columns each belong to one channel.
//
// Each cuts a channel's values into rows, and has the same members:
//   cut()                  how pieces may be formed
//   run(), copies()        a channel's entries in the column sums: `copies` runs of `run`
//   IndexOf(row, channel)  the row's first element
//   Values(rows)           of one channel in that many rows
//   Read(piece, columns)   adds the piece's matrices to the sums
#pragma once

#include <algorithm>
#include <numeric>
#include <type_traits>

#include "cc/cpu/kernels.h"

namespace fbn::cpu {

// A piece's sums and coefficients then fit the first-level cache, and its rows a page.
inline constexpr int64_t kMostColumns = 1024;
// Fewer would leave a matrix's loop too short.
inline constexpr int64_t kLeastColumns = 64;

struct Cut {
  int64_t rows;
  int64_t row_step;     // A part has a multiple of this many rows.
  int64_t group;        // Channels per piece.
  int64_t least_parts;  // Where there are rows for them.
};

// Some rows of some channels.
struct Piece {
  int64_t top;
  int64_t rows;
  int64_t first_channel;
  int64_t channels;
  int64_t next;  // The first element of the piece after it.
};

using One = std::integral_constant<int64_t, 1>;

// What the readings have in common whose row is one step of `outer`.
class OuterRows {
 public:
  static constexpr int64_t kRowStep = 64;

  explicit OuterRows(const Problem& p) : p_(p) {}

  int64_t IndexOf(int64_t row, int64_t channel) const {
    return (row * p_.channels + channel) * p_.inner;
  }
  int64_t Values(int64_t rows) const { return rows * p_.inner; }

 protected:
  int64_t rows() const { return p_.inner == 0 ? 0 : p_.outer; }
  int64_t width() const { return p_.channels * p_.inner; }

  const Problem& p_;
};

// Rows that are wide enough, a group of channels at a time. There are many channels to visit, and
// with channels last a constant Run makes that quick.
template <class Run>
class WideRows : public OuterRows {
 public:
  WideRows(const Problem& p, int64_t group, Run run) : OuterRows(p), group_(group), run_(run) {}

  Cut cut() const { return {rows(), kRowStep, group_, 1}; }
  Run run() const { return run_; }
  One copies() const { return {}; }

  template <class Columns>
  void Read(const Piece& piece, const Columns& columns) const {
    columns.Add({IndexOf(piece.top, piece.first_channel), piece.rows, width(),
                 piece.channels * run_, 0, piece.next});
  }

 private:
  int64_t group_;
  Run run_;
};

// Narrow rows, several read as one to fill the vectors.
class FoldedRows : public OuterRows {
 public:
  static int64_t CopiesFor(int64_t width) {
    const int64_t aligning = kMostLanes / std::gcd(width, kMostLanes);
    return std::min(RoundUp(CeilDiv(kLeastColumns, width), aligning), kMostColumns / width);
  }

  FoldedRows(const Problem& p, int64_t copies) : OuterRows(p), copies_(copies) {}

  Cut cut() const { return {rows(), kRowStep * copies_, p_.channels, 1}; }
  int64_t run() const { return p_.inner; }
  int64_t copies() const { return copies_; }

  template <class Columns>
  void Read(const Piece& piece, const Columns& columns) const {
    columns.AddFlat(IndexOf(piece.top, 0), piece.rows * width(), copies_ * width(), piece.next);
  }

 private:
  int64_t copies_;
};

// One channel's planes of several samples at once. A row is a plane, whose columns wrap around.
class AcrossSamples : public OuterRows {
 public:
  // Without `many_streams` the planes are fetched one after another, ahead of their use, and so
  // must be short enough to stay in the cache.
  static bool Suits(const Problem& p, bool many_streams) {
    return p.outer >= kSamples && p.inner >= 128 && p.inner < (many_streams ? 1 << 14 : 1 << 10);
  }

  using OuterRows::OuterRows;

  Cut cut() const { return {p_.outer, kSamples, 1, 8}; }
  int64_t run() const { return kMostLanes + p_.inner % kMostLanes; }
  One copies() const { return {}; }

  template <class Columns>
  void Read(const Piece& piece, const Columns& columns) const {
    columns.Add({IndexOf(piece.top, piece.first_channel), piece.rows, width(), p_.inner,
                 p_.inner / kMostLanes * kMostLanes, piece.next});
  }

 private:
  // Each is a stream, which goes on in the next piece.
  static constexpr int64_t kSamples = 16;
};

// Long planes, one by one. A row is one value.
class LongPlanes {
 public:
  static bool Suits(const Problem& p) { return p.inner > kMostColumns / 2; }

  explicit LongPlanes(const Problem& p) : p_(p) {}

  Cut cut() const { return {ValuesPerChannel(p_), 16 * kLeastColumns, 1, 1}; }
  int64_t run() const { return kLeastColumns; }
  One copies() const { return {}; }

  int64_t IndexOf(int64_t row, int64_t channel) const {
    return (row / p_.inner * p_.channels + channel) * p_.inner + row % p_.inner;
  }
  int64_t Values(int64_t rows) const { return rows; }

  template <class Columns>
  void Read(const Piece& piece, const Columns& columns) const {
    const int64_t end = piece.top + piece.rows;
    for (int64_t row = piece.top, size = 0; row < end; row += size) {
      size = std::min(p_.inner - row % p_.inner, end - row);
      const int64_t next = row + size < end ? IndexOf(row + size, piece.first_channel) : piece.next;
      columns.AddFlat(IndexOf(row, piece.first_channel), size, kLeastColumns, next);
    }
  }

 private:
  const Problem& p_;
};

}  // namespace fbn::cpu
