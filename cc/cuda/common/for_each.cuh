#pragma once

#include <algorithm>

#include "cc/core/problem.h"

namespace fbn::cuda {

template <class Step>
__global__ void ForEachKernel(int64_t count, const Step step) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) step(i);
}

// Calls step(i) for each i below `count`.
template <class Step>
cudaError_t ForEach(int64_t count, const Step& step, cudaStream_t stream) {
  constexpr int64_t kBlock = 256;
  constexpr int64_t kMostBlocks = 1 << 14;
  if (count == 0) return cudaSuccess;
  ForEachKernel<<<std::min(CeilDiv(count, kBlock), kMostBlocks), kBlock, 0, stream>>>(count, step);
  return cudaGetLastError();
}

}  // namespace fbn::cuda
