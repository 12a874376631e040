// Column sums of a matrix. A tile of a few rows is summed in Real, then added in float64.
#pragma once

#include <utility>

#include "cc/core/pooling.h"
#include "cc/cpu/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// A tile is shifted by its first row. If that row is an outlier, rounding errors grow by this
// factor, which leaves the variance within about 2e-6.
inline constexpr int64_t kTileRows = 16;

// A tile's width: 64 bytes of Real, so that a cache line need not stay while other rows are read.
template <class T>
inline constexpr int64_t kTileColumns = 64 / sizeof(RealOf<T>);
template <class T>
inline constexpr int kTileVectors = kTileColumns<T> / kLanes<T>;

// Some rows of a matrix, `spacing` rows apart, in kTileColumns columns.
struct Tile {
  int64_t top;
  int64_t spacing;
  int64_t column;
};

// Calls function(tile, its number of rows) to cover the matrix. For kManyStreams, the rows of a
// tile come from different bands of the matrix.
template <class T, bool kManyStreams, class Function>
HWY_INLINE void ForEachTile(const Matrix& matrix, const Function& function) {
  const int64_t band = matrix.rows / kTileRows;
  for (int64_t top = 0; top < band; ++top) {
    for (int64_t column = 0; column < matrix.columns; column += kTileColumns<T>) {
      function(kManyStreams ? Tile{top, band, column} : Tile{top * kTileRows, 1, column},
               std::integral_constant<int64_t, kTileRows>());
    }
  }
  const int64_t rest = matrix.rows % kTileRows;
  for (int64_t column = 0; rest > 0 && column < matrix.columns; column += kTileColumns<T>) {
    function(Tile{band * kTileRows, 1, column}, rest);
  }
}

// Tiles cut across rows, which the hardware cannot follow. Without kManyStreams, this goes through
// the rows below them in the order of memory and at their pace, so that memory sees one stream.
template <class T>
class Lookahead {
 public:
  explicit Lookahead(const Matrix& matrix)
      : matrix_(matrix), rows_left_(std::max<int64_t>(matrix.rows - kTileRows, 0)) {
    Enter(matrix.start + kTileRows * matrix.stride);
  }

  // The element to fetch while a row of a tile is summed.
  HWY_INLINE int64_t Next() {
    if (HWY_UNLIKELY(at_ >= end_)) Enter(end_ - matrix_.columns + matrix_.stride);
    return std::exchange(at_, at_ + kTileColumns<T>);
  }

 private:
  HWY_INLINE void Enter(int64_t row_start) {
    at_ = rows_left_-- == 0 ? matrix_.next : row_start;
    end_ = at_ + matrix_.columns;
  }

  const Matrix& matrix_;
  int64_t rows_left_;
  int64_t at_;
  int64_t end_;
};

// Lanes past the matrix's last column read whatever follows, except at the tensor's end, where the
// tile is copied first.
template <class T, bool kManyStreams>
class TileReader {
 public:
  TileReader(const Problem& p, const void* tensor, const Matrix& matrix)
      : tensor_(static_cast<const T*>(tensor)), elements_(Elements(p)), matrix_(matrix) {}

  struct Rows {
    // `ahead` is from a Lookahead.
    HWY_INLINE const T* Next(int64_t ahead) {
      const T* const row = at;
      at += stride;
      if constexpr (kManyStreams) {
        __builtin_prefetch(reinterpret_cast<const char*>(row) + PrefetchBytes(true));
      } else {
        __builtin_prefetch(tensor + ahead);
      }
      return row;
    }

    const T* at;
    int64_t stride;
    const T* tensor;
  };

  HWY_INLINE Rows Open(const Tile& tile, int64_t rows) {
    const int64_t start = matrix_.start + tile.top * matrix_.stride + tile.column;
    const int64_t stride = tile.spacing * matrix_.stride;
    if (HWY_LIKELY(start + (rows - 1) * stride + kTileColumns<T> <= elements_))
      return {tensor_ + start, stride, tensor_};
    Copy(tensor_ + start, stride, rows, std::min(kTileColumns<T>, matrix_.columns - tile.column));
    return {copy_, kTileColumns<T>, tensor_};
  }

