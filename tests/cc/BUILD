load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "support",
    testonly = True,
    srcs = ["trial.cc"],
    hdrs = [
        "expect.h",
        "reference.h",
        "trial.h",
    ],
    deps = [
        "//cc/api",
        "//cc/core",
        "//cc/cpu",
        "@highway",
    ],
)

[
    cc_test(
        name = name,
        srcs = [name + ".cc"],
        deps = [":support"],
    )
    for name in [
        "activation_test",
        "api_test",
        "cpu_test",
    ]
]

cc_test(
    name = "cudnn_shims_test",
    srcs = [
        "cudnn_double.cc",
        "cudnn_double.h",
        "cudnn_shims_test.cc",
    ],
    deps = [
        ":support",
        "//cc/cudnn:logic",
    ],
)

cc_test(
    name = "allocation_test",
    srcs = ["allocation_test.cc"],
    tags = ["replaces_new"],
    deps = [
        ":support",
        "//cc/cuda:plans",
    ],
)

[
    cc_test(
        name = name,
        srcs = [name + ".cc"],
        deps = [
            ":support",
            "//cc/cuda:plans",
        ],
    )
    for name in [
        "ring_plan_test",
        "two_pass_plan_test",
    ]
]
