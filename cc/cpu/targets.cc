#include "cc/cpu/targets.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <unistd.h>
#endif

namespace fbn::cpu {

// Highway's namespaces, which kernels.cc fills.
#define FBN_DECLARE_TARGET(name)                          \
  namespace name {                                        \
  Kernels GetKernels(fbn_dtype dtype, bool many_streams); \
  }

#ifdef __x86_64__

FBN_DECLARE_TARGET(N_AVX3)
FBN_DECLARE_TARGET(N_AVX2)
FBN_DECLARE_TARGET(N_SSE4)
FBN_DECLARE_TARGET(N_SSE2)

namespace {

constexpr int kWaysForManyStreams = 16;

// Older compilers' __builtin_cpu_supports does not know it.
bool HasF16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

}  // namespace

std::vector<Target> SupportedTargets() {
  const bool sse4 = __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("aes") &&
                    __builtin_cpu_supports("pclmul");
  const bool avx2 = sse4 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") && HasF16c();
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd");
  std::vector<Target> targets;
  if (avx512)
    targets.push_back(
        {"avx512", &N_AVX3::GetKernels, sysconf(_SC_LEVEL2_CACHE_ASSOC) >= kWaysForManyStreams});
  if (avx2) targets.push_back({"avx2", &N_AVX2::GetKernels, false});
  if (sse4) targets.push_back({"sse4", &N_SSE4::GetKernels, false});
  targets.push_back({"sse2", &N_SSE2::GetKernels, false});
  return targets;
}

#else

FBN_DECLARE_TARGET(N_NEON_WITHOUT_AES)

std::vector<Target> SupportedTargets() {
  return {{"neon", &N_NEON_WITHOUT_AES::GetKernels, false}};
}

#endif

}  // namespace fbn::cpu
