// The second pass of forward and of backward, with max pooling.
#pragma once

#include "cc/core/pooling.h"
#include "cc/cpu/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// The same few channels of any row: a whole vector, or what is left at a row's end.
template <class T, bool kWhole>
struct Column {
  HWY_INLINE VecOf<T> Get(const void* tensor, int64_t row) const {
    const T* from = static_cast<const T*>(tensor) + row * channels + first;
    if (kWhole) return Load(from);
    T lanes[kLanes<T>] = {};
    std::copy_n(from, channels - first, lanes);
    return Load(lanes);
  }

  HWY_INLINE void Put(VecOf<T> value, void* tensor, int64_t row, bool around_cache) const {
    T* to = static_cast<T*>(tensor) + row * channels + first;
    if constexpr (kWhole && sizeof(T) > 2) {
      if (around_cache && IsAligned(to, sizeof(value))) return hn::Stream(value, TagOf<T>(), to);
    }
    if (kWhole) return Store(value, to);
    T lanes[kLanes<T>];
    Store(value, lanes);
    std::copy_n(lanes, channels - first, to);
  }

  HWY_INLINE VecOf<T> Of(const void* coefficients) const {
    return Load(static_cast<const RealOf<T>*>(coefficients) + first);
  }

  int64_t channels;
  int64_t first;
};

template <class T, class Function>
HWY_INLINE void ForEachColumn(int64_t channels, const Function& function) {
  int64_t first = 0;
  for (; first + kLanes<T> <= channels; first += kLanes<T>) {
    function(Column<T, true>{channels, first});
  }
  if (first < channels) function(Column<T, false>{channels, first});
}

// Calls function(row, its taps, how many) for the span's rows, which are of images of this size.
template <int kMost, class FindTap, class Function>
HWY_INLINE void ForEachRow(const Span& span, int64_t height, int64_t width, const FindTap& find_tap,
                           const Function& function) {
  Pixel pixel = Pixel::At(span.begin, height, width);
  for (int64_t row = span.begin; row < span.end; ++row) {
    Tap taps[kMost];
    int count = 0;
#pragma GCC unroll 9
    for (int i = 0; i < kMost; ++i) {
      taps[count] = find_tap(pixel, i);
      count += taps[count].exists;
    }
    function(row, taps, count);
    if (++pixel.x == width) pixel = Pixel::At(row + 1, height, width);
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

template <class T, Gate kGate>
void PoolRows(const Problem p, const ForwardArgs args, const Coefficients k, const Span span) {
  const TagOf<T> d;
  const Activation<T> activation(p);
  const Pooling& w = p.pooling;
  const auto least = hn::Set(d, static_cast<RealOf<T>>(LeastMaximum(p)));
  const bool nan_wins = w.nan_rule == FBN_PRIVATE_NAN_WINS;
  char* const reserve = static_cast<char*>(args.reserve);
  void* const winners = reserve ? reserve + WinnersOffset(p) : nullptr;
  void* const winning_taps = reserve ? reserve + TapsOffset(p) : nullptr;
  const auto find_tap = [&](const Pixel& pixel, int i) { return TapOfWindow(w, pixel, i); };
  ForEachRow<kTaps>(
      span, w.pooled_height, w.pooled_width, find_tap,
      [&](int64_t row, const Tap* taps, int count) FBN_LOOP_BODY {
        ForEachColumn<T>(p.channels, [&](const auto column) FBN_LOOP_BODY {
          const auto mean = column.Of(k.mean), gain = column.Of(k.gain), bias = column.Of(k.bias);
          auto best = least, winner = hn::Zero(d), winning_tap = hn::Zero(d);
          for (int i = 0; i < count; ++i) {
            auto x = hn::Zero(d), y = hn::Zero(d), tap = hn::Set(d, kNoTap);
            if (HWY_LIKELY(!taps[i].is_padding)) {
              x = column.Get(args.x, taps[i].row);
              y = Rounded<T>(activation.Value(kGate, hn::MulAdd(hn::Sub(x, mean), gain, bias)));
              tap = hn::Set(d, static_cast<RealOf<T>>(taps[i].number));
            }
            if (i == 0) winner = x, winning_tap = tap;  // Unless another wins.
            auto wins = hn::Gt(y, best);
            if (nan_wins) wins = hn::Or(wins, hn::IsNaN(y));
            best = hn::IfThenElse(wins, y, best);
            winner = hn::IfThenElse(wins, x, winner);
            winning_tap = hn::IfThenElse(wins, tap, winning_tap);
          }
          column.Put(best, args.y, row, span.around_cache);
          if (!reserve) return;
          column.Put(winner, winners, row, span.around_cache);
          column.Put(winning_tap, winning_taps, row, span.around_cache);
        });
      });
}

template <class T, Gate kGate>
void PooledInputGradientRows(const Problem p, const BackwardArgs args, const Coefficients k,
                             const Span span) {
  const TagOf<T> d;
  const Activation<T> activation(p);
  const Pooling& w = p.pooling;
  const void* const winning_taps = static_cast<const char*>(args.reserve) + TapsOffset(p);
  const auto find_tap = [&](const Pixel& pixel, int i) { return TapOfPixel(w, pixel, i); };
  ForEachRow<kMostWindows>(
      span, w.height, w.width, find_tap,
      [&](int64_t row, const Tap* taps, int count) FBN_LOOP_BODY {
        ForEachColumn<T>(p.channels, [&](const auto column) FBN_LOOP_BODY {
          auto g = hn::Zero(d);
          for (int i = 0; i < count; ++i) {
            const auto won = hn::Eq(column.Get(winning_taps, taps[i].row),
                                    hn::Set(d, static_cast<RealOf<T>>(taps[i].number)));
            g = hn::Add(g, hn::IfThenElseZero(won, column.Get(args.dy, taps[i].row)));
          }
          const auto centered = hn::Sub(column.Get(args.x, row), column.Of(k.mean));
          const auto gain = column.Of(k.gain);
          g = hn::Mul(g, activation.Slope(kGate, hn::MulAdd(centered, gain, column.Of(k.bias))));
          const auto dx = p.training ? hn::MulAdd(hn::MulAdd(centered, column.Of(k.slope), g), gain,
                                                  column.Of(k.constant))
                                     : hn::Mul(g, gain);
          column.Put(dx, args.dx, row, span.around_cache);
        });
      });
}

template <class T>
void Pool(const Problem& p, const ForwardArgs& args, const Coefficients& k, const Span& span) {
  const bool is_relu = p.activation == FBN_ACTIVATION_RELU;
  (is_relu ? PoolRows<T, Gate::kRelu> : PoolRows<T, Gate::kAny>)(p, args, k, span);
}

template <class T>
void PooledInputGradient(const Problem& p, const BackwardArgs& args, const Coefficients& k,
                         const Span& span) {
  const bool is_relu = p.activation == FBN_ACTIVATION_RELU;
  (is_relu ? PooledInputGradientRows<T, Gate::kRelu>
           : PooledInputGradientRows<T, Gate::kAny>)(p, args, k, span);
}

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