 private:
  HWY_NOINLINE void Copy(const T* from, int64_t stride, int64_t rows, int64_t columns) {
    std::fill_n(copy_, rows * kTileColumns<T>, T{});
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(from + row * stride, columns, copy_ + row * kTileColumns<T>);
    }
  }

  const T* tensor_;
  int64_t elements_;
  Matrix matrix_;
  T copy_[kTileRows * kTileColumns<T>];
};

// Calls function(index, its first column) for each vector of a tile's row, unrolled.
template <class T, class Function>
HWY_INLINE void ForEachVector(const Function& function) {
#pragma GCC unroll 4
  for (int i = 0; i < kTileVectors<T>; ++i) function(i, i * kLanes<T>);
}

// MomentSums::AddShifted, on vectors.
template <int kHalf = 0, class V>
HWY_INLINE void FlushMoments(int64_t rows, V shift, V sum, V squares, const ColumnSums& sums,
                             int64_t column) {
  const auto distance = hn::Sub(Widen<kHalf>(shift), hn::LoadU(Wide(), sums.pivot + column));
  const auto moved =
      hn::MulAdd(hn::Set(Wide(), static_cast<double>(rows)), distance, Widen<kHalf>(sum));
  AddTo(sums.first + column, moved);
  AddTo(sums.second + column,
        hn::MulAdd(distance, hn::Add(Widen<kHalf>(sum), moved), Widen<kHalf>(squares)));
  if constexpr (kHalf == 0 && sizeof(hn::TFromV<V>) == 4) {
    FlushMoments<1>(rows, shift, sum, squares, sums, column + kLanes<double>);
  }
}

template <class T, bool kManyStreams, Loop kLoop>
void AddMomentsOf(const Problem& p, const void* x, const Coefficients& columns,
                  const Matrix& matrix, const ColumnSums& sums) {
  const TagOf<T> d;
  const InputStep<T> input(p);
  TileReader<T, kManyStreams> reader(p, x, matrix);
  Lookahead<T> lookahead(matrix);
  ForEachTile<T, kManyStreams>(matrix, [&](const Tile& tile, auto rows) FBN_LOOP_BODY {
    auto values = reader.Open(tile, rows);
    VecOf<T> shift[kTileVectors<T>], sum[kTileVectors<T>], squares[kTileVectors<T>];
    const auto* bias =
        static_cast<const RealOf<T>*>(columns.input_bias) + matrix.EntryOf(tile.column);
    const T* const first = values.Next(lookahead.Next());
    ForEachVector<T>([&](int i, int64_t at) FBN_LOOP_BODY {
      shift[i] = input.Value(kLoop, Load(first + at), Load(bias + at));
      sum[i] = squares[i] = hn::Zero(d);
    });
    for (int64_t row = 1; row < rows; ++row) {
      const T* const next = values.Next(lookahead.Next());
      ForEachVector<T>([&](int i, int64_t at) FBN_LOOP_BODY {
        const auto deviation =
            hn::Sub(input.Value(kLoop, Load(next + at), Load(bias + at)), shift[i]);
        sum[i] = hn::Add(sum[i], deviation);
        squares[i] = hn::MulAdd(deviation, deviation, squares[i]);
      });
    }
    ForEachVector<T>([&](int i, int64_t at) FBN_LOOP_BODY {
      FlushMoments(rows, shift[i], sum[i], squares[i], sums, matrix.EntryOf(tile.column) + at);
    });
  });
}

template <class T, bool kManyStreams>
void AddMoments(const Problem& p, const void* x, const Coefficients& columns, const Matrix& matrix,
                const ColumnSums& sums) {
  (ActivatesInput(p) ? AddMomentsOf<T, kManyStreams, Loop::kInput>
                     : AddMomentsOf<T, kManyStreams, Loop::kNone>)(p, x, columns, matrix, sums);
}

// The ReLU mask's bits for the vectors of a TileReader.
class TileMask {
 public:
  TileMask(const Problem& p, const void* reserve, const Matrix& matrix)
      : mask_(MaskIn(p, reserve)),
        last_word_(static_cast<int64_t>(MaskBytes(p)) - 4),
        outer_(p.outer),
        tiled_(MaskIsTiled(p)),
        stride_(tiled_ ? kMaskTileChannels : matrix.stride),
        top_(matrix.start / matrix.stride),
        left_(matrix.start % matrix.stride) {}

