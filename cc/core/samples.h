// The sample index: sums and factors for each sample and channel, as [samples, ..., channels].
#pragma once

#include <algorithm>

#include "cc/core/partials.h"

namespace fbn {

constexpr Problem OneSample(Problem p) {
  p.outer /= p.samples;
  p.samples = 1;
  return p;
}

// Of one channel.
constexpr int64_t ValuesPerSample(const Problem& p) { return ValuesPerChannel(OneSample(p)); }
constexpr size_t SampleVectorBytes(const Problem& p) { return p.samples * VectorBytes(p); }

// What is summed: dy times the activation's value, and the two terms of a backward Partial.
enum SampleTerm { kWeightedValue, kFirstTerm, kSecondTerm, kSampleTerms };

// How many parts a sample's values may be cut into. Where samples are many, they need none.
constexpr int64_t MostSampleParts(const Problem& p) {
  constexpr int64_t kMostPieceValues = 1 << 20;
  return std::clamp<int64_t>(kMostPieceValues / kSampleTerms / p.channels / p.samples, 1, 256);
}

// The float64 values of workspace that those take.
constexpr int64_t SamplePieceValues(const Problem& p) {
  const bool has_parts = HasSamples(p) && MostSampleParts(p) > 1;
  return has_parts ? p.samples * MostSampleParts(p) * kSampleTerms * p.channels : 0;
}

// Where the sums go. They are for the gate if there is a dgate. Otherwise they are means, and dy
// is 1.
template <class Real>
class SampleSums {
 public:
  SampleSums(const Problem& p, const BackwardArgs& args, int64_t parts, double* pieces)
      : values_(static_cast<Real*>(args.dgate ? args.dgate : args.means)),
        terms_(static_cast<Real*>(args.dgate ? args.gate_sums : args.mean_sums)),
        divisor_(args.dgate ? 1 : static_cast<double>(ValuesPerSample(p))),
        samples_(p.samples),
        channels_(p.channels),
        parts_(parts),
        pieces_(pieces) {}

  FBN_HOST_DEVICE int64_t parts() const { return parts_; }

  FBN_HOST_DEVICE void Set(int64_t sample, int64_t part, int term, int64_t channel,
                           double sum) const {
    if (parts_ == 1) return Store(sample, term, channel, sum);
    pieces_[part * entries() + (sample * kSampleTerms + term) * channels_ + channel] = sum;
  }

  // Once all is set, this object must be called with each index below this.
  int64_t merges() const { return parts_ == 1 ? 0 : entries(); }

  FBN_HOST_DEVICE void operator()(int64_t entry) const {
    double sum = 0;
    for (int64_t part = 0; part < parts_; ++part) sum += pieces_[part * entries() + entry];
    const int64_t row = entry / channels_;
    Store(row / kSampleTerms, static_cast<int>(row % kSampleTerms), entry % channels_, sum);
  }

 private:
  FBN_HOST_DEVICE int64_t entries() const { return samples_ * kSampleTerms * channels_; }

  FBN_HOST_DEVICE void Store(int64_t sample, int term, int64_t channel, double sum) const {
    Real* row = term == kWeightedValue ? values_ + sample * channels_
                                       : terms_ + (2 * sample + term - kFirstTerm) * channels_;
    row[channel] = static_cast<Real>(sum / divisor_);
  }

  Real* values_;
  Real* terms_;
  double divisor_;
  int64_t samples_;
  int64_t channels_;
  int64_t parts_;
  double* pieces_;
};

// Backward's sums as a PartialTable would give them, a part for each sample, but with no counts.
// The gradient that arrives is dy * gate + dmeans / values, so they need no pass over the tensors.
template <class Real>
struct GatedTable {
  GatedTable(const Problem& p, const fbn_private_buffers& given)
      : buffers(given), parts(Elements(p) > 0 ? p.samples : 0), channels(p.channels) {}

  FBN_HOST_DEVICE Partial Get(int64_t sample, int64_t channel) const {
    const auto at = [&](const void* values, int64_t row) -> double {
      return static_cast<const Real*>(values)[row * channels + channel];
    };
    const auto sum = [&](int64_t row) {
      return at(buffers.gate, sample) * at(buffers.gate_sums, row) +
             at(buffers.dmeans, sample) * at(buffers.mean_sums, row);
    };
    return {0, sum(2 * sample), sum(2 * sample + 1)};
  }

  fbn_private_buffers buffers;
  int64_t parts;
  int64_t channels;
};

}  // namespace fbn
