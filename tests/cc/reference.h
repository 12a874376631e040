// The activations in float64, from their definitions.
#pragma once

#include <algorithm>
#include <cmath>

#include "cc/core/problem.h"

namespace fbn::test {

struct Point {
  double value;
  double slope;
};

// v * gate.
inline Point Gated(double v, double gate, double gate_slope) {
  return {v * gate, gate + v * gate_slope};
}

inline Point Activate(const ActivationChoice& choice, double v) {
  const auto sigmoid = [](double u) { return 1 / (1 + std::exp(-u)); };
  switch (choice.kind) {
    case FBN_ACTIVATION_NONE:
      return {v, 1};
    case FBN_ACTIVATION_RELU:
      return {std::max(v, 0.0), v > 0 ? 1.0 : 0};
    case FBN_ACTIVATION_RELU6:
      return {std::clamp(v, 0.0, 6.0), v > 0 && v < 6 ? 1.0 : 0};
    case FBN_ACTIVATION_LEAKY_RELU:
      return Gated(v, v > 0 ? 1 : choice.negative_slope, 0);
    case FBN_ACTIVATION_SILU:
      return Gated(v, sigmoid(v), sigmoid(v) * (1 - sigmoid(v)));
    case FBN_ACTIVATION_HARD_SILU:
      return Gated(v, std::clamp(v / 6 + 0.5, 0.0, 1.0), std::abs(v) < 3 ? 1.0 / 6 : 0);
    case FBN_ACTIVATION_GELU:
      return Gated(v, std::erfc(-v / M_SQRT2) / 2, std::exp(-v * v / 2) / std::sqrt(2 * M_PI));
    case FBN_ACTIVATION_GELU_TANH: {
      const double rate = 2 * std::sqrt(2 / M_PI);  // (1 + tanh(u)) / 2 is sigmoid(2 u).
      const double u = rate * (v + 0.044715 * v * v * v);
      return Gated(v, sigmoid(u), sigmoid(u) * sigmoid(-u) * rate * (1 + 3 * 0.044715 * v * v));
    }
    case FBN_ACTIVATION_MISH: {
      const double gate = std::tanh(std::log1p(std::exp(v)));
      return Gated(v, gate, (1 - gate * gate) * sigmoid(v));
    }
    case FBN_ACTIVATION_ELU:
      return v > 0 ? Point{v, 1} : Point{std::expm1(v), std::exp(v)};
  }
  return {NAN, NAN};
}

inline Point Activate(const Problem& p, double v) { return Activate(ActivationOf(p), v); }

}  // namespace fbn::test
