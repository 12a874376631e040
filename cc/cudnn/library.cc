#include "cc/cudnn/library.h"

#include <dlfcn.h>
#include <link.h>

#include <charconv>

#include "cc/core/environment.h"

namespace fbn::cudnn {
namespace {

constexpr std::string_view kPrefix = "libcudnn.so.";
constexpr int kOldestMajor = kVersions.front().since / 10000;
// Looks ahead: a later version is treated as the table's last row.
constexpr int kNewestMajor = kVersions.back().since / 10000 + 2;

Status Find(void** handle) {
  if (const std::string named(Environment("FUSED_BN_CUDNN_LIBRARY")); !named.empty()) {
    *handle = dlopen(named.c_str(), RTLD_NOW);
    return *handle ? Status() : Unsupported("FUSED_BN_CUDNN_LIBRARY cannot be opened: ", dlerror());
  }
  for (const int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (int major = kNewestMajor; major >= kOldestMajor; --major) {
      *handle = dlopen(Concat(kPrefix, major).c_str(), flags);
      if (*handle) return {};
    }
  }
  return Unsupported("cuDNN was not found: install it, or set FUSED_BN_CUDNN_LIBRARY");
}

// Even cudnnGetVersion aborts without them, so the major version comes from the file's name.
Status OpenSubLibraries(void* handle) {
  link_map* map = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) return Unsupported(dlerror());
  const std::string_view path = map->l_name;
  const size_t prefix = path.rfind(kPrefix);
  int major = 0;
  if (prefix != std::string_view::npos) {
    std::from_chars(path.data() + prefix + kPrefix.size(), path.data() + path.size(), major);
  }
  if (major == 0) return Unsupported(path, " must be named ", kPrefix, "<major version>");
  for (const char* part : TraitsOf(Version{major} * 10000).interface.sub_libraries) {
    if (!part) continue;
    const std::string name = Concat("libcudnn_", part, ".so.", major);
    if (!dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD) &&
        !dlopen(Concat(path.substr(0, prefix), name).c_str(), RTLD_NOW) &&
        !dlopen(name.c_str(), RTLD_NOW)) {
      return Unsupported(path, " lacks a sub-library (", dlerror(), "): reinstall cuDNN");
    }
  }
  return {};
}

Status ParseCap(Version* cap) {
  const std::string_view text = Environment("FUSED_BN_CUDNN_MAX_VERSION");
  if (text.empty()) return {};
  const char* at = text.data();
  const char* const end = at + text.size();
  for (const int weight : {10000, 100, 1}) {
    unsigned part = 99;  // "7" means every 7.x.y.
    if (at != end) {
      const auto [next, error] = std::from_chars(at, end, part);
      if (error != std::errc() || part > 99) break;
      at = next != end && *next == '.' ? next + 1 : next;
    }
    *cap += Version{part} * weight;
  }
  if (at == end && *cap >= kVersions.front().since) return {};
  return Unsupported("FUSED_BN_CUDNN_MAX_VERSION is '", text,
                     "': give a version from 4, such as 7.3");
}

}  // namespace

Status Library::Check(int status, const char* action) const {
  if (status == 0) return {};
  const bool declined =
      interface.first_unsupported <= status && status <= interface.last_unsupported;
  return {declined ? FBN_UNSUPPORTED : FBN_INTERNAL,
          Concat("cuDNN ", ToString(version), declined ? " does not support " : " failed in ",
                 action, " (status ", status, "): use backend auto")};
}

std::string Library::Describe() const {
  std::string shims;
  for (const auto& [holds, text] : {
           std::pair{interface.takes_inv_variance, "inference takes the inverse variance"},
           std::pair{interface.one_blend_pair, "backward has one blend pair"},
           std::pair{!features.persistent, "no persistent mode"},
           std::pair{!features.ex, "no Ex calls"},
           std::pair{features.ex && !features.ex_any_channels, "Ex needs channels % 4 == 0"},
           std::pair{features.ex && !features.ex_any_dtype, "Ex needs float16"},
           std::pair{!features.bfloat16, "no bfloat16"},
           std::pair{features.min_epsilon > 0, "epsilon has a floor"},
           std::pair{uses_graph, "the graph API replaces the plain calls"},
       }) {
    if (holds) shims += Concat(text, ", ");
  }
  return Concat("cuDNN ", ToString(version), cap ? " capped at " + ToString(cap) : "",
                "; shims: ", shims, "inference in batches of ", features.most_inference_batch);
}

Status OpenLibrary(Library* library) {
  void* handle = nullptr;
  FBN_TRY(ParseCap(&library->cap));
  FBN_TRY(Find(&handle));
  FBN_TRY(OpenSubLibraries(handle));
  const auto get_version = reinterpret_cast<size_t (*)()>(dlsym(handle, "cudnnGetVersion"));
  if (!get_version) return Unsupported("the library is not cuDNN: it has no cudnnGetVersion");
  library->version = FromReported(static_cast<int64_t>(get_version()));
  if (library->version < kVersions.front().since) {
    return Unsupported("cuDNN ", ToString(library->version), " has no batch norm: upgrade it");
  }
  if (library->cap >= library->version) library->cap = 0;
  library->interface = TraitsOf(library->version).interface;
  library->features = TraitsOf(library->cap ? library->cap : library->version).features;

  Functions& call = library->call;
#define FBN_BIND(ours, theirs, ...) \
  (call.ours = reinterpret_cast<decltype(call.ours)>(dlsym(handle, #theirs))) != nullptr&&
  const bool basic = FBN_CUDNN_BASIC_FUNCTIONS(FBN_BIND) true;
  const bool plain = FBN_CUDNN_PLAIN_FUNCTIONS(FBN_BIND) true;
  const bool ex = FBN_CUDNN_EX_FUNCTIONS(FBN_BIND) true;
  const bool graph = FBN_CUDNN_GRAPH_FUNCTIONS(FBN_BIND) library->features.graph;
#undef FBN_BIND
  if (!basic || (!plain && !graph)) {
    return Unsupported("cuDNN ", ToString(library->version), " exports no batch norm that we know");
  }
  library->features.graph = graph;
  library->uses_graph = graph && (!plain || EnvironmentFlag("FUSED_BN_CUDNN_GRAPH"));
  library->features.ex = library->features.ex && ex && !library->uses_graph;
  return {};
}

}  // namespace fbn::cudnn
