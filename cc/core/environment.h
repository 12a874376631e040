#pragma once

#include <cstdlib>
#include <string_view>

namespace fbn {

// Empty if the variable is not set.
inline std::string_view Environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

inline bool EnvironmentFlag(const char* name) {
  const std::string_view value = Environment(name);
  return !value.empty() && value != "0";
}

}  // namespace fbn
