// The second pass with max pooling. Compiled once per FBN_TYPE.
#include "cc/core/pooling.h"
#include "cc/cuda/common/early_launch.cuh"
#include "cc/cuda/two_pass/inputs.cuh"
#include "cc/cuda/two_pass/launch.h"

namespace fbn::cuda {
namespace {

// Rows of pixels, as images of one size.
class Images {
 public:
  Images(int height, int width)
      : height_(height),
        width_(width),
        per_height_(Divisor::Of(height)),
        per_width_(Divisor::Of(width)) {}

  // The block's share of them.
  template <class Tile>
  FBN_DEVICE Tile TileOf(Problem p, const Tiling& t) const {
    if (Tile::kLayout == Layout::kPlanes) p.inner = int64_t{height_} * width_;
    return Tile(p, t, blockIdx.x, blockIdx.y);
  }

  FBN_DEVICE Pixel At(int64_t row) const {
    if (row > INT32_MAX) return Pixel::At(row, height_, width_);
    const int line = per_width_.Divide(row);
    const int image = per_height_.Divide(line);
    return {image, line - image * height_, static_cast<int>(row) - line * width_};
  }

 private:
  int height_;
  int width_;
  Divisor per_height_;
  Divisor per_width_;
};

// A tile's items as rows, in the sense of RowLength.
template <class Tile>
class Rows {
  static constexpr bool kIsPlanar = Tile::kLayout == Layout::kPlanes;

 public:
  FBN_DEVICE Rows(const Problem& p, const Tile& tile)
      : tile_(tile),
        length_(kIsPlanar ? 1 : p.channels),
        column_(tile.Index(0) - Of(0) * length_) {}

  FBN_DEVICE int64_t Of(int item) const {
    if constexpr (kIsPlanar) {
      return tile_.Index(item);
    } else {
      return tile_.Row(item);
    }
  }
  // Of this thread's elements in any row.
  FBN_DEVICE int64_t Index(int64_t row) const { return kIsPlanar ? row : row * length_ + column_; }

 private:
  const Tile& tile_;
  int64_t length_;
  int64_t column_;
};

// Each element's maximum over a window. 16-bit elements are compared and chosen in pairs.
template <class T, int kSize>
struct Maximum {
  using Item = Pack<T, kSize>;

  FBN_DEVICE void Offer(const Item& y, const Item& x, const Item& number, bool nan_wins) {
    FBN_UNROLLED(i, Item::kWords) {
      if constexpr (Item::kPaired) {
        using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
        const auto offered = reinterpret_cast<const Pair&>(y.words[i]);
        uint32_t wins = __hge2_mask(offered, reinterpret_cast<const Pair&>(value.words[i]));
        wins |= nan_wins ? __hneu2_mask(offered, offered) : 0;
        value.words[i] = (y.words[i] & wins) | (value.words[i] & ~wins);
        winner.words[i] = (x.words[i] & wins) | (winner.words[i] & ~wins);
        tap.words[i] = (number.words[i] & wins) | (tap.words[i] & ~wins);
      } else if (y[i] >= value[i] || (nan_wins && y[i] != y[i])) {
        value.words[i] = y.words[i], winner.words[i] = x.words[i], tap.words[i] = number.words[i];
      }
    }
  }

