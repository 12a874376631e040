load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "adapters",
    srcs = [
        "call.cc",
        "huge_pages.h",
    ],
    hdrs = [
        "call.h",
        "operands.h",
        "pool_adapter.h",
    ],
    visibility = [
        "//cc/tf:__pkg__",
        "//cc/xla:__pkg__",
    ],
    deps = [
        "//cc/core:names",
        "//cc/include:private",
    ],
)
