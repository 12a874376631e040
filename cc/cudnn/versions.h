// Everything that differs between cuDNN versions. No other file tests a version.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string>

namespace fbn::cudnn {

// major * 10000 + minor * 100 + patch, as cuDNN 9 counts.
using Version = int64_t;

// How a library must be called.
struct Interface {
  bool takes_inv_variance;  // Inference takes 1 / sqrt(variance + epsilon).
  bool one_blend_pair;      // Backward has no alpha and beta for the parameter gradients.
  int first_unsupported;    // The statuses that mean "not supported".
  int last_unsupported;
  // To be opened before any call, which would otherwise abort the process.
  std::array<const char*, 2> sub_libraries;
};

// What a library can do. FUSED_BN_CUDNN_MAX_VERSION takes these from an older row.
struct Features {
  bool persistent;
  bool ex;
  bool ex_any_channels;  // Only add + ReLU needs channels % 4 == 0.
  bool ex_any_dtype;     // Not float16 alone; float64 never.
  bool bfloat16;
  bool graph;
  double min_epsilon;
  int64_t most_inference_batch;
};

struct Traits {
  Version since;
  Interface interface;
  Features features;
};

inline constexpr std::array<const char*, 2> kSplitByUse = {"ops_infer", "ops_train"};
inline constexpr std::array<const char*, 2> kSplitByApi = {"graph", "ops"};

// clang-format off
inline constexpr std::array<Traits, 11> kVersions = {{
    //       inverse one pair unsupported  sub-libraries  persist ex    any C  any T  bf16   graph  epsilon batch
    {40000, {true,  true,  9,    9,    {}},          {false, false, false, false, false, false, 1e-5, 1024}},
    {40005, {true,  false, 9,    9,    {}},          {false, false, false, false, false, false, 1e-5, 1024}},
    {50000, {false, false, 9,    9,    {}},          {false, false, false, false, false, false, 1e-5, 1024}},
    {50110, {false, false, 9,    9,    {}},          {false, false, false, false, false, false, 1e-5, 65535}},
    {70000, {false, false, 9,    9,    {}},          {true,  false, false, false, false, false, 1e-5, 65535}},
    // 7.4.1 has the Ex calls, with illegal accesses and wrong results.
    {70402, {false, false, 9,    9,    {}},          {true,  true,  false, false, false, false, 1e-5, 65535}},
    {70500, {false, false, 9,    9,    {}},          {true,  true,  false, false, false, false, 0,    65535}},
    {80000, {false, false, 9,    9,    kSplitByUse}, {true,  true,  false, false, false, false, 0,    65535}},
    {80100, {false, false, 9,    9,    kSplitByUse}, {true,  true,  false, false, true,  false, 0,    65535}},
    {80200, {false, false, 9,    9,    kSplitByUse}, {true,  true,  true,  false, true,  false, 0,    65535}},
    {90000, {false, false, 3000, 3999, kSplitByApi}, {true,  true,  true,  true,  true,  true,  0,    65535}},
}};
// clang-format on

// In every version.
inline constexpr int64_t kMostElements = std::numeric_limits<int32_t>::max();

// The last row at or before `version`, or the first.
constexpr Traits TraitsOf(Version version) {
  Traits traits = kVersions[0];
  for (const Traits& row : kVersions) {
    if (row.since <= version) traits = row;
  }
  return traits;
}

// Before 9, cudnnGetVersion counts major * 1000.
constexpr Version FromReported(int64_t reported) {
  return reported >= 10000 ? reported : reported / 1000 * 10000 + reported % 1000;
}

inline std::string ToString(Version version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

}  // namespace fbn::cudnn
