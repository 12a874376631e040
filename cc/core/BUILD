load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "core",
    srcs = [
        "calls.cc",
        "validation.cc",
    ],
    hdrs = glob(
        ["*.h"],
        exclude = ["names.h"],
    ),
    visibility = [
        "//cc/api:__pkg__",
        "//cc/cpu:__pkg__",
        "//cc/cuda:__pkg__",
        "//cc/cudnn:__pkg__",
        "//tests/cc:__pkg__",
    ],
    deps = [
        ":names",
        "//cc/include:private",
    ],
)

cc_library(
    name = "names",
    hdrs = ["names.h"],
    visibility = ["//cc:__subpackages__"],
    deps = ["//cc/include"],
)
