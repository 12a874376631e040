load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "include",
    hdrs = ["fused_bn.h"],
    visibility = ["//visibility:public"],
)

cc_library(
    name = "private",
    hdrs = ["private.h"],
    visibility = ["//cc:__subpackages__"],
    deps = [":include"],
)
