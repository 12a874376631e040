// The two conversions between a variance and the inverse standard deviation that cuDNN saves.
#pragma once

#include <cmath>

#include "cc/core/problem.h"

namespace fbn {

struct VarianceToInvVariance {
  double epsilon;

  FBN_HOST_DEVICE double operator()(double variance) const {
#ifdef __CUDA_ARCH__
    return rsqrt(variance + epsilon);
#else
    return 1 / std::sqrt(variance + epsilon);
#endif
  }
};

FBN_HOST_DEVICE double BesselCorrection(double count) {
  return count > 1 ? count / (count - 1) : count;
}

struct InvVarianceToVariance {
  double epsilon;
  double correction;  // BesselCorrection of the sample size, or 1.

  FBN_HOST_DEVICE double operator()(double inv_variance) const {
    const double variance = 1 / (inv_variance * inv_variance) - epsilon;
    return (variance < 0 ? 0 : variance) * correction;
  }
};

// Either conversion over an array, and its step for element i.
struct VarianceConversion {
  int32_t dtype;  // FBN_FLOAT32 or FBN_FLOAT64.
  int64_t count;
  const void* input;
  void* output;
  double epsilon;
  bool to_variance = false;
  double correction = 1;

  FBN_HOST_DEVICE void operator()(int64_t i) const {
    dtype == FBN_FLOAT64 ? Convert<double>(i) : Convert<float>(i);
  }

  template <class Real>
  FBN_HOST_DEVICE void Convert(int64_t i) const {
    const double value = static_cast<const Real*>(input)[i];
    static_cast<Real*>(output)[i] =
        static_cast<Real>(to_variance ? InvVarianceToVariance{epsilon, correction}(value)
                                      : VarianceToInvVariance{epsilon}(value));
  }
};

}  // namespace fbn
