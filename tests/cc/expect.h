// Enough of a test framework for programs that must also build for another CPU, without Bazel.
#pragma once

#include <atomic>
#include <cstdio>
#include <initializer_list>

#include "cc/core/status.h"

namespace fbn::test {

inline std::atomic<int> failures = 0;

struct Test {
  const char* name;
  void (*run)();
};

inline int RunAll(std::initializer_list<Test> tests) {
  for (const Test& test : tests) {
    const int before = failures;
    test.run();
    std::printf("%s %s\n", failures == before ? "PASSED" : "FAILED", test.name);
  }
  return failures == 0 ? 0 : 1;
}

}  // namespace fbn::test

#define TEST(function) (::fbn::test::Test{#function, function})

// The other arguments say which case this is.
#define EXPECT(condition, ...)                                       \
  do {                                                               \
    if (!(condition) && ++::fbn::test::failures <= 20) {             \
      std::printf("%s:%d: %s: %s\n", __FILE__, __LINE__, #condition, \
                  ::fbn::Concat(__VA_ARGS__).c_str());               \
    }                                                                \
  } while (false)
