// Stands in for a cuDNN version, in host memory: it computes what that version documents, and
// rejects what that version rejects. It knows nothing of cc/cudnn/versions.h.
#pragma once

#include <atomic>

#include "cc/cudnn/declarations.h"

namespace fbn::test {

struct DoubleState {
  int version = 0;                // major * 10000 + minor * 100 + patch
  bool refuses_ex_calls = false;  // Although their size queries succeed.
  std::atomic<int> misuses = 0;   // Calls that the version is documented to reject.
  std::atomic<int> fused_calls = 0;
  std::atomic<int> live_objects = 0;
};

DoubleState& CudnnDouble();

cudnn::Functions InstallCudnnDouble(int version);

}  // namespace fbn::test
