// The kernels with a sample index. A row is a pixel's channels, or else a plane of one channel.
#pragma once

#include <numeric>

#include "cc/core/samples.h"
#include "cc/cpu/activation-inl.h"
#include "cc/cpu/columns-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// Calls function(the gate, as a constant). SiLU is the usual activation before a squeeze-excite.
template <class T, class Function>
HWY_INLINE void WithSampledGate(const Problem& p, const Function& function) {
  if (p.activation == FBN_ACTIVATION_SILU)
    return function(std::integral_constant<Loop, kOwnLoop<T, Loop::kSilu>>());
  function(std::integral_constant<Loop, Loop::kAny>());
}

// What belongs to a vector of a pixel's channels.
template <class T, bool kWhole>
struct PixelFactors {
  HWY_INLINE VecOf<T> OfChannel(const void* values) const { return column.Of(values); }
  HWY_INLINE VecOf<T> OfSample(const void* values) const { return column.At(values, sample); }

  Column<RealOf<T>, kWhole> column;
  int64_t sample;
};

// And to any vector of a plane.
template <class T>
struct PlaneFactors {
  HWY_INLINE VecOf<T> OfChannel(const void* values) const { return At(values, channel); }
  HWY_INLINE VecOf<T> OfSample(const void* values) const { return At(values, plane); }

  static HWY_INLINE VecOf<T> At(const void* values, int64_t index) {
    return hn::Set(TagOf<T>(), static_cast<const RealOf<T>*>(values)[index]);
  }

  int64_t channel;
  int64_t plane;
};

template <class T, bool kWhole>
HWY_INLINE PixelFactors<T, kWhole> FactorsOf(const Column<T, kWhole>& column, int64_t sample) {
  return {{column.channels, column.first}, sample};
}

// Calls function(gate, row, column, factors) for each vector of the span's rows.
template <class T, class Function>
HWY_INLINE void ForEachSampledVector(const Problem& p, const Span span, const Function& function) {
  const int64_t pixels = p.outer / p.samples, channels = p.channels, inner = p.inner;
  WithSampledGate<T>(p, [&](auto gate) FBN_LOOP_BODY {
    for (int64_t row = span.begin; inner > 1 && row < span.end; ++row) {
      const PlaneFactors<T> factors{row % channels, row};
      ForEachColumn<T>(inner,
                       [&](auto column) FBN_LOOP_BODY { function(gate, row, column, factors); });
    }
    for (int64_t row = span.begin, sample = row / pixels; inner == 1 && row < span.end; ++sample) {
      for (const int64_t end = std::min(span.end, (sample + 1) * pixels); row < end; ++row) {
        ForEachColumn<T>(channels, [&](auto column) FBN_LOOP_BODY {
          function(gate, row, column, FactorsOf(column, sample));
        });
      }
    }
  });
  if (span.around_cache) hwy::FlushStream();
}

// Arguments are copied, or every vector store would make the compiler load them again.
template <class T>
void ApplyGate(const Problem& p, const ForwardArgs& given, const Coefficients& channels,
               const Span& span) {
  const CalledActivation<T> activation(ActivationOf(p));
  const ForwardArgs args = given;
  const Coefficients k = channels;
  const bool around_cache = span.around_cache;
  ForEachSampledVector<T>(p, span, [&](auto gate, int64_t row, auto column, auto at) FBN_LOOP_BODY {
    const auto centered = hn::Sub(column.Get(args.x, row), at.OfChannel(k.mean));
    const auto v = hn::MulAdd(centered, at.OfChannel(k.gain), at.OfChannel(k.bias));
    column.Put(hn::Mul(activation.Value(gate, v), at.OfSample(args.gate)), args.y, row,
               around_cache);
  });
}

template <class T>
void GatedInputGradient(const Problem& p, const BackwardArgs& given, const Coefficients& channels,
                        const Span& span) {
  const CalledActivation<T> activation(ActivationOf(p));
  const BackwardArgs args = given;
  const Coefficients k = channels;
  const bool training = p.training, around_cache = span.around_cache;
  const auto share = hn::Set(TagOf<T>(), 1 / static_cast<RealOf<T>>(ValuesPerSample(p)));
  ForEachSampledVector<T>(p, span, [&](auto gate, int64_t row, auto column, auto at) FBN_LOOP_BODY {
    const auto centered = hn::Sub(column.Get(args.x, row), at.OfChannel(k.mean));
    const auto gain = at.OfChannel(k.gain);
    const auto arrived = hn::MulAdd(column.Get(args.dy, row), at.OfSample(args.gate),
                                    hn::Mul(at.OfSample(args.dmeans), share));
    const auto g =
        activation.Gradient(gate, hn::MulAdd(centered, gain, at.OfChannel(k.bias)), arrived);
    const auto dx = training ? hn::MulAdd(hn::MulAdd(centered, at.OfChannel(k.slope), g), gain,
                                          at.OfChannel(k.constant))
                             : hn::Mul(g, gain);
    column.Put(dx, args.dx, row, around_cache);
  });
}

