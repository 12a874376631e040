#include "tests/cc/trial.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "cc/core/calls.h"
#include "cc/core/pooling.h"
#include "cc/core/samples.h"
#include "hwy/base.h"
#include "tests/cc/reference.h"

namespace fbn::test {
namespace {

using Values = std::vector<double>;

// Ends where its allocation ends, so that a sanitizer sees any overrun. Starts as NaN.
class Array {
 public:
  Array(int dtype, int64_t size, int shift = 0)
      : dtype_(dtype),
        size_(size),
        skipped_(shift * ElementBytes(dtype)),
        bytes_(skipped_ + size * ElementBytes(dtype), -1) {}

  void* data() { return bytes_.data() + skipped_; }
  const std::vector<char>& bytes() const { return bytes_; }
  int dtype() const { return dtype_; }

  Values Read() {
    Values values(size_);
    for (int64_t i = 0; i < size_; ++i) values[i] = GetElement(dtype_, data(), i);
    return values;
  }

  // Returns the values as rounded.
  Values Write(const Values& values) {
    for (int64_t i = 0; i < size_; ++i) SetElement(dtype_, data(), i, values[i]);
    return Read();
  }

 private:
  int dtype_;
  int64_t size_;
  size_t skipped_;
  std::vector<char> bytes_;
};

double Norm(const Values& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

class Trial {
 public:
  Trial(const Backend& backend, const Problem& p, const Usage& usage)
      : backend_(backend), p_(p), usage_(usage) {}

  Outcome Run() {
    outcome_.status = [&] {
      FBN_TRY(backend_.Accepts(p_));
      FBN_TRY(QuerySizes(backend_, p_, usage_.context, &sizes_));
      reserve_.resize(sizes_.reserve, -1);
      FBN_TRY(CheckForward());
      return CheckBackward();
    }();
    return outcome_;
  }

 private:
  Array Tensor() const { return {p_.dtype, Elements(p_), usage_.shift}; }
  Array Result() const { return {p_.dtype, Elements(WinnersProblem(p_)), usage_.shift}; }
  Array Vector(int64_t rows = 1) const {
    return {p_.dtype == FBN_FLOAT64 ? FBN_FLOAT64 : FBN_FLOAT32, rows * p_.channels};
  }
  // In [samples, channels].
  int64_t EntryOf(int64_t i) const {
    return i / Elements(OneSample(p_)) * p_.channels + ChannelOf(i);
  }
  int64_t ChannelOf(int64_t i) const { return i / p_.inner % p_.channels; }

  Values Randomize(Array& array, double low, double high) {
    Values values = array.Read();
    for (double& value : values) value = std::uniform_real_distribution(low, high)(random_);
    return array.Write(values);
  }

  template <class Term>
  Values SumByChannel(double factor, const Term& term) const {
    Values sums(p_.channels);
    for (int64_t i = 0; i < Elements(p_); ++i) sums[ChannelOf(i)] += term(i, ChannelOf(i));
    for (double& sum : sums) sum *= factor;
    return sums;
  }

  template <class Term>
  Values SumBySample(double factor, const Term& term) const {
    Values sums(p_.samples * p_.channels);
    for (int64_t i = 0; i < Elements(p_); ++i) sums[EntryOf(i)] += factor * term(i);
    return sums;
  }

  // Prepares `wanted` and the array for a blend, and returns the blend.
  fbn_blend Blend(std::initializer_list<std::pair<Array*, Values*>> results) {
    if (!usage_.blends) return {1, 0};
    for (const auto& [array, wanted] : results) {
      const Values old = Randomize(*array, -1, 1);
      for (size_t i = 0; i < old.size(); ++i) (*wanted)[i] = 0.5 * (*wanted)[i] - 2 * old[i];
    }
    return {0.5, -2};
  }

  // `size` is the norm of the terms, where the result may cancel to less. With `sums_tensor`, they
  // may have been rounded as the tensors are.
  void Compare(const char* name, Array& array, const Values& wanted, double size,
               bool sums_tensor = false) {
    constexpr std::array<double, 4> kTolerance = {1e-5, 0x1p-11, 0x1p-8, 1e-12};
    Values errors = array.Read();
    for (size_t i = 0; i < errors.size(); ++i) errors[i] -= wanted[i];
    const double tolerance =
        usage_.roundings *
        kTolerance[usage_.roundings > 1 || sums_tensor ? p_.dtype : array.dtype()];
    if (!(Norm(errors) <= tolerance * std::max(Norm(wanted), size)))
      outcome_.faults += Concat(name, " errs by ", Norm(errors), "; ");
    outcome_.bits.insert(outcome_.bits.end(), array.bytes().begin(), array.bytes().end());
  }

  template <class Args>
  void Bind(Args* args, Execution* on, size_t workspace_bytes) {
    args->x = x_.data();
    if (p_.has_side_input) args->side_input = side_.data();
    if (!usage_.bare) args->scale = scale_.data(), args->offset = offset_.data();
    if (!usage_.bare && p_.training)
      args->saved_mean = saved_mean_.data(), args->saved_inv_variance = saved_inv_.data();
    args->mean = mean_.data(), args->variance = variance_.data();
    args->reserve = reserve_.data(), args->reserve_bytes = reserve_.size();
    if (ActivatesInput(p_) && !usage_.bare) args->input_bias = input_bias_.data();
    if (HasSamples(p_)) args->gate = gate_.data(), args->mean_sums = mean_sums_.data();
    workspace_ = std::vector<char>(workspace_bytes, -1);
    *on = {sizeof(Execution), workspace_.data(), workspace_bytes,
           usage_.pool,       nullptr,           usage_.context};
  }

  // Also finds the winners.
  Values Pool() {
    const Pooling& w = p_.pooling;
    Values maxima;
    const int64_t length = RowLength(p_);
    for (int64_t i = 0; i < PooledRows(p_) * length; ++i) {
      const int64_t row = i / length, line = row / w.pooled_width;
      std::vector<std::pair<double, int64_t>> window;  // Negated values, and indices.
      for (int tap = 0; tap < w.window * w.window; ++tap) {
        const int64_t y = line % w.pooled_height * 2 - w.top + tap / w.window;
        const int64_t x = row % w.pooled_width * 2 - w.left + tap % w.window;
        const int64_t at =
            ((line / w.pooled_height * w.height + y) * w.width + x) * length + i % length;
        if (y >= 0 && y < w.height && x >= 0 && x < w.width) {
          window.emplace_back(-activated_[at], at);
        } else if (w.pads_with_zeros) {
          window.emplace_back(0, -1);
        }
      }
      std::sort(window.begin(), window.end());
      const auto rival = std::find_if(window.begin(), window.end(), [&](const auto& other) {
        return other.second != window[0].second;
      });
      maxima.push_back(-window[0].first);
      winners_.push_back(window[0].second);
      // Rounding may pick either.
      is_close_call_.push_back(rival != window.end() && rival->first - window[0].first <=
                                                            0.01 * std::abs(rival->first) + 1e-4);
    }
    return maxima;
  }

  Values Unpool(const Values& dy) const {
    Values arrived(Elements(p_));
    for (size_t i = 0; i < dy.size(); ++i) {
      if (winners_[i] >= 0) arrived[winners_[i]] += dy[i];
    }
    return arrived;
  }

  Status CheckForward() {
    Values x = Randomize(x_, -2, 5);
    const Values side = Randomize(side_, -2, 2);
    if (ActivatesInput(p_)) {
      const Values bias = usage_.bare ? Values(p_.channels, 0) : Randomize(input_bias_, -2, 0);
      for (int64_t i = 0; i < Elements(p_); ++i) {
        const Point point = Activate(InputActivationOf(p_), x[i] + bias[ChannelOf(i)]);
        x[i] = point.value, input_slopes_[i] = point.slope;
      }
    }
    const Values scale = usage_.bare ? Values(p_.channels, 1) : Randomize(scale_, 0.5, 3);
    const Values offset = usage_.bare ? Values(p_.channels, 0) : Randomize(offset_, -1, 1);
    Values old_mean = Randomize(mean_, 0, 2), old_variance = Randomize(variance_, 1, 4);
    Values mean = old_mean, variance = old_variance;
    const auto count = static_cast<double>(ValuesPerChannel(p_));
    if (p_.training && count > 0) {
      mean = SumByChannel(1 / count, [&](int64_t i, int64_t) { return x[i]; });
      variance = SumByChannel(1 / count,
                              [&](int64_t i, int64_t c) { return std::pow(x[i] - mean[c], 2); });
      for (int64_t c = 0; c < p_.channels; ++c) {
        old_mean[c] += p_.factor * (mean[c] - old_mean[c]);
        old_variance[c] +=
            p_.factor *
            (variance[c] * (p_.bessel ? count / std::max(count - 1, 1.0) : 1) - old_variance[c]);
      }
    }
    for (int64_t c = 0; c < p_.channels; ++c)
      gain_.push_back(scale[c] / std::sqrt(variance[c] + p_.epsilon));
    for (int64_t i = 0; i < Elements(p_); ++i) {
      const int64_t c = ChannelOf(i);
      unit_.push_back((x[i] - mean[c]) * gain_[c] / scale[c]);
      before_.push_back(unit_[i] * scale[c] + offset[c] + AddsBefore(p_) * side[i]);
      activated_.push_back(Activate(p_, before_[i]).value + AddsAfter(p_) * side[i]);
    }

    ForwardArgs args = FBN_FORWARD_ARGS_INIT;
    Execution on;
    Bind(&args, &on, sizes_.forward_workspace);
    Values y = Pools(p_) ? Pool() : activated_;
    args.blend = Blend({{&y_, &y}});
    args.y = y_.data();
    if (usage_.in_place) y_ = x_, args.x = args.y = y_.data();
    if (p_.training) args.running_mean = mean_.data(), args.running_variance = variance_.data();
    Array unpooled = Tensor();
    if (p_.keeps_unpooled) args.unpooled = unpooled.data();
    FBN_TRY(HasSamples(p_) ? SqueezeAndExcite(args, on, &y) : Forward(backend_, p_, args, on));
    if (p_.keeps_unpooled) Compare("unpooled", unpooled, activated_, 0.1 * Norm(before_));
    Compare("y", y_, y, usage_.roundings > 1 ? Norm(before_) : 0.1 * Norm(before_));
    Compare("running mean", mean_, old_mean, 1);
    Compare("running variance", variance_, old_variance, 1);
    return {};
  }

  Status SqueezeAndExcite(ForwardArgs args, const Execution& on, Values* y) {
    const Values gate = Randomize(gate_, 0, 1);
    for (int64_t i = 0; i < Elements(p_); ++i) (*y)[i] *= gate[EntryOf(i)];
    Array means = Vector(p_.samples);
    args.means = means.data();
    FBN_TRY(Squeeze(backend_, p_, args, on));
    const double share = 1 / static_cast<double>(ValuesPerSample(p_));
    Compare("means", means, SumBySample(share, [&](int64_t i) { return activated_[i]; }),
            Norm(before_) * std::sqrt(share));
    if (!p_.training) return Forward(backend_, p_, args, on);
    args.mean = args.saved_mean, args.variance = args.saved_inv_variance;
    args.saved_mean = args.saved_inv_variance = args.running_mean = args.running_variance = nullptr;
    return Replay(backend_, p_, args, on);
  }

  // Rounding may pick either side.
  bool IsNearKink(int64_t i) const {
    constexpr std::array<double, 4> kKinks = {-3, 0, 3, 6};
    return p_.activation != FBN_ACTIVATION_NONE &&
           std::any_of(kKinks.begin(), kKinks.end(), [&](double kink) {
             return std::abs(before_[i] - kink) < (usage_.roundings > 1 ? 0.1 : 1e-4);
           });
  }

  Status CheckBackward() {
    Array dy = Result(), dx = Tensor(), dz = Tensor(), dscale = Vector(), doffset = Vector();
    Values g = Randomize(dy, -1, 1.5);
    const bool by_result = usage_.by_result && BackwardNeeds(p_, backend_.traits()).y_suffices;
    for (size_t i = 0; i < g.size(); ++i) {
      if (Pools(p_) && is_close_call_[i]) g[i] = 0;
      if (Pools(p_) && winners_[i] < 0) continue;
      if (IsNearKink(Pools(p_) ? winners_[i] : static_cast<int64_t>(i))) g[i] = 0;
    }
    double size = Norm(dy.Write(g));
    if (Pools(p_)) g = Unpool(g);
    Array dunpooled = Tensor(), dmeans = Vector(p_.samples), dgate = Vector(p_.samples);
    Array gate_sums = Vector(2 * p_.samples), dbias = Vector();
    Values wanted_dgate;
    if (p_.keeps_unpooled) {
      Values skip = Randomize(dunpooled, -1, 1.5);
      for (int64_t i = 0; i < Elements(p_); ++i) g[i] += skip[i] *= IsNearKink(i) ? 0 : 1;
      size += Norm(dunpooled.Write(skip));
    } else if (HasSamples(p_)) {
      wanted_dgate = SumBySample(1, [&](int64_t i) { return g[i] * activated_[i]; });
      const auto count = static_cast<double>(ValuesPerSample(p_));
      const Values gate = gate_.Read(), from_mean = Randomize(dmeans, -count, count);
      for (int64_t i = 0; i < Elements(p_); ++i)
        g[i] = g[i] * gate[EntryOf(i)] + from_mean[EntryOf(i)] / count;
    }
    Values terms = g, wanted_dx = g, wanted_dz = g;
    for (int64_t i = 0; i < Elements(p_); ++i)
      terms[i] *= gain_[ChannelOf(i)], g[i] *= Activate(p_, before_[i]).slope;
    if (!AddsAfter(p_)) wanted_dz = g;
    Values sum = SumByChannel(1, [&](int64_t i, int64_t) { return g[i]; });
    Values products = SumByChannel(1, [&](int64_t i, int64_t) { return g[i] * unit_[i]; });
    for (int64_t i = 0; i < Elements(p_); ++i) {
      const int64_t c = ChannelOf(i);
      wanted_dx[i] = input_slopes_[i] * gain_[c] *
                     (g[i] - p_.training * (sum[c] + unit_[i] * products[c]) /
                                 static_cast<double>(ValuesPerChannel(p_)));
    }

    BackwardArgs args = FBN_BACKWARD_ARGS_INIT;
    Execution on;
    Bind(&args, &on, sizes_.backward_workspace);
    if (!Pools(p_)) y_.Write(activated_);
    args.data_blend = Blend({{&dx, &wanted_dx}, {&dz, &wanted_dz}});
    args.parameter_blend = Blend({{&dscale, &products}, {&doffset, &sum}});
    args.y = y_.data(), args.dy = dy.data(), args.dx = dx.data();
    if (usage_.in_place) dx = dy, args.dy = args.dx = dx.data();
    args.dz = p_.has_side_input ? dz.data() : nullptr;
    args.dscale = dscale.data(), args.doffset = doffset.data();
    if (by_result) args.x = args.side_input = args.dscale = args.doffset = nullptr;
    if (p_.keeps_unpooled) args.dunpooled = dunpooled.data();
    if (args.input_bias) args.dbias = dbias.data();
    if (HasSamples(p_)) {
      args.dmeans = dmeans.data(), args.dgate = dgate.data(), args.gate_sums = gate_sums.data();
      FBN_TRY(GateGradient(backend_, p_, args, on));
      Compare("dgate", dgate, wanted_dgate, size);
    }
    FBN_TRY(Backward(backend_, p_, args, on));
    if (args.dbias)
      Compare("dbias", dbias, SumByChannel(1, [&](int64_t i, int64_t) { return wanted_dx[i]; }),
              Norm(terms), true);
    Compare("dx", dx, wanted_dx, Norm(terms));
    if (args.dz) Compare("dz", dz, wanted_dz, size);
    if (by_result) return {};
    Compare("dscale", dscale, products, size);
    Compare("doffset", doffset, sum, size);
    return {};
  }

  const Backend& backend_;
  const Problem& p_;
  const Usage& usage_;
  std::mt19937 random_{0};  // NOLINT(cert-msc51-cpp,bugprone-random-generator-seed)
  Outcome outcome_;
  Sizes sizes_;
  Array x_ = Tensor(), side_ = Tensor(), y_ = Result();
  Array scale_ = Vector(), offset_ = Vector(), mean_ = Vector(), variance_ = Vector();
  Array saved_mean_ = Vector(), saved_inv_ = Vector(), input_bias_ = Vector();
  Array gate_ = Vector(p_.samples), mean_sums_ = Vector(2 * p_.samples);
  Values input_slopes_ = Values(Elements(p_), 1);
  std::vector<char> reserve_, workspace_;
  Values gain_, unit_, before_, activated_;
  std::vector<int64_t> winners_;  // Of each window, or -1 for padding.
  std::vector<bool> is_close_call_;
};

template <class Function>
auto WithStorage(int dtype, const Function& function) {
  if (dtype == FBN_FLOAT16) return function(hwy::float16_t{});
  if (dtype == FBN_BFLOAT16) return function(hwy::bfloat16_t{});
  return WithReal(dtype, function);
}

}  // namespace

double GetElement(int dtype, const void* array, int64_t index) {
  // Highway's own conversion reads these as large numbers.
  if (const auto bits = dtype == FBN_FLOAT16 ? static_cast<const uint16_t*>(array)[index] : 0;
      (bits & 0x7c00) == 0x7c00) {
    return bits & 0x3ff ? NAN : (bits & 0x8000 ? -INFINITY : INFINITY);
  }
  return WithStorage(dtype, [&](auto type) {
    return hwy::ConvertScalarTo<double>(static_cast<const decltype(type)*>(array)[index]);
  });
}

void SetElement(int dtype, void* array, int64_t index, double value) {
  WithStorage(dtype, [&](auto type) {
    static_cast<decltype(type)*>(array)[index] = hwy::ConvertScalarTo<decltype(type)>(value);
  });
}

Problem MakeProblem(int64_t outer, int64_t channels, int64_t inner, int dtype, int activation,
                    bool adds, bool training) {
  Problem p{FBN_PROBLEM_INIT, {}};
  p.outer = outer, p.channels = channels, p.inner = inner;
  p.dtype = dtype, p.activation = activation, p.has_side_input = adds, p.training = training;
  p.factor = 0.25;
  return p;
}

std::string ToString(const Problem& p) {
  return Concat("[", p.outer, ", ", p.channels, ", ", p.inner, "] dtype ", p.dtype, " activation ",
                p.activation, " add ", p.has_side_input, " after ", p.add_after_activation,
                " window ", p.pooling.window, " skip ", p.keeps_unpooled, " input activation ",
                p.input_activation, " samples ", p.samples, " training ", p.training, " mode ",
                p.mode, " epsilon ", p.epsilon, ": ");
}

Outcome RunTrial(const Backend& backend, const Problem& p, const Usage& usage) {
  return Trial(backend, p, usage).Run();
}

}  // namespace fbn::test
