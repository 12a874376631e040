#include "cc/api/dispatch.h"

#include <array>
#include <cstdio>
#include <set>

#include "cc/core/environment.h"
#include "cc/core/names.h"
#include "cc/core/validation.h"
#include "cc/cpu/backend.h"
#include "cc/cudnn/traits.h"

#ifdef FBN_WITH_CUDA
#include "cc/cuda/backend.h"
#include "cc/cudnn/backend.h"
#define FBN_IF_CUDA(getter) getter
#else
#define FBN_IF_CUDA(getter) nullptr
#endif

namespace fbn {
namespace {

struct Entry {
  fbn_backend id;
  fbn_device device;
  BackendTraits traits;
  const Backend& (*get)();  // Null if this build leaves it out.
};

constexpr std::array<Entry, kBackendNames.size() - 1> kBackends = {{
    {FBN_BACKEND_CPU, FBN_DEVICE_CPU, kNativeTraits, &cpu::GetBackend},
    {FBN_BACKEND_CUDA, FBN_DEVICE_CUDA, kNativeTraits, FBN_IF_CUDA(&cuda::GetBackend)},
    {FBN_BACKEND_CUDNN, FBN_DEVICE_CUDA, cudnn::kTraits, FBN_IF_CUDA(&cudnn::GetBackend)},
}};
static_assert(kBackends.back().id == kBackendNames.back().value, "a back end has no entry");

Status NotBuilt() {
  return Unsupported("this is a CPU-only build: reinstall without FUSED_BN_CPU_ONLY");
}

Status Offer(const Entry& entry, const Problem& p, bool will_run) {
  if (entry.device != p.device) {
    return Unsupported("it runs on a ", kDeviceNames[entry.device].text, ", and the data is on a ",
                       kDeviceNames[p.device].text);
  }
  if (!entry.get) return NotBuilt();
  if (HasNeighbours(p) && !entry.traits.is_native) {
    return Unsupported(Pools(p) ? "it does not pool" : "it has no input activation or gate");
  }
  if (IsGrouped(p) && !entry.traits.is_native) return Unsupported("it has no group norm");
  if (will_run || !entry.traits.is_native) FBN_TRY(entry.get().Available());
  return entry.get().Accepts(p);
}

// Writes each line once, so that a training loop does not repeat it.
void Log(const char* call, const Problem& p, const std::string& outcome) {
  constexpr size_t kMostRemembered = 4096;
  static auto& mutex = *new std::mutex;
  static auto& written = *new std::set<std::string>;
  const std::string line = Concat(
      "fused_bn: ", call, p.training ? " training [" : " inference [", p.outer, ", ", p.channels,
      ", ", p.inner, "] ", kDtypeNames[p.dtype].text, " ",
      IsGrouped(p) ? Concat(p.grouping.groups, " groups ") : "",
      ActivatesInput(p) ? Concat(kActivationNames[p.input_activation].text, "+norm+") : "",
      AddsBefore(p) ? "add+" : "", kActivationNames[p.activation].text, AddsAfter(p) ? "+add" : "",
      Pools(p) ? "+pool" : "", HasSamples(p) ? "+gate" : "", ": ", outcome, "\n");
  const std::lock_guard lock(mutex);
  if (written.size() == kMostRemembered) written.clear();
  if (written.insert(line).second) std::fputs(line.c_str(), stderr);
}

}  // namespace

BackendTraits TraitsOf(int32_t id) {
  for (const Entry& entry : kBackends) {
    if (entry.id == id) return entry.traits;
  }
  return id == FBN_BACKEND_AUTO ? kNativeTraits : BackendTraits{};
}

bool DriverTakesPtx() {
#ifdef FBN_WITH_CUDA
  return cuda::DriverTakesPtx();
#else
  return false;
#endif
}

Status FindBackend(int32_t id, const Backend** found) {
  for (const Entry& entry : kBackends) {
    if (entry.id != id) continue;
    if (!entry.get) return NotBuilt();
    *found = &entry.get();
    return (*found)->Available();
  }
  return InvalidArgument("backend is ", id, ": it must be from 1 to ", kBackends.size());
}

Status ChooseBackend(const Problem& p, const char* call, const Backend** chosen) {
  static const bool logging = EnvironmentFlag("FUSED_BN_LOG");
  FBN_TRY(CheckProblem(p));
  const bool logs = logging && call;
  const bool automatic = p.backend == FBN_BACKEND_AUTO;
  std::string declined;
  for (const Entry& entry : kBackends) {
    if (automatic ? entry.device != p.device && !logs : entry.id != p.backend) continue;
    const Status offer = Offer(entry, p, call);
    if (offer.ok()) {
      *chosen = &entry.get();
      if (logs) Log(call, p, Concat(declined, "chose ", kBackendNames[entry.id].text));
      return {};
    }
    declined +=
        Concat("back end ", kBackendNames[entry.id].text, " declined: ", offer.message(), "; ");
  }
  declined.resize(declined.size() - 2);
  if (logs) Log(call, p, declined);
  return Unsupported(declined, automatic ? "" : "; backend auto takes every problem");
}

}  // namespace fbn
