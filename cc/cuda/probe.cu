#include "cc/cuda/common/early_launch.cuh"
#include "cc/cuda/probe.h"

namespace fbn::cuda {
namespace {

__global__ void EmptyKernel() {}

}  // namespace

cudaError_t CompiledArchitecture(int* architecture) {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, EmptyKernel);
  *architecture = attributes.ptxVersion;
  return error;
}

// On a stream of its own. In the caller's, a refusal would invalidate a capture.
bool GrantsCooperativeLaunch(int blocks, int shared_bytes) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaStream_t stream = nullptr;
  bool granted = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess;
  if (granted) {
    cudaFuncSetAttribute(EmptyKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    const Launch launch{dim3(blocks), 1, {stream, false}, true, static_cast<size_t>(shared_bytes)};
    granted = launch(EmptyKernel) == cudaSuccess;
    cudaStreamDestroy(stream);
  }
  cudaGetLastError();
  cudaThreadExchangeStreamCaptureMode(&mode);
  return granted;
}

}  // namespace fbn::cuda
