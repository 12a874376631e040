// Max pooling after the activation: where the windows lie, and how backward gets its sums.
#pragma once

#include <limits>

#include "cc/core/reserve.h"

namespace fbn {

inline constexpr int kLargestWindow = 3;
inline constexpr int kTaps = kLargestWindow * kLargestWindow;
inline constexpr int kMostWindows = 4;  // That hold one value.

// A row of x, or of y, as a place in its image.
struct Pixel {
  static constexpr Pixel At(int64_t row, int64_t height, int64_t width) {
    const int64_t line = row / width;
    const int64_t image = line / height;
    return {image, static_cast<int>(line - image * height), static_cast<int>(row - line * width)};
  }

  int64_t image;
  int y;
  int x;
};

// One place in one window.
struct Tap {
  bool exists;
  bool is_padding;  // A zero, which has no row.
  int number;
  int64_t row;
};

// Tap `number` of the window of a pixel of y. Its row is of x.
constexpr Tap TapOfWindow(const Pooling& w, const Pixel& pooled, int number) {
  const int i = number / kLargestWindow;
  const int j = number % kLargestWindow;
  const int top = 2 * pooled.y - w.top;
  const int left = 2 * pooled.x - w.left;
  const int64_t corner = (pooled.image * w.height + top) * w.width + left;
  const bool inside = top + i >= 0 && top + i < w.height && left + j >= 0 && left + j < w.width;
  return {i < w.window && j < w.window && (inside || w.pads_with_zeros), !inside, number,
          corner + (i * w.width + j)};
}

// Where a pixel of x lies in one of the kMostWindows that may hold it. Its row is of y.
constexpr Tap TapOfPixel(const Pooling& w, const Pixel& pixel, int window) {
  const int up = window / 2;
  const int back = window % 2;
  const int i = ((pixel.y + w.top) & 1) + 2 * up;
  const int j = ((pixel.x + w.left) & 1) + 2 * back;
  const int y = (pixel.y + w.top) >> 1;  // Of the last of those windows.
  const int x = (pixel.x + w.left) >> 1;
  const int64_t last = (pixel.image * w.pooled_height + y) * w.pooled_width + x;
  const bool inside = y >= up && y - up < w.pooled_height && x >= back && x - back < w.pooled_width;
  return {inside && i < w.window && j < w.window, false, i * kLargestWindow + j,
          last - (up * w.pooled_width + back)};
}

// A cell is the first 2 x 2 taps of a window, or of one that would lie past the last. Cells cover
// x.
inline constexpr int kCellPixels = 4;
constexpr Tap CellPixel(const Pooling& w, const Pixel& cell, int n) {
  return TapOfWindow(w, cell, n / 2 * kLargestWindow + n % 2);
}
constexpr int CellsDown(const Pooling& w) { return CeilDiv(w.top + w.height, 2); }
constexpr int CellsAcross(const Pooling& w) { return CeilDiv(w.left + w.width, 2); }

// The problem with images of another size.
constexpr Problem Resized(Problem p, int64_t height, int64_t width) {
  if (p.pooling.channels_first) {
    p.inner = height * width;
  } else {
    p.outer = ImageCount(p) * height * width;
  }
  return p;
}

// What a window's maximum starts from.
constexpr double LeastMaximum(const Problem& p) {
  using Limits = std::numeric_limits<double>;
  if (p.pooling.nan_rule != FBN_PRIVATE_NAN_IS_LOWEST) return -Limits::infinity();
  switch (DtypeOf(p.dtype)) {
    case FBN_FLOAT16:
      return -65504;
    case FBN_BFLOAT16:
      return -0x1.fep127;
    case FBN_FLOAT32:
      return std::numeric_limits<float>::lowest();
    case FBN_FLOAT64:
      break;
  }
  return Limits::lowest();
}

// Only the winners have a gradient, so backward's sums are those of a smaller problem, whose x is
// the winners and whose side input is the taps. Its count is not the batch's.
constexpr Problem WinnersProblem(const Problem& p) {
  return Pools(p) ? Resized(p, p.pooling.pooled_height, p.pooling.pooled_width) : p;
}

inline BackwardArgs WinnersArgs(const Problem& p, BackwardArgs args) {
  if (!Pools(p)) return args;
  const auto* reserve = static_cast<const char*>(args.reserve);
  args.x = reserve + WinnersOffset(p);
  args.side_input = reserve + TapsOffset(p);
  return args;
}

// The problem of the second result, whose gradient's sums add to the winners'.
constexpr Problem UnpooledProblem(Problem p) {
  p.pooling = {};
  p.keeps_unpooled = 0;
  return p;
}

inline ForwardArgs UnpooledArgs(ForwardArgs args) {
  args.y = args.unpooled;
  return args;
}

inline BackwardArgs UnpooledArgs(BackwardArgs args) {
  args.dy = args.dunpooled;
  return args;
}

// Whether each value lies in exactly one window, which can then write it. Otherwise the second
// result takes a pass of its own.
constexpr bool WindowsWriteUnpooled(const Problem& p) {
  const Pooling& w = p.pooling;
  return p.keeps_unpooled && w.window == 2 && w.top == 0 && w.left == 0 &&
         2 * w.pooled_height >= w.height && 2 * w.pooled_width >= w.width;
}

// Whether the winners' sums must read the taps, to leave out the windows that padding won.
constexpr bool DropsPadding(const Problem& winners) { return winners.pooling.pads_with_zeros; }

}  // namespace fbn
