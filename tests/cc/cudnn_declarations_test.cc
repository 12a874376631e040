// Compiles only if cc/cudnn/declarations.h agrees with the real cudnn.h. tests/test_cudnn.py
// compiles it against each version that it installs.
#include <cudnn.h>

#include <type_traits>

#include "cc/cudnn/declarations.h"
#include "cc/cudnn/versions.h"

namespace fbn::cudnn {

template <class Ours, class Theirs>
constexpr bool PassedAlike() {
  if constexpr (std::is_enum_v<Theirs>) {
    return std::is_same_v<Ours, int> && sizeof(Theirs) == sizeof(int);
  } else if constexpr (std::is_class_v<std::remove_pointer_t<Theirs>>) {
    return std::is_same_v<Ours, void*>;
  } else if constexpr (std::is_class_v<std::remove_pointer_t<std::remove_pointer_t<Theirs>>>) {
    return std::is_same_v<Ours, void**>;
  } else {
    return std::is_same_v<Ours, Theirs>;
  }
}

template <class... Ours, class... Theirs>
constexpr bool CalledAlike(int (*)(Ours...), cudnnStatus_t (*)(Theirs...)) {
  return (PassedAlike<Ours, Theirs>() && ...);
}

#define FBN_CHECK_CONSTANT(ours, theirs, value) static_assert(ours == theirs, #theirs);
FBN_CUDNN_CONSTANTS(FBN_CHECK_CONSTANT)

#define FBN_CHECK_FUNCTION(ours, theirs, ...) \
  static_assert(CalledAlike(Functions().ours, &theirs), #theirs);
FBN_CUDNN_FUNCTIONS(FBN_CHECK_FUNCTION)

constexpr Version kVersion = FromReported(CUDNN_VERSION);
static_assert(kVersion == CUDNN_MAJOR * 10000 + CUDNN_MINOR * 100 + CUDNN_PATCHLEVEL);
static_assert(TraitsOf(kVersion).interface.first_unsupported == CUDNN_STATUS_NOT_SUPPORTED);
static_assert(TraitsOf(kVersion).features.min_epsilon == CUDNN_BN_MIN_EPSILON);

}  // namespace fbn::cudnn
