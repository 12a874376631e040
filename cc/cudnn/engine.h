// cuDNN's batch norm for one shape, without blending or running statistics. Every buffer is given,
// and none overlaps another. Threads can share an engine, each with a handle of its own.
#pragma once

#include <memory>

#include "cc/core/backend.h"
#include "cc/cudnn/library.h"

namespace fbn::cudnn {

struct Buffers {
  In x;
  In scale;
  In offset;
  // Training writes these two, and backward reads them. Inference reads them, or `variance`.
  Out mean;
  Out inv_variance;
  In variance;
  Out y;
  In dy;
  Out dx;
  Out dscale;
  Out doffset;
  // For fused calls only.
  In side_input;
  Out dz;
  Out reserve;

  Out workspace;
};

class Engine {
 public:
  virtual ~Engine() = default;

  // Whether the add and the ReLU are part of Training and Backward.
  virtual bool fuses() const { return false; }
  virtual bool takes_inv_variance() const = 0;
  const Sizes& sizes() const { return sizes_; }

  virtual Status Training(Handle handle, const Buffers& b, double epsilon) const = 0;
  virtual Status Inference(Handle handle, const Buffers& b, double epsilon) const = 0;
  virtual Status Backward(Handle handle, const Buffers& b, double epsilon) const = 0;

 protected:
  Sizes sizes_;
};

using EnginePointer = std::shared_ptr<const Engine>;

// Any version's plain calls.
Status MakePlainEngine(const Library& library, const Problem& p, EnginePointer* engine);
// The Ex calls. Declines what the version's table row rules out.
Status MakeExEngine(const Library& library, Handle handle, const Problem& p, EnginePointer* engine);
Status MakeGraphEngine(const Library& library, Handle handle, const Problem& p,
                       EnginePointer* engine);

constexpr int DataTypeOf(int dtype) {
  switch (DtypeOf(dtype)) {
    case FBN_FLOAT32:
      return kFloat;
    case FBN_FLOAT16:
      return kHalf;
    case FBN_BFLOAT16:
      return kBfloat16;
    case FBN_FLOAT64:
      return kDouble;
  }
  return -1;
}

}  // namespace fbn::cudnn
