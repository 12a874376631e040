#include "cc/cuda/backend.h"
#include "cc/cuda/common/for_each.cuh"
#include "cc/cuda/device.h"
#include "cc/cudnn/backend.h"

namespace fbn::cudnn {
namespace {

Status CurrentDevice(int* device) {
  return cuda::FromCuda(cudaGetDevice(device), "finding the current GPU");
}

Status ForEachChannel(const ChannelStep& step, void* stream) {
  return cuda::FromCuda(cuda::ForEach(step.p.channels, step, static_cast<cudaStream_t>(stream)),
                        "launching a per-channel kernel");
}

}  // namespace

const Backend& GetBackend() {
  static const Backend& backend = *[] {
    Library library;
    Status opened = OpenLibrary(&library);
    return MakeBackend({cuda::GetBackend(), &CurrentDevice, &ForEachChannel}, library, opened)
        .release();
  }();
  return backend;
}

}  // namespace fbn::cudnn
