// The names of the C API's enums, in their order.
#pragma once

#include <array>
#include <string_view>

namespace fbn {

inline constexpr std::array<std::string_view, 2> kDeviceNames = {"CPU", "GPU"};
inline constexpr std::array<std::string_view, 4> kBackendNames = {"auto", "cpu", "cuda", "cudnn"};
inline constexpr std::array<std::string_view, 4> kDtypeNames = {"float32", "float16", "bfloat16",
                                                                "float64"};
inline constexpr std::array<std::string_view, 3> kModeNames = {"persistent", "spatial",
                                                               "per-activation"};
inline constexpr std::array<std::string_view, 6> kActivationNames = {
    "none", "relu", "relu6", "leaky_relu", "silu", "hard_silu"};

// The enum value that has this name, or -1.
template <size_t kSize>
constexpr int FindName(const std::array<std::string_view, kSize>& names, std::string_view name) {
  for (size_t i = 0; i < kSize; ++i) {
    if (names[i] == name) return static_cast<int>(i);
  }
  return -1;
}

}  // namespace fbn
