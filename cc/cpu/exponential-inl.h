// e^v for float vectors, in far fewer instructions than Highway's, which also serves subnormals.
#pragma once

#include "cc/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// With v = n ln 2 + r and a whole n, e^v is 2^n e^r. It may drop a NaN.
class Exponential {
  using D = TagOf<float>;
  using V = VecOf<float>;

 public:
  HWY_INLINE explicit Exponential(V v) {
    constexpr double kLn2 = 0.6931471805599453;
    constexpr double kShortLn2 = 0x1.62ep-1;  // Its products with n are exact.
    // Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
    const V rounder = All(0x1.8p23 + 127);
    v = hn::Clamp(v, All(-127 * kLn2), All(128 * kLn2));  // These come out as 0 and infinity.
    const V rounded = hn::MulAdd(v, All(1 / kLn2), rounder);
    const V n = hn::Sub(rounded, rounder);
    r_ = hn::NegMulAdd(n, All(kLn2 - kShortLn2), hn::NegMulAdd(n, All(kShortLn2), v));
    power_ = hn::BitCast(D(), hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>(), rounded)));
  }

  HWY_INLINE V Value() const { return hn::Mul(Series(hn::Add(r_, All(1))), power_); }
  HWY_INLINE V Plus(double term) const {
    return hn::MulAdd(Series(hn::Add(r_, All(1))), power_, All(term));
  }
  // Without cancelling near 0.
  HWY_INLINE V MinusOne() const { return hn::MulAdd(Series(r_), power_, hn::Sub(power_, All(1))); }

 private:
  static HWY_INLINE V All(double value) { return hn::Set(D(), static_cast<float>(value)); }

  // `start` plus e^r - 1 - r, by a minimax fit within 4e-9.
  HWY_INLINE V Series(V start) const {
    const V square = hn::Mul(r_, r_);
    V sum = hn::MulAdd(square, All(0.001381454), hn::MulAdd(r_, All(0.008368745), All(0.04166839)));
    sum = hn::MulAdd(square, sum, hn::MulAdd(r_, All(0.16666521), All(0.49999994)));
    return hn::MulAdd(square, sum, start);
  }

  V r_;
  V power_;
};

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