  Item value;
  Item winner;
  Item tap;
};

// Only these are worth more code for their common cases.
template <class Activation>
inline constexpr bool kIsUsual = !std::is_same_v<Activation, AnyActivation>;

// A thread's items are rows of y. It loads a whole window before it uses any of it.
template <class Tile, class Input, class Activation>
FBN_DEVICE void WriteItems(const Problem& p, const ForwardArgs& args, const Images& pooled,
                           const Tile& tile, const Input& input, const ItemArithmetic<Tile>& math,
                           Activation activation) {
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  const Pooling& w = p.pooling;
  const Rows<Tile> rows(p, tile);
  const Item least = Item::All(LeastMaximum(p));
  const bool nan_wins = w.nan_rule == FBN_PRIVATE_NAN_WINS;
  auto* const reserve = static_cast<char*>(args.reserve);
  const int last_tap = (w.window - 1) * (kLargestWindow + 1);
  const int64_t across = rows.Index(1) - rows.Index(0), down = w.width * across;
  const size_t winners = WinnersOffset(p), taps = TapsOffset(p);
  void* const unpooled = WindowsWriteUnpooled(p) ? args.unpooled : nullptr;
#pragma unroll 1
  for (int k = 0; tile.Has(k); ++k) {
    const Pixel pixel = pooled.At(rows.Of(k));
    Maximum<typename Tile::T, Tile::kVector> maximum{least, {}, Item::All(kNoTap)};
    const Tap corner = TapOfWindow(w, pixel, 0);
    const auto offset = [&](int n) {
      return n / kLargestWindow * down + n % kLargestWindow * across;
    };
    const auto offer = [&](const Item& x, int number, bool may_write = true) {
      typename Math::Values y;
      math.Normalize(activation, input.Value(x), false, {}, y);
      const Item rounded = Item::Round(y);  // It is the rounded values that tie.
      if (may_write && unpooled) rounded.Store(unpooled, rows.Index(corner.row) + offset(number));
      maximum.Offer(rounded, x, Item::All(number), nan_wins);
    };
    // Last tap first, so that the first wins a tie. Checking each tap costs as much as the
    // arithmetic.
    if (kIsUsual<Activation> && !corner.is_padding && !TapOfWindow(w, pixel, last_tap).is_padding) {
      const auto* const first =
          static_cast<const typename Tile::T*>(args.x) + rows.Index(corner.row);
      const auto load = [&](int n) { return Item::Load(first, offset(n)); };
      if (w.window == 2) {
        const Item window[] = {load(0), load(1), load(3), load(4)};
        FBN_UNROLLED(i, 4) offer(window[3 - i], (3 - i) / 2 * kLargestWindow + (3 - i) % 2);
      } else {
        Item window[kTaps];
        FBN_UNROLLED(n, kTaps) window[n] = load(n);
        FBN_UNROLLED(i, kTaps) offer(window[kTaps - 1 - i], kTaps - 1 - i, false);
      }
    } else {
      Item window[kTaps] = {};
      FBN_UNROLLED(n, kTaps) {
        if (const Tap tap = TapOfWindow(w, pixel, n); tap.exists && !tap.is_padding) {
          window[n] = Item::Load(args.x, rows.Index(tap.row));
        }
      }
      FBN_UNROLLED(i, kTaps) {
        const Tap tap = TapOfWindow(w, pixel, kTaps - 1 - i);
        if (tap.exists && tap.is_padding) maximum.Offer({}, {}, Item::All(kNoTap), false);
        if (tap.exists && !tap.is_padding) offer(window[kTaps - 1 - i], kTaps - 1 - i);
      }
    }
    maximum.value.Store(args.y, tile.Index(k));
    if (reserve) {
      maximum.winner.Store(reserve + winners, tile.Index(k));
      maximum.tap.Store(reserve + taps, tile.Index(k));
    }
  }
}

// A thread's items are cells. A cell's pixels share their windows, which it reads once for all.
// With only one window, there are registers left to load a skip's gradient ahead too.
template <int kWindows, class Tile, class Input, class Activation>
FBN_DEVICE void Unpool(const Problem& p, const BackwardArgs& args, const Images& cells,
                       const Tile& tile, Input& input, const ItemArithmetic<Tile>& math,
                       Activation activation) {
  using Math = ItemArithmetic<Tile>;
  using Item = typename Math::Item;
  const Pooling& w = p.pooling;
  const Rows<Tile> rows(p, tile);
  const void* const winning_taps = static_cast<const char*>(args.reserve) + TapsOffset(p);
#pragma unroll 1
  for (int k = 0; tile.Has(k); ++k) {
    const Pixel cell = cells.At(rows.Of(k));
    const Pixel corner{cell.image, 2 * cell.y - w.top, 2 * cell.x - w.left};
    const auto pixel = [&](int n) { return CellPixel(w, cell, n); };
    const auto load_skip = [&](int n) {
      return p.keeps_unpooled ? Item::Load(args.dunpooled, rows.Index(pixel(n).row)) : Item{};
    };
    Item x[kCellPixels] = {}, skip[kCellPixels] = {}, dy[kWindows] = {}, won[kWindows] = {};
    FBN_UNROLLED(n, kCellPixels) {
      if (pixel(n).is_padding) continue;
      x[n] = Item::Load(args.x, rows.Index(pixel(n).row));
      if (kWindows == 1) skip[n] = load_skip(n);
    }
    FBN_UNROLLED(n, kWindows) {
      if (const Tap tap = TapOfPixel(w, corner, n); tap.exists) {
        dy[n] = Item::Load(args.dy, rows.Index(tap.row));
        won[n] = Item::Load(winning_taps, rows.Index(tap.row));
      }
    }
    FBN_UNROLLED(n, kCellPixels) {
      if (pixel(n).is_padding) continue;
      typename Math::Values arrived, centered, g, dx;
      Math::Unpack(kWindows == 1 ? skip[n] : load_skip(n), arrived);
      FBN_UNROLLED(window, kWindows) {
        // A window from above ends in the cell's first line, and one from the left likewise.
        if (n & window) continue;
        const int number = 2 * (window / 2 * kLargestWindow + window % 2) + pixel(n).number;
        FBN_UNROLLED(i, Tile::kVector) {
          if (won[window][i] == number) arrived[i] += dy[window][i];
        }
      }
      math.Center(input.Value(x[n]), centered);
      math.BeforeActivation(centered, false, {}, g);
      Math::ApplySlope(activation, arrived, g);
      math.InputGradient(p.training, centered, g, dx);
      input.PassBack(x[n], dx);
      Item::Round(dx).Store(args.dx, rows.Index(pixel(n).row));
    }
  }
}

template <class Tile, class Input, class Activation>
FBN_DEVICE void WriteItems(const Problem& p, const BackwardArgs& args, const Images& cells,
                           const Tile& tile, Input& input, const ItemArithmetic<Tile>& math,
                           Activation activation) {
  if constexpr (kIsUsual<Activation>) {
    if (p.pooling.window == 2) return Unpool<1>(p, args, cells, tile, input, math, activation);
  }
  Unpool<kMostWindows>(p, args, cells, tile, input, math, activation);
}

// `images` are of windows in forward, and of cells in backward.
template <class Input, class Args>
__global__
__launch_bounds__(kPoolingThreads, PoolingBlocks(Input::Tile::kVector)) void PooledKernel(
    const Problem p, const Args args, const Tiling t, const Images images,
    const RealOf<typename Input::Tile::T>* coefficients, double* partials) {
  const auto tile = images.TileOf<typename Input::Tile>(p, t);
  AwaitEarlierKernels();
  const Place place{0, blockIdx.x, static_cast<int>(blockIdx.y)};
  Input input(p, args.input_bias, t, place, tile);
  const auto math = LoadArithmetic(p, args, t, place, tile, coefficients);
  if (!Input::kActivates && p.activation == FBN_ACTIVATION_RELU) {
    WriteItems(p, args, images, tile, input, math, Relu());
  } else {
    WriteItems(p, args, images, tile, input, math, Input::After(p));
  }
  if constexpr (kIsBackward<Args>)
    input.template StoreBiasGradient<kPoolingThreads>(t, place, tile, partials);
}

}  // namespace

template <class T>
template <class Args>
cudaError_t TwoPass<T>::Pooled(const Problem& p, const Args& args, const Tiling& tiling,
                               const void* coefficients, double* partials, const Queue& queue) {
  const Pooling& w = p.pooling;
  const Images images = kIsBackward<Args> ? Images(CellsDown(w), CellsAcross(w))
                                          : Images(w.pooled_height, w.pooled_width);
  const auto run = [&](auto input) {
    return Launch{Place::Grid(tiling), kPoolingThreads, queue}(
        PooledKernel<typename decltype(input)::type, Args>, p, args, tiling, images,
        static_cast<const RealOf<T>*>(coefficients), partials);
  };
  if (tiling.layout == Layout::kPlanes) return WithInput(p, Tag<PlaneTile<T, 1, int64_t>>(), run);
  return tiling.vector == 1
             ? WithInput(p, Tag<RowTile<T, 1, int64_t>>(), run)
             : WithInput(p, Tag<RowTile<T, kVectorBytes / sizeof(T), int64_t>>(), run);
}

template cudaError_t TwoPass<FBN_TYPE>::Pooled(const Problem&, const ForwardArgs&, const Tiling&,
                                               const void*, double*, const Queue&);
template cudaError_t TwoPass<FBN_TYPE>::Pooled(const Problem&, const BackwardArgs&, const Tiling&,
                                               const void*, double*, const Queue&);

}  // namespace fbn::cuda
