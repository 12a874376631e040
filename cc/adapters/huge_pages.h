#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace fbn {

// A framework's large output is usually fresh from the kernel, and faulting it in 4 KB at a time
// costs more than the arithmetic. This asks for huge pages, for that buffer alone.
inline void AdviseHugePages(void* buffer, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t skipped = -reinterpret_cast<uintptr_t>(buffer) % kHugePage;
  if (!buffer || bytes < skipped + kHugePage) return;
  madvise(static_cast<char*>(buffer) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

}  // namespace fbn
