// One call: cuDNN does what it can, and the native back end's inference kernels do the rest.
#pragma once

#include "cc/cudnn/backend.h"
#include "cc/cudnn/context.h"

namespace fbn::cudnn {

// Room for what cuDNN needs and the caller may leave out, and for results that cannot go straight
// to their place: blended, in place, or before an activation that cuDNN does not fuse.
struct Workspace {
  Workspace(const Problem& p, const Engines& engines, size_t native_bytes, bool backward,
            void* base);

  void* zeros;
  void* ones;
  void* mean;
  void* inv_variance;
  void* variance;
  void* dscale;
  void* doffset;
  void* result;  // y or dx.
  void* gated;   // dy times the activation's slope. Backward only.
  void* reserve;
  void* scratch;  // For cuDNN and for the native back end, in turn.
  size_t scratch_bytes;
  size_t bytes;
};

struct Call {
  // The tensors are not empty.
  Status Forward(const ForwardArgs& args) const;
  Status Backward(const BackwardArgs& args) const;

  const Platform& platform;
  const Problem& p;
  const Engines& engines;
  Handle handle;
  double epsilon;  // As cuDNN takes it.
  void* stream;
  Workspace w;
};

}  // namespace fbn::cudnn
