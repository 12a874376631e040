// Column sums of a matrix. A tile of a few rows is summed in Real, then added in float64.
#pragma once

#include "cc/cpu/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// A tile is shifted by its first row. If that row is an outlier, rounding errors grow by this
// factor, which leaves the variance within about 2e-6.
inline constexpr int64_t kTileRows = 16;

// One vector of each row of a tile. Lanes past the matrix's last column read whatever follows,
// except at the tensor's end, where the tile is copied first.
template <class T>
class TileReader {
 public:
  TileReader(const Problem& p, const void* tensor, const Matrix& matrix)
      : tensor_(static_cast<const T*>(tensor)), elements_(Elements(p)), matrix_(matrix) {}

  HWY_INLINE void Open(int64_t row, int64_t rows, int64_t column) {
    const int64_t start = matrix_.start + row * matrix_.stride + column;
    if (column == 0) {
      ahead_ = start + kTileRows * matrix_.stride;
      ahead_column_ = 0;
    }
    tile_ = tensor_ + start;
    stride_ = matrix_.stride;
    if (HWY_UNLIKELY(start + (rows - 1) * stride_ + kLanes<T> > elements_)) Copy(rows, column);
    PrefetchNextTile();
  }

  HWY_INLINE VecOf<T> Row(int64_t row) const { return Load(tile_ + row * stride_); }

 private:
  HWY_NOINLINE void Copy(int64_t rows, int64_t column) {
    std::fill_n(copy_, rows * kLanes<T>, T{});
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(tile_ + row * stride_, std::min(kLanes<T>, matrix_.columns - column),
                  copy_ + row * kLanes<T>);
    }
    tile_ = copy_;
    stride_ = kLanes<T>;
  }

  // In memory order. The hardware's prefetcher loses track of a walk down the columns.
  HWY_INLINE void PrefetchNextTile() {
    constexpr int64_t kLine = 64 / sizeof(T);
    for (int64_t i = 0; i < kTileRows * kLanes<T> / kLine; ++i) {
      __builtin_prefetch(tensor_ + std::min(ahead_ + ahead_column_, elements_), 0, 2);
      ahead_column_ += kLine;
      if (ahead_column_ >= matrix_.columns) {
        ahead_column_ = 0;
        ahead_ += matrix_.stride;
      }
    }
  }

  const T* tensor_;
  int64_t elements_;
  Matrix matrix_;
  const T* tile_ = nullptr;
  int64_t stride_ = 0;
  int64_t ahead_ = 0;
  int64_t ahead_column_ = 0;
  T copy_[kTileRows * kLanes<T>];
};

using Wide = hn::ScalableTag<double>;

// Half `kHalf` of a float vector, or all of a double vector.
template <int kHalf, class V>
HWY_INLINE hn::Vec<Wide> Widen(V v) {
  if constexpr (sizeof(hn::TFromV<V>) == 8) {
    return v;
  } else if constexpr (kHalf == 0) {
    return hn::PromoteLowerTo(Wide(), v);
  } else {
    return hn::PromoteUpperTo(Wide(), v);
  }
}

HWY_INLINE void AddTo(double* sums, hn::Vec<Wide> v) {
  hn::StoreU(hn::Add(hn::LoadU(Wide(), sums), v), Wide(), sums);
}

template <int kHalf = 0, class V>
HWY_INLINE void FlushSums(V first, V second, const ColumnSums& sums, int64_t column) {
  AddTo(sums.first + column, Widen<kHalf>(first));
  AddTo(sums.second + column, Widen<kHalf>(second));
  if constexpr (kHalf == 0 && sizeof(hn::TFromV<V>) == 4) {
    FlushSums<1>(first, second, sums, column + kLanes<double>);
  }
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

template <class T>
void AddMoments(const Problem& p, const void* x, const Matrix& matrix, const ColumnSums& sums) {
  const TagOf<T> d;
  TileReader<T> reader(p, x, matrix);
  for (int64_t top = 0; top < matrix.rows; top += kTileRows) {
    const int64_t rows = std::min(kTileRows, matrix.rows - top);
    for (int64_t column = 0; column < matrix.columns; column += kLanes<T>) {
      reader.Open(top, rows, column);
      const auto shift = reader.Row(0);
      auto sum = hn::Zero(d);
      auto squares = hn::Zero(d);
      for (int64_t row = 1; row < rows; ++row) {
        const auto deviation = hn::Sub(reader.Row(row), shift);
        sum = hn::Add(sum, deviation);
        squares = hn::MulAdd(deviation, deviation, squares);
      }
      FlushMoments(rows, shift, sum, squares, sums, column);
    }
  }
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

  HWY_INLINE void Open(int64_t row, int64_t column) {
    first_bit_ = tiled_ ? TiledMaskBit(outer_, top_ + row, left_ + column)
                        : (top_ + row) * stride_ + left_ + column;
  }

  HWY_INLINE uint32_t Row(int64_t row) const {
    const int64_t bit = first_bit_ + row * stride_;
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
  int64_t first_bit_ = 0;
};

template <class T>
void AddGradientSums(const Problem& p, const BackwardArgs& args, const Coefficients& columns,
                     const Matrix& matrix, const ColumnSums& sums) {
  using Real = RealOf<T>;
  const TagOf<T> d;
  const Activation<TagOf<T>> activation(p);
  const bool masked = KeepsMask(p);
  const bool activated = p.activation != FBN_ACTIVATION_NONE;
  const bool adds = RereadsSideInput(p);
  TileReader<T> x(p, args.x, matrix);
  TileReader<T> dy(p, args.dy, matrix);
  TileReader<T> side(p, args.side_input, matrix);
  TileMask mask(p, args.reserve, matrix);
  for (int64_t top = 0; top < matrix.rows; top += kTileRows) {
    const int64_t rows = std::min(kTileRows, matrix.rows - top);
    for (int64_t column = 0; column < matrix.columns; column += kLanes<T>) {
      x.Open(top, rows, column);
      dy.Open(top, rows, column);
      if (adds) side.Open(top, rows, column);
      if (masked) mask.Open(top, column);
      const auto mean = Load(static_cast<const Real*>(columns.mean) + column);
      const auto gain = Load(static_cast<const Real*>(columns.gain) + column);
      const auto bias = Load(static_cast<const Real*>(columns.bias) + column);
      auto sum = hn::Zero(d);
      auto products = hn::Zero(d);
      for (int64_t row = 0; row < rows; ++row) {
        const auto centered = hn::Sub(x.Row(row), mean);
        auto g = dy.Row(row);
        if (masked) {
          g = hn::Mul(g, OnesAt(d, mask.Row(row)));
        } else if (activated) {
          const auto normalized = hn::MulAdd(centered, gain, bias);
          g = hn::Mul(g, activation.Slope(adds ? hn::Add(normalized, side.Row(row)) : normalized));
        }
        sum = hn::Add(sum, g);
        products = hn::MulAdd(g, centered, products);
      }
      FlushSums(sum, products, sums, column);
    }
  }
}

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
