#include "cc/cuda/device.h"

#include <map>
#include <mutex>

#include "cc/core/environment.h"
#include "cc/cuda/probe.h"

namespace fbn::cuda {
namespace {

constexpr int kOldestArchitecture = 70;

Status Query(int ordinal, bool may_cooperate, Device* device) {
  int cooperative = 0, kilohertz = 0, bus_bits = 0;
  for (const auto& [value, attribute] : {
           std::pair{&device->multiprocessors, cudaDevAttrMultiProcessorCount},
           std::pair{&device->shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin},
           std::pair{&device->l2_bytes, cudaDevAttrL2CacheSize},
           std::pair{&kilohertz, cudaDevAttrMemoryClockRate},
           std::pair{&bus_bits, cudaDevAttrGlobalMemoryBusWidth},
           std::pair{&cooperative, cudaDevAttrCooperativeLaunch},
       }) {
    FBN_TRY(FromCuda(cudaDeviceGetAttribute(value, attribute, ordinal), "querying the GPU"));
  }
  device->gigabytes_per_second = static_cast<int>(int64_t{2} * kilohertz * bus_bits / 8 / 1000000);
  int architecture = 0;
  if (const Status loaded = FromCuda(CompiledArchitecture(&architecture), "loading our kernels");
      !loaded.ok()) {
    return Unsupported(loaded.message(),
                       ". This build has no machine code for this GPU, and no PTX ",
                       "that its driver can compile: rebuild on this machine, or with ",
                       "FUSED_BN_CUDA_ARCHS=all. The oldest GPU that we support is Volta");
  }
  if (EnvironmentFlag("FUSED_BN_TWO_PASS")) architecture = kOldestArchitecture;
  device->cooperates = may_cooperate && cooperative &&
                       GrantsCooperativeLaunch(device->multiprocessors, device->shared_bytes);
  device->copies_async = architecture >= 80;
  int uses_mps = 0;
  // Drivers that do not know this attribute have no conditional graphs either.
  if (cudaDeviceGetAttribute(&uses_mps, cudaDevAttrMpsEnabled, ordinal)) cudaGetLastError();
  device->cooperates_in_graphs = !uses_mps;
  int driver = 0;
  FBN_TRY(FromCuda(cudaDriverGetVersion(&driver), "querying the driver"));
  // Older code lacks AwaitEarlierKernels, and older drivers were not tried.
  device->launches_early = architecture >= 90 && driver >= 13000;
  return {};
}

}  // namespace

Status FromCuda(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Or the next launch would report it again.
  return {error == cudaErrorMemoryAllocation ? FBN_OUT_OF_MEMORY : FBN_INTERNAL,
          Concat("CUDA failed while ", action, ": ", cudaGetErrorString(error))};
}

Status CheckForDevices() {
  static const cudaError_t error = [] {
    int count = 0;
    return cudaGetDeviceCount(&count);
  }();
  if (error == cudaSuccess) return {};
  return Unsupported("no GPU is usable (", cudaGetErrorString(error), ")");
}

Status CurrentDevice(bool may_cooperate, Device* device) {
  static auto& mutex = *new std::mutex;
  static auto& known = *new std::map<std::pair<int, bool>, Device>;
  int ordinal = 0;
  FBN_TRY(FromCuda(cudaGetDevice(&ordinal), "finding the current GPU"));
  const std::lock_guard lock(mutex);
  if (const auto found = known.find({ordinal, may_cooperate}); found != known.end()) {
    *device = found->second;
    return {};
  }
  FBN_TRY(Query(ordinal, may_cooperate, device));
  known[{ordinal, may_cooperate}] = *device;
  return {};
}

cudaError_t AllowSharedBytes(const void* kernel, int bytes) {
  // Setting it would wait for any copy from pageable memory, in any thread. Asking does not.
  cudaFuncAttributes now{};
  const cudaError_t error = cudaFuncGetAttributes(&now, kernel);
  if (error != cudaSuccess || now.maxDynamicSharedSizeBytes == bytes) return error;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

bool IsCapturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusActive;
  cudaStreamIsCapturing(stream, &status);
  return status != cudaStreamCaptureStatusNone;
}

std::string DescribeDevices() {
  int count = 0;
  cudaGetDeviceCount(&count);
  std::string text;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    cudaGetDeviceProperties(&properties, ordinal);
    text += Concat(ordinal ? "; " : "", properties.name, " (", properties.major, ".",
                   properties.minor, ", ", properties.multiProcessorCount, " multiprocessors)");
  }
  return text;
}

}  // namespace fbn::cuda
