#pragma once

#include <locale>
#include <sstream>
#include <string>
#include <utility>

#include "cc/include/fused_bn.h"

namespace fbn {

// Success allocates nothing.
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(fbn_status code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == FBN_OK; }
  fbn_status code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  fbn_status code_ = FBN_OK;
  std::string message_;
};

template <class... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
Status InvalidArgument(const Parts&... parts) {
  return {FBN_INVALID_ARGUMENT, Concat(parts...)};
}

template <class... Parts>
Status Unsupported(const Parts&... parts) {
  return {FBN_UNSUPPORTED, Concat(parts...)};
}

}  // namespace fbn

#define FBN_TRY(expression)                                            \
  do {                                                                 \
    if (::fbn::Status tried = (expression); !tried.ok()) return tried; \
  } while (false)
