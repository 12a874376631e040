load("@rules_cc//cc:defs.bzl", "cc_library")

X86_TARGETS = [
    "AVX3",
    "AVX2",
    "SSE4",
    "SSE2",
]

ARM_TARGETS = ["NEON_WITHOUT_AES"]

cc_library(
    name = "kernels",
    hdrs = ["kernels.h"],
    deps = ["//cc/core"],
)

# Highway enables the instruction set function by function. A -march flag would also compile the
# inline functions that these objects share, and the linker might keep a copy that the CPU lacks.
[
    cc_library(
        name = "kernels_" + target,
        srcs = ["kernels.cc"] + glob(["*-inl.h"]),
        local_defines = [
            "HWY_COMPILE_ONLY_STATIC",
            "HWY_BASELINE_TARGETS=HWY_" + target,
        ],
        tags = ["manual"],
        deps = [
            ":kernels",
            "@highway",
        ],
    )
    for target in X86_TARGETS + ARM_TARGETS
]

cc_library(
    name = "cpu",
    srcs = [
        "backend.cc",
        "call.h",
        "grouped_call.h",
        "parallel.h",
        "readings.h",
        "reduction.h",
        "summers.h",
        "targets.cc",
    ],
    hdrs = [
        "backend.h",
        "targets.h",
    ],
    visibility = [
        "//cc/api:__pkg__",
        "//tests/cc:__pkg__",
    ],
    deps = [
        ":kernels",
        "//cc/core",
    ] + select({
        "@platforms//cpu:aarch64": [":kernels_" + target for target in ARM_TARGETS],
        "//conditions:default": [":kernels_" + target for target in X86_TARGETS],
    }),
)
