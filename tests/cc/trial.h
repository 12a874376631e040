// Runs one problem forward and backward in host memory, and compares it with plain float64 loops.
#pragma once

#include <string>
#include <vector>

#include "cc/core/backend.h"

namespace fbn::test {

double GetElement(int dtype, const void* array, int64_t index);
void SetElement(int dtype, void* array, int64_t index, double value);

struct Usage {
  bool blends = false;
  bool in_place = false;
  bool bare = false;     // No scale, offset or saved statistics.
  int shift = 0;         // Misaligns the tensors by this many elements.
  double roundings = 1;  // Multiplies the tolerance.
  const fbn_thread_pool* pool = nullptr;
  fbn_context* context = nullptr;
  bool by_result = false;  // Backward gets y in place of x, where that will do.
};

struct Outcome {
  Status status;
  std::string faults;      // Empty if all is right.
  std::vector<char> bits;  // Of every result.
};

Problem MakeProblem(int64_t outer, int64_t channels, int64_t inner, int dtype, int activation,
                    bool adds, bool training);
std::string ToString(const Problem& p);

Outcome RunTrial(const Backend& backend, const Problem& p, const Usage& usage);

}  // namespace fbn::test
