load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:cuda.bzl", "if_cuda")

cc_library(
    name = "header",
    hdrs = ["fused_bn.h"],
    visibility = ["//visibility:public"],
)

cc_library(
    name = "framework_support",
    hdrs = [
        "huge_pages.h",
        "pool_adapter.h",
    ],
    visibility = [
        "//cc:__subpackages__",
        "//tests/cc:__pkg__",
    ],
    deps = [":header"],
)

cc_library(
    name = "api",
    srcs = [
        "dispatch.cc",
        "dispatch.h",
        "fused_bn.cc",
        "shape.cc",
        "shape.h",
        "thread_pool.cc",
        "thread_pool.h",
    ],
    linkopts = ["-lpthread"],
    local_defines = if_cuda(["FBN_WITH_CUDA"]),
    visibility = ["//visibility:public"],
    deps = [
        ":framework_support",
        ":header",
        "//cc/core",
        "//cc/cpu",
    ] + if_cuda([
        "//cc/cuda",
        "//cc/cudnn",
    ]),
    alwayslink = True,
)
