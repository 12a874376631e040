workspace(name = "tf_fused_bn")

# Stands in for the real rules_cc, which Bazel would download. It must precede every load.
local_repository(
    name = "rules_cc",
    path = "third_party/rules_cc",
)

load("//third_party:repositories.bzl", "cuda_repository", "highway_repository", "tensorflow_repository")

cuda_repository(name = "cuda")

highway_repository(name = "highway")

tensorflow_repository(name = "tensorflow")
