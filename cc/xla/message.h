// What XLA carries from the compiler to a handler. It is one attribute, an array of words, since
// looking up each member by name costs a microsecond a call.
#pragma once

#include <array>
#include <cstring>
#include <tuple>

#include "cc/adapters/call.h"

namespace fbn {

struct XlaMessage {
  Call call;
  // Sets with a bit for each Operand. The buffers follow the order of Operand.
  int64_t operands = 0;
  int64_t results = 0;

  auto Members() {
    auto& p = call.problem;
    auto& w = call.pooling;
    return std::tie(operands, results, call.step, p.dtype, p.outer, p.channels, p.inner, p.epsilon,
                    p.factor, p.negative_slope, p.training, p.bessel, p.activation,
                    p.has_side_input, p.add_after_activation, p.shares_device, w.window, w.height,
                    w.width, w.pooled_height, w.pooled_width, w.top, w.left, w.pads_with_zeros,
                    w.nan_rule);
  }
};

inline constexpr const char* kMessageAttribute = "message";
inline constexpr size_t kMessageWords = std::tuple_size_v<decltype(XlaMessage().Members())>;

inline std::array<int64_t, kMessageWords> ToWords(XlaMessage message) {
  std::array<int64_t, kMessageWords> words{};
  int64_t* word = words.data();
  std::apply([&](auto&... member) { (std::memcpy(word++, &member, sizeof(member)), ...); },
             message.Members());
  return words;
}

inline XlaMessage FromWords(const int64_t* word) {
  XlaMessage message;
  std::apply([&](auto&... member) { (std::memcpy(&member, word++, sizeof(member)), ...); },
             message.Members());
  return message;
}

}  // namespace fbn
