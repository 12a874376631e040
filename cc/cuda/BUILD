load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:cuda.bzl", "cuda_object")

TYPES = [
    "float",
    "__half",
    "__nv_bfloat16",
    "double",
]

# One object per type, so that they compile side by side.
OBJECTS = {
    family + "_" + type.strip("_"): (
        family + ".cu",
        ["FBN_TYPE=" + type],
    )
    for family, types in [
        ("two_pass", TYPES),
        (
            "ring",
            TYPES[:3],
        ),
    ]
    for type in types
} | {"per_channel": ("per_channel.cu", [])}

# Needs no CUDA.
cc_library(
    name = "plans",
    srcs = glob(["*plan.cc"]),
    hdrs = glob(["*plan.h"]),
    visibility = ["//tests/cc:__pkg__"],
    deps = ["//cc/core"],
)

cc_library(
    name = "headers",
    hdrs = glob(
        ["*.h"],
        exclude = ["*plan.h"],
    ),
    textual_hdrs = glob(["*.cuh"]),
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
    srcs = glob(
        ["*.cc"],
        exclude = ["*plan.cc"],
    ) + OBJECTS.keys(),
    visibility = [
        "//cc/api:__pkg__",
        "//cc/cudnn:__pkg__",
    ],
    deps = [":headers"],
)