// Sums a few vectors in Real, and adds those sums in float64.
template <class T, Loop kLoop>
class SampleSummer {
  using V = VecOf<T>;
  using Real = RealOf<T>;
  static constexpr int64_t kStretch = 16;
  static constexpr int64_t kGroup = 512;  // Channels whose sums stay in the first-level cache.

 public:
  SampleSummer(const Problem& p, const BackwardArgs& args, const Coefficients& k,
               const SampleSums<Real>& results)
      : p_(p), args_(args), k_(k), results_(results), activation_(ActivationOf(p)) {}

  void SumPixels(int64_t sample, int64_t part) {
    const int64_t pixels = p_.outer / p_.samples, length = CeilDiv(pixels, results_.parts());
    const int64_t begin = sample * pixels + part * length;
    const int64_t end = std::min(begin + length, (sample + 1) * pixels);
    for (int64_t left = 0; left < p_.channels; left += kGroup) {
      const int64_t right = std::min(left + kGroup, p_.channels);
      Clear(RoundUp(right - left, kLanes<T>));
      for (int64_t top = begin; top < end; top += kStretch) {
        ForEachColumn<T>(p_.channels, left, right, [&](auto column) FBN_LOOP_BODY {
          Terms terms;
          for (int64_t row = top; row < std::min(top + kStretch, end); ++row) {
            Add(row, column, FactorsOf(column, sample), kStretch * p_.channels, terms);
          }
          Flush(terms, column.first - left);
        });
      }
      for (int term = 0; term < kSampleTerms; ++term) {
        for (int64_t c = left; c < right; ++c)
          results_.Set(sample, part, term, c, sums_[term][c - left]);
      }
    }
  }

  void SumPlane(int64_t plane) {
    const PlaneFactors<T> factors{plane % p_.channels, plane};
    Clear(kLanes<T>);
    for (int64_t left = 0; left < p_.inner; left += kStretch * kLanes<T>) {
      Terms terms;
      ForEachColumn<T>(p_.inner, left, std::min(left + kStretch * kLanes<T>, p_.inner),
                       [&](auto column) FBN_LOOP_BODY {
                         Add(plane, column, factors, kStretch * kLanes<T>, terms);
                       });
      Flush(terms, 0);
    }
    for (int term = 0; term < kSampleTerms; ++term) {
      results_.Set(plane / p_.channels, 0, term, factors.channel,
                   std::accumulate(sums_[term], sums_[term] + kLanes<T>, 0.0));
    }
  }

 private:
  struct Terms {
    HWY_INLINE Terms() : value(hn::Zero(TagOf<T>())), first(value), second(value) {}

    V value, first, second;
  };

  // It fetches the element that is `ahead`, which is in the next stretch.
  template <class AnyColumn, class Factors>
  HWY_INLINE void Add(int64_t row, AnyColumn column, Factors at, int64_t ahead,
                      Terms& terms) const {
    const TagOf<T> d;
    auto centered = hn::Sub(column.Get(args_.x, row, ahead * sizeof(T)), at.OfChannel(k_.mean));
    auto dy = args_.dy ? column.Get(args_.dy, row, ahead * sizeof(T)) : hn::Set(d, 1);
    if constexpr (!AnyColumn::kIsWhole) {
      const auto exists = hn::FirstN(d, column.channels - column.first);
      centered = hn::IfThenElseZero(exists, centered), dy = hn::IfThenElseZero(exists, dy);
    }
    const auto v = hn::MulAdd(centered, at.OfChannel(k_.gain), at.OfChannel(k_.bias));
    const auto g = activation_.Gradient(kLoop, v, dy);
    terms.value = hn::MulAdd(dy, activation_.Value(kLoop, v), terms.value);
    terms.first = hn::Add(terms.first, g);
    terms.second = hn::MulAdd(g, centered, terms.second);
  }

  void Clear(int64_t columns) {
    for (double* sums : sums_) std::fill_n(sums, columns, 0.0);
  }

  HWY_INLINE void Flush(const Terms& terms, int64_t column) {
    AddWidened(sums_[kWeightedValue] + column, terms.value);
    AddWidened(sums_[kFirstTerm] + column, terms.first);
    AddWidened(sums_[kSecondTerm] + column, terms.second);
  }

  const Problem& p_;
  const BackwardArgs& args_;
  const Coefficients& k_;
  const SampleSums<Real>& results_;
  CalledActivation<T> activation_;
  alignas(64) double sums_[kSampleTerms][kGroup];
};

template <class T>
void SumSamples(const Problem& p, const BackwardArgs& args, const Coefficients& k, int64_t parts,
                double* pieces, const Span& span) {
  const SampleSums<RealOf<T>> results(p, args, parts, pieces);
  WithSampledGate<T>(p, [&](auto gate) HWY_ATTR {
    SampleSummer<T, gate> summer(p, args, k, results);
    for (int64_t i = span.begin; i < span.end; ++i) {
      p.inner > 1 ? summer.SumPlane(i) : summer.SumPixels(i / parts, i % parts);
    }
  });
}

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
