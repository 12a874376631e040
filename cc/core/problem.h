// The C API's structs are the vocabulary of every layer. These are the facts derived from them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cc/include/private.h"

#ifdef __CUDACC__
#define FBN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FBN_HOST_DEVICE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define FBN_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#else
#define FBN_UNROLLED(i, count) for (int i = 0; i < (count); ++i)
#endif

namespace fbn {

using Pooling = fbn_private_pooling;

struct Problem : fbn_problem, fbn_private_neighbours {
  // In inference: the statistics are those that training saved, and the reserve is training's.
  bool replays = false;
};

struct ForwardArgs : fbn_forward_args, fbn_private_buffers {};
struct BackwardArgs : fbn_backward_args, fbn_private_buffers {};
using Execution = fbn_execution;

template <class Args>
inline constexpr bool kIsBackward = std::is_same_v<Args, BackwardArgs>;

template <class Int>
constexpr Int CeilDiv(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
constexpr Int RoundUp(Int value, Int multiple) {
  return CeilDiv(value, multiple) * multiple;
}

constexpr int64_t ValuesPerChannel(const Problem& p) { return p.outer * p.inner; }
constexpr int64_t Elements(const Problem& p) { return p.outer * p.inner * p.channels; }

struct ActivationChoice {
  fbn_activation kind;
  double negative_slope;
};

// For a checked problem. A switch over one has no default, so that a missing case fails the build.
constexpr ActivationChoice ActivationOf(const Problem& p) {
  return {static_cast<fbn_activation>(p.activation), p.negative_slope};
}
constexpr ActivationChoice InputActivationOf(const Problem& p) {
  return {static_cast<fbn_activation>(p.input_activation), p.input_negative_slope};
}
constexpr fbn_dtype DtypeOf(int dtype) { return static_cast<fbn_dtype>(dtype); }

constexpr size_t ElementBytes(int dtype) {
  switch (DtypeOf(dtype)) {
    case FBN_FLOAT16:
    case FBN_BFLOAT16:
      return 2;
    case FBN_FLOAT32:
      return 4;
    case FBN_FLOAT64:
      return 8;
  }
  return 0;
}

// The size of the type of parameters, statistics and arithmetic, which the code calls Real.
constexpr size_t RealBytes(int dtype) { return dtype == FBN_FLOAT64 ? 8 : 4; }

constexpr size_t TensorBytes(const Problem& p) { return Elements(p) * ElementBytes(p.dtype); }
constexpr size_t VectorBytes(const Problem& p) { return p.channels * RealBytes(p.dtype); }

constexpr bool Pools(const Problem& p) { return p.pooling.window != 0; }
constexpr bool ActivatesInput(const Problem& p) {
  return p.input_activation != FBN_ACTIVATION_NONE;
}
constexpr bool HasSamples(const Problem& p) { return p.samples != 0; }
constexpr bool IsGrouped(const Problem& p) { return p.grouping.groups != 0; }
constexpr bool HasNeighbours(const Problem& p) {
  return Pools(p) || ActivatesInput(p) || HasSamples(p);
}

// Pooling sees images of rows, a row for each pixel. Channels first, each plane is an image of its
// own, and a row is one value.
constexpr int64_t RowLength(const Problem& p) { return p.pooling.channels_first ? 1 : p.channels; }
constexpr int64_t ImageCount(const Problem& p) {
  const Pooling& w = p.pooling;
  return w.channels_first ? p.outer * p.channels : p.outer / w.height / w.width;
}
constexpr int64_t PooledRows(const Problem& p) {
  return ImageCount(p) * p.pooling.pooled_height * p.pooling.pooled_width;
}

constexpr size_t ResultBytes(const Problem& p) {
  return Pools(p) ? PooledRows(p) * RowLength(p) * ElementBytes(p.dtype) : TensorBytes(p);
}

// Without an activation, the two orders are the same.
constexpr bool AddsAfter(const Problem& p) {
  return p.has_side_input && p.add_after_activation && p.activation != FBN_ACTIVATION_NONE;
}
constexpr bool AddsBefore(const Problem& p) { return p.has_side_input && !AddsAfter(p); }

// Whether backward takes the activation's slope from y, which then stands in args.x too.
constexpr bool GatesByResult(const Problem& p, const BackwardArgs& args) {
  return !p.training && args.y;
}

constexpr bool Blends(const fbn_blend& blend) { return blend.alpha != 1 || blend.beta != 0; }

// Calls function(Real{}).
template <class Function>
auto WithReal(int dtype, const Function& function) {
  return dtype == FBN_FLOAT64 ? function(double{}) : function(float{});
}

inline bool IsAligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace fbn
