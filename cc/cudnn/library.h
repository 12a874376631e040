#pragma once

#include "cc/core/status.h"
#include "cc/cudnn/declarations.h"
#include "cc/cudnn/versions.h"

namespace fbn::cudnn {

// An opened cuDNN.
struct Library {
  Version version = 0;
  Version cap = 0;  // From FUSED_BN_CUDNN_MAX_VERSION, or 0.
  Interface interface{};
  Features features{};
  Functions call;
  bool uses_graph = false;  // In place of the plain calls.

  // FBN_UNSUPPORTED where cuDNN says "not supported".
  Status Check(int status, const char* action) const;

  // The version, and the shims in force.
  std::string Describe() const;
};

// Opens the file that FUSED_BN_CUDNN_LIBRARY names, or else the copy that the process has loaded,
// or else the newest on the library path. Touches no GPU.
Status OpenLibrary(Library* library);

}  // namespace fbn::cudnn
