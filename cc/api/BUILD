load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:cuda.bzl", "if_cuda")

cc_library(
    name = "api",
    srcs = [
        "dispatch.cc",
        "dispatch.h",
        "fused_bn.cc",
        "shape.cc",
        "shape.h",
        "structs.h",
        "thread_pool.cc",
        "thread_pool.h",
    ],
    linkopts = ["-lpthread"],
    local_defines = if_cuda(["FBN_WITH_CUDA"]),
    visibility = ["//visibility:public"],
    deps = [
        "//cc/core",
        "//cc/cpu",
        "//cc/cudnn:traits",
        "//cc/include",
    ] + if_cuda([
        "//cc/cuda",
        "//cc/cudnn",
    ]),
    alwayslink = True,
)
