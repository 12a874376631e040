load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:cuda.bzl", "cuda_object")

NARROW_TYPES = [
    "float",
    "__half",
    "__nv_bfloat16",
]

ALL_TYPES = NARROW_TYPES + ["double"]

SOURCES = {
    "joined": "two_pass/joined.cu",
    "pooling": "two_pass/pooling.cu",
    "ring": "ring/kernel.cu",
    "samples": "two_pass/samples.cu",
    "two_pass": "two_pass/kernels.cu",
}

# One object per type, so that they compile side by side.
OBJECTS = {
    name + "_" + type.strip("_"): (
        src,
        ["FBN_TYPE=" + type],
    )
    for name, src in SOURCES.items()
    for type in (NARROW_TYPES if name in ("joined", "ring") else ALL_TYPES)
} | {
    "per_channel": ("two_pass/per_channel.cu", []),
    "probe": ("probe.cu", []),
}

PLANS = [
    "common/tiling.h",
    "ring/plan.h",
    "two_pass/joined_plan.h",
    "two_pass/plan.h",
]

# Needs no CUDA.
cc_library(
    name = "plans",
    srcs = glob(["*/*.cc"]),
    hdrs = PLANS,
    visibility = ["//tests/cc:__pkg__"],
    deps = ["//cc/core"],
)

cc_library(
    name = "headers",
    hdrs = glob(
        ["**/*.h"],
        exclude = PLANS,
    ),
    textual_hdrs = glob(["**/*.cuh"]),
    visibility = ["//cc/cudnn:__pkg__"],
    deps = [
        ":plans",
        "//cc/core",
        "@cuda//:runtime",
    ],
)

[
    cuda_object(
        name = name,
        src = src,
        defines = defines,
        deps = [":headers"],
    )
    for name, (src, defines) in OBJECTS.items()
]

cc_library(
    name = "cuda",
    srcs = glob(["*.cc"]) + OBJECTS.keys(),
    visibility = [
        "//cc/api:__pkg__",
        "//cc/cudnn:__pkg__",
    ],
    deps = [":headers"],
)
