// The names of the C API's enums. A value that is not here is refused.
#pragma once

#include <array>
#include <string_view>

#include "cc/include/fused_bn.h"

namespace fbn {

struct Name {
  int value;
  std::string_view text;
};

inline constexpr std::array kDeviceNames = {Name{FBN_DEVICE_CPU, "CPU"},
                                            Name{FBN_DEVICE_CUDA, "GPU"}};
inline constexpr std::array kBackendNames = {
    Name{FBN_BACKEND_AUTO, "auto"}, Name{FBN_BACKEND_CPU, "cpu"}, Name{FBN_BACKEND_CUDA, "cuda"},
    Name{FBN_BACKEND_CUDNN, "cudnn"}};
inline constexpr std::array kDtypeNames = {
    Name{FBN_FLOAT32, "float32"}, Name{FBN_FLOAT16, "float16"}, Name{FBN_BFLOAT16, "bfloat16"},
    Name{FBN_FLOAT64, "float64"}};
inline constexpr std::array kModeNames = {Name{FBN_MODE_PERSISTENT, "persistent"},
                                          Name{FBN_MODE_SPATIAL, "spatial"},
                                          Name{FBN_MODE_PER_ACTIVATION, "per-activation"}};
inline constexpr std::array kActivationNames = {
    Name{FBN_ACTIVATION_NONE, "none"},   Name{FBN_ACTIVATION_RELU, "relu"},
    Name{FBN_ACTIVATION_RELU6, "relu6"}, Name{FBN_ACTIVATION_LEAKY_RELU, "leaky_relu"},
    Name{FBN_ACTIVATION_SILU, "silu"},   Name{FBN_ACTIVATION_HARD_SILU, "hard_silu"},
    Name{FBN_ACTIVATION_GELU, "gelu"},   Name{FBN_ACTIVATION_GELU_TANH, "gelu_tanh"},
    Name{FBN_ACTIVATION_MISH, "mish"},   Name{FBN_ACTIVATION_ELU, "elu"},
};

// Whether an array can be indexed by its entries' `value`.
template <class Entries>
constexpr bool IsInOrder(const Entries& entries) {
  int next = 0;
  for (const auto& entry : entries) {
    if (entry.value != next++) return false;
  }
  return true;
}

static_assert(IsInOrder(kDeviceNames) && IsInOrder(kBackendNames) && IsInOrder(kDtypeNames) &&
              IsInOrder(kModeNames) && IsInOrder(kActivationNames));

// The enum value that has this name, or -1.
template <class Names>
constexpr int FindName(const Names& names, std::string_view text) {
  for (const Name& name : names) {
    if (name.text == text) return name.value;
  }
  return -1;
}

}  // namespace fbn
