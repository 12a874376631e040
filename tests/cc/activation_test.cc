// The smooth activations over the whole range of float: the CPU's vectors, and the GPU's formulas.
#include "cc/core/activation.h"

#include <cstring>
#include <vector>

#include "cc/core/calls.h"
#include "cc/cpu/backend.h"
#include "tests/cc/expect.h"
#include "tests/cc/reference.h"
#include "tests/cc/trial.h"

namespace fbn::test {
namespace {

constexpr std::array kSmooth = {FBN_ACTIVATION_SILU, FBN_ACTIVATION_GELU, FBN_ACTIVATION_GELU_TANH,
                                FBN_ACTIVATION_MISH, FBN_ACTIVATION_ELU};

std::vector<float> Inputs() {
  std::vector<float> x = {INFINITY, -INFINITY, NAN};
  for (uint32_t bits = 0x800000; bits < 0x7f800000; bits += 9973) {
    float value = 0;
    std::memcpy(&value, &bits, sizeof(value));
    x.insert(x.end(), {value, -value});
  }
  return x;
}

Problem Inference(int64_t count, int activation) {
  Problem p = MakeProblem(count, 1, 1, FBN_FLOAT32, activation, false, false);
  p.epsilon = 0;
  return p;
}

// `error` is that of the function's own approximation, relative to its result.
void ExpectRight(const Problem& p, double v, Point found, double error, const std::string& where) {
  const bool is_silu = p.activation == FBN_ACTIVATION_SILU;
  // The others take their limits at infinity, where SiLU gives what its formula does.
  const double at = is_silu ? v : std::clamp(v, -1e40, 1e40);
  Point wanted = Activate(p, at);
  if (v == INFINITY) wanted.value = v;
  // Below 1e-35, an exponential has left float's normal range.
  const auto is_close = [&](double result, double right, double scale) {
    if (std::isnan(right)) return std::isnan(result);
    return result == right || std::abs(result - right) <= (4 * 0x1p-24 + error) * scale + 1e-35;
  };
  // A slope is a sum of terms that can cancel. And the rounding of an exponent that is computed
  // from v moves the result as much as the rounding of v would.
  const double gate = std::abs(wanted.value / at);
  const double reach = std::min(std::abs(v), 100.0);
  const double condition = is_silu ? 1 : 2 + std::abs(wanted.slope) / std::max(gate, 1e-300);
  EXPECT(is_close(found.value, wanted.value, std::abs(wanted.value) * condition), where,
         ToString(p), "value at ", v, " is ", found.value, ", not ", wanted.value);
  const double terms =
      is_silu ? gate * (1 + reach) : std::abs(wanted.slope) + std::min(gate, 1.0) * (1 + reach);
  EXPECT(is_close(found.slope, wanted.slope, terms * condition), where, ToString(p), "slope at ", v,
         " is ", found.slope, ", not ", wanted.slope);
}

void CpuVectors() {
  const std::vector<float> x = Inputs(), dy(x.size(), 1);
  std::vector<float> y(x.size()), dx(x.size());
  const float zero = 0, one = 1;
  ForwardArgs forward = FBN_FORWARD_ARGS_INIT;
  forward.x = x.data(), forward.y = y.data(), forward.mean = &zero, forward.variance = &one;
  BackwardArgs backward = FBN_BACKWARD_ARGS_INIT;
  backward.x = x.data(), backward.mean = &zero, backward.variance = &one;
  backward.dy = dy.data(), backward.dx = dx.data();
  std::vector<char> workspace(1 << 16);
  const Execution on = {sizeof(Execution), workspace.data(), workspace.size()};
  for (const cpu::Target& target : cpu::SupportedTargets()) {
    const auto backend = cpu::MakeBackend(target);
    const std::string name = backend->Description();
    for (const int activation : kSmooth) {
      const Problem p = Inference(static_cast<int64_t>(x.size()), activation);
      EXPECT(Forward(*backend, p, forward, on).ok() && Backward(*backend, p, backward, on).ok(),
             name);
      const double error = activation == FBN_ACTIVATION_GELU ? 1.5e-7 : 0;
      for (size_t i = 0; i < x.size(); ++i) ExpectRight(p, x[i], {y[i], dx[i]}, error, name);
    }
  }
}

template <class Stored>
void GpuFormulas() {
  const std::string name = Concat("for ", sizeof(Stored), " bytes");
  for (const int activation : kSmooth) {
    const Problem p = Inference(1, activation);
    const bool approximates = activation == FBN_ACTIVATION_GELU || activation == FBN_ACTIVATION_ELU;
    const double error = !approximates ? 0 : (sizeof(Stored) == 2 ? 2e-5 : 1.5e-7);
    WithActivation<Stored>(ActivationOf(p), [&](auto formula) {
      for (const float v : Inputs())
        ExpectRight(p, v, {formula.Value(v), formula.Slope(v)}, error, name);
    });
  }
}

}  // namespace
}  // namespace fbn::test

int main() {
  using namespace fbn::test;
  return RunAll({TEST(CpuVectors), TEST(GpuFormulas<float>), TEST(GpuFormulas<uint16_t>)});
}