  HWY_INLINE void Open(const Tile& tile) {
    bit_ = tiled_ ? TiledMaskBit(outer_, top_ + tile.top, left_ + tile.column)
                  : (top_ + tile.top) * stride_ + left_ + tile.column;
    bits_per_row_ = tile.spacing * stride_;
  }

  HWY_INLINE uint32_t Next() {
    const int64_t bit = std::exchange(bit_, bit_ + bits_per_row_);
    const int64_t byte = std::min(bit >> 3, last_word_);
    uint32_t word = 0;
    std::memcpy(&word, mask_ + byte, sizeof(word));
    return word >> (bit - byte * 8);
  }

 private:
  const uint8_t* mask_;
  int64_t last_word_;
  int64_t outer_;
  bool tiled_;
  int64_t stride_;
  int64_t top_;
  int64_t left_;
  int64_t bit_ = 0;
  int64_t bits_per_row_ = 0;
};

template <class T, bool kManyStreams>
void AddGradientSums(const Problem& p, const BackwardArgs& args, const Coefficients& columns,
                     const Matrix& matrix, const ColumnSums& sums) {
  using Real = RealOf<T>;
  const TagOf<T> d;
  const Activation<T> activation(ActivationOf(p));
  const InputStep<T> input(p);
  TileReader<T, kManyStreams> x(p, args.x, matrix);
  TileReader<T, kManyStreams> dy(p, args.dy, matrix);
  TileReader<T, kManyStreams> side(p, args.side_input, matrix);
  TileMask mask(p, args.reserve, matrix);
  WithLoop<T>(LoopOf(p), [&](auto loop) HWY_ATTR {
    Lookahead<T> lookahead(matrix);
    const bool adds = loop == Loop::kAny && RereadsSideInput(p);
    const bool drops = (loop == Loop::kAny || loop == Loop::kInput) && DropsPadding(p);
    ForEachTile<T, kManyStreams>(matrix, [&](const Tile& tile, int64_t rows) FBN_LOOP_BODY {
      auto xs = x.Open(tile, rows);
      auto dys = dy.Open(tile, rows);
      auto sides = adds || drops ? side.Open(tile, rows) : xs;
      if (loop == Loop::kMask) mask.Open(tile);
      const int64_t entry = matrix.EntryOf(tile.column);
      VecOf<T> mean[kTileVectors<T>], gain[kTileVectors<T>], bias[kTileVectors<T>];
      VecOf<T> sum[kTileVectors<T>], products[kTileVectors<T>];
      ForEachVector<T>([&](int i, int64_t at) FBN_LOOP_BODY {
        mean[i] = Load(static_cast<const Real*>(columns.mean) + entry + at);
        gain[i] = Load(static_cast<const Real*>(columns.gain) + entry + at);
        bias[i] = Load(static_cast<const Real*>(columns.bias) + entry + at);
        sum[i] = products[i] = hn::Zero(d);
      });
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t ahead = lookahead.Next();
        const T* const x_row = xs.Next(ahead);
        const T* const dy_row = dys.Next(ahead);
        const T* const side_row = adds || drops ? sides.Next(ahead) : nullptr;
        const uint32_t positive = loop == Loop::kMask ? mask.Next() : 0;
        ForEachVector<T>([&](int i, int64_t at) FBN_LOOP_BODY {
          const auto input_bias = Load(static_cast<const Real*>(columns.input_bias) + entry + at);
          const auto centered = hn::Sub(input.Value(loop, Load(x_row + at), input_bias), mean[i]);
          auto g = Load(dy_row + at);
          if (loop == Loop::kMask) {
            g = KeptAt(d, positive >> at, g);
          } else if (loop != Loop::kNone) {
            const auto normalized = hn::MulAdd(centered, gain[i], bias[i]);
            g = activation.Gradient(
                loop, adds ? hn::Add(normalized, Load(side_row + at)) : normalized, g);
          }
          if (drops) g = hn::IfThenZeroElse(hn::IsNegative(Load(side_row + at)), g);
          sum[i] = hn::Add(sum[i], g);
          products[i] = hn::MulAdd(g, centered, products[i]);
        });
      }
      ForEachVector<T>([&](int i, int64_t at) FBN_LOOP_BODY {
        AddWidened(sums.first + entry + at, sum[i]);
        AddWidened(sums.second + entry + at, products[i]);
      });
    });
  });
}

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
