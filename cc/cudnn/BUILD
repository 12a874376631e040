load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:cuda.bzl", "cuda_object")

# All but what needs CUDA, so that tests can run it on the CPU against a double of cuDNN.
cc_library(
    name = "logic",
    srcs = glob(["*.cc"]),
    hdrs = glob(
        ["*.h"],
        exclude = ["traits.h"],
    ),
    linkopts = ["-ldl"],
    visibility = ["//tests/cc:__pkg__"],
    deps = [
        ":traits",
        "//cc/core",
    ],
)

cc_library(
    name = "traits",
    hdrs = ["traits.h"],
    visibility = ["//cc/api:__pkg__"],
    deps = ["//cc/core"],
)

cuda_object(
    name = "on_gpu",
    src = "on_gpu.cu",
    deps = [
        ":logic",
        "//cc/cuda:headers",
    ],
)

cc_library(
    name = "cudnn",
    srcs = [":on_gpu"],
    visibility = ["//cc/api:__pkg__"],
    deps = [
        ":logic",
        "//cc/cuda",
    ],
)
