// The second pass of forward and of backward, with max pooling.
#pragma once

#include "cc/core/pooling.h"
#include "cc/cpu/activation-inl.h"
#include "cc/cpu/columns-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// Only these cases are unrolled, which keeps the build short.
template <Loop kLoop, class AnyColumn>
inline constexpr bool kIsUsual =
    (kLoop == Loop::kRelu || kLoop == Loop::kInput) && AnyColumn::kIsWhole;

// Calls function(index, its place) for the span's indices, which count places in images of this
// size.
template <class Function>
HWY_INLINE void ForEachPlace(const Span& span, int64_t height, int64_t width,
                             const Function& function) {
  Pixel place = Pixel::At(span.begin, height, width);
  for (int64_t index = span.begin; index < span.end; ++index) {
    function(index, place);
    if (++place.x == width) place = Pixel::At(index + 1, height, width);
  }
  if (span.around_cache) hwy::FlushStream();
}

// As it will be stored: those are the values that tie.
template <class T>
HWY_INLINE VecOf<T> Rounded(VecOf<T> value) {
  if constexpr (sizeof(T) > 2) return value;
  T lanes[kLanes<T>];
  Store(value, lanes);
  return Load(lanes);
}

// The maximum of a window so far, and where it came from.
template <class T>
struct Maximum {
  HWY_INLINE void Offer(VecOf<T> y, VecOf<T> x, int number, bool is_first, bool nan_wins) {
    const auto place = hn::Set(TagOf<T>(), static_cast<RealOf<T>>(number));
    if (is_first) winner = x, tap = place;  // Unless another wins.
    auto wins = hn::Gt(y, value);
    if (nan_wins) wins = hn::Or(wins, hn::IsNaN(y));
    value = hn::IfThenElse(wins, y, value);
    winner = hn::IfThenElse(wins, x, winner);
    tap = hn::IfThenElse(wins, place, tap);
  }

  VecOf<T> value;
  VecOf<T> winner;
  VecOf<T> tap;
};

template <class T, Loop kLoop>
void PoolRows(const Problem p, const ForwardArgs args, const Coefficients k, const Span span) {
  const TagOf<T> d;
  const Activation<T> activation(ActivationOf(p));
  const InputStep<T> input(p);
  const Pooling& w = p.pooling;
  const auto least = hn::Set(d, static_cast<RealOf<T>>(LeastMaximum(p)));
  const bool nan_wins = w.nan_rule == FBN_PRIVATE_NAN_WINS;
  char* const reserve = static_cast<char*>(args.reserve);
  void* const winners = reserve ? reserve + WinnersOffset(p) : nullptr;
  void* const winning_taps = reserve ? reserve + TapsOffset(p) : nullptr;
  void* const unpooled = WindowsWriteUnpooled(p) ? args.unpooled : nullptr;
  const int last_tap = (w.window - 1) * (kLargestWindow + 1);
  ForEachPlace(span, w.pooled_height, w.pooled_width, [&](int64_t row, Pixel pixel) FBN_LOOP_BODY {
    const Tap corner = TapOfWindow(w, pixel, 0);
    const bool is_inside = !corner.is_padding && !TapOfWindow(w, pixel, last_tap).is_padding;
    ForEachColumn<T>(p.channels, [&](const auto column) FBN_LOOP_BODY {
      const auto mean = column.Of(k.mean), gain = column.Of(k.gain), bias = column.Of(k.bias);
      Maximum<T> maximum{least, hn::Zero(d), hn::Zero(d)};
      const auto offer = [&](int64_t from, int number, bool is_first) FBN_LOOP_BODY {
        const auto x = column.Get(args.x, from);
        const auto centered = hn::Sub(input.Value(kLoop, x, column.Of(k.input_bias)), mean);
        const auto y = activation.Value(kLoop, hn::MulAdd(centered, gain, bias));
        if (unpooled) column.Put(y, unpooled, from, span.around_cache);
        maximum.Offer(Rounded<T>(y), x, number, is_first, nan_wins);
      };
      if (kIsUsual<kLoop, decltype(column)> && is_inside) {
#pragma GCC unroll 9
        for (int number = 0; number < kTaps; ++number) {
          const int i = number / kLargestWindow, j = number % kLargestWindow;
          if (std::max(i, j) == 2 && w.window == 2) continue;
          offer(corner.row + (i * int64_t{w.width} + j), number, number == 0);
        }
      } else {
        bool is_first = true;
        for (int number = 0; number <= last_tap; ++number) {
          const Tap tap = TapOfWindow(w, pixel, number);
          if (!tap.exists) continue;
          if (tap.is_padding) {
            maximum.Offer(hn::Zero(d), hn::Zero(d), kNoTap, is_first, false);
          } else {
            offer(tap.row, number, is_first);
          }
          is_first = false;
        }
      }
      column.Put(maximum.value, args.y, row, span.around_cache);
      if (!reserve) return;
      column.Put(maximum.winner, winners, row, span.around_cache);
      column.Put(maximum.tap, winning_taps, row, span.around_cache);
    });
  });
}

