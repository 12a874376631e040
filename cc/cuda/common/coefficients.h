#pragma once

namespace fbn::cuda {

// The rows of a [kCoefficients, channels] array of Real: an Affine, then a Correction.
enum Coefficient { kMean, kGain, kBias, kSlope, kConstant, kCoefficients };

}  // namespace fbn::cuda
