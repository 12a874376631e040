load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "header",
    hdrs = [
        "handlers.h",
        "message.h",
    ],
    visibility = ["//cc/tf:__pkg__"],
    deps = [
        "//cc/adapters",
        "//cc/include",
        "@tensorflow//:xla_ffi",
    ],
)

cc_library(
    name = "handlers",
    srcs = ["handlers.cc"],
    copts = ["-Wno-return-type"],  # For XLA's header.
    visibility = ["//cc:__pkg__"],
    deps = [
        ":header",
        "//cc/adapters",
        "//cc/api",
    ],
    alwayslink = True,
)
