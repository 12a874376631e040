#pragma once

#include <memory>

#include "cc/core/backend.h"
#include "cc/cudnn/channel_step.h"
#include "cc/cudnn/library.h"

namespace fbn::cudnn {

// The device that cuDNN runs on, and our kernels for it.
struct Platform {
  const Backend& native;
  Status (*current_device)(int* device);
  Status (*for_each_channel)(const ChannelStep& step, void* stream);
};

// `opened` is the result of opening `library`.
std::unique_ptr<Backend> MakeBackend(const Platform& platform, const Library& library,
                                     Status opened);

// On the GPU, with the process's cuDNN.
const Backend& GetBackend();

}  // namespace fbn::cudnn