// A cell's pixels share their windows, which are therefore read once for all four.
template <class T, Loop kLoop>
void PooledInputGradientCells(const Problem p, const BackwardArgs args, const Coefficients k,
                              const Span span) {
  const TagOf<T> d;
  const Activation<T> activation(ActivationOf(p));
  const InputStep<T> input(p);
  const Pooling& w = p.pooling;
  const void* const winning_taps = static_cast<const char*>(args.reserve) + TapsOffset(p);
  ForEachPlace(
      span, CellsDown(w), CellsAcross(w), [&](int64_t /*index*/, Pixel cell) FBN_LOOP_BODY {
        const Pixel corner{cell.image, 2 * cell.y - w.top, 2 * cell.x - w.left};
        Tap pixels[kCellPixels];
        Tap windows[kMostWindows];
#pragma GCC unroll 4
        for (int i = 0; i < kCellPixels; ++i) {
          pixels[i] = CellPixel(w, cell, i);
          windows[i] = TapOfPixel(w, corner, i);
        }
        ForEachColumn<T>(p.channels, [&](const auto column) FBN_LOOP_BODY {
          VecOf<T> sums[kCellPixels] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
#pragma GCC unroll 4
          for (int window = 0; window < kMostWindows; ++window) {
            if (!windows[window].exists) continue;
            const auto tap = column.Get(winning_taps, windows[window].row);
            const auto dy = column.Get(args.dy, windows[window].row);
#pragma GCC unroll 4
            for (int i = 0; i < kCellPixels; ++i) {
              // A window from above ends in the cell's first line, and one from the left likewise.
              if (i & window) continue;
              const int number = windows[window].number + pixels[i].number;
              const auto won = hn::Eq(tap, hn::Set(d, static_cast<RealOf<T>>(number)));
              sums[i] = hn::Add(sums[i], hn::IfThenElseZero(won, dy));
            }
          }
          const auto mean = column.Of(k.mean), gain = column.Of(k.gain), bias = column.Of(k.bias);
          const auto slope = column.Of(k.slope), constant = column.Of(k.constant);
          const auto finish = [&](int i) FBN_LOOP_BODY {
            if (pixels[i].is_padding) return;
            const auto x = column.Get(args.x, pixels[i].row), input_bias = column.Of(k.input_bias);
            const auto centered = hn::Sub(input.Value(kLoop, x, input_bias), mean);
            if (p.keeps_unpooled)
              sums[i] = hn::Add(sums[i], column.Get(args.dunpooled, pixels[i].row));
            const auto g = activation.Gradient(kLoop, hn::MulAdd(centered, gain, bias), sums[i]);
            const auto dx = p.training ? hn::MulAdd(hn::MulAdd(centered, slope, g), gain, constant)
                                       : hn::Mul(g, gain);
            column.Put(input.Gradient(kLoop, x, input_bias, dx), args.dx, pixels[i].row,
                       span.around_cache);
          };
          if constexpr (kIsUsual<kLoop, decltype(column)>) {
#pragma GCC unroll 4
            for (int i = 0; i < kCellPixels; ++i) finish(i);
          } else {
#pragma GCC unroll 1
            for (int i = 0; i < kCellPixels; ++i) finish(i);
          }
        });
      });
}

template <class T>
void Pool(const Problem& p, const ForwardArgs& args, const Coefficients& k, const Span& span) {
  if (ActivatesInput(p)) return PoolRows<T, Loop::kInput>(p, args, k, span);
  const bool is_relu = p.activation == FBN_ACTIVATION_RELU;
  (is_relu ? PoolRows<T, Loop::kRelu> : PoolRows<T, Loop::kAny>)(p, args, k, span);
}

template <class T>
void PooledInputGradient(const Problem& p, const BackwardArgs& args, const Coefficients& k,
                         const Span& span) {
  if (ActivatesInput(p)) return PooledInputGradientCells<T, Loop::kInput>(p, args, k, span);
  const bool is_relu = p.activation == FBN_ACTIVATION_RELU;
  (is_relu ? PooledInputGradientCells<T, Loop::kRelu>
           : PooledInputGradientCells<T, Loop::kAny>)(p, args, k, span);
}

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
