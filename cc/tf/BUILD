load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//third_party:cuda.bzl", "if_cuda")

# Linked by hand: as dependencies they would add the build tree to the library's search path.
LIBRARIES = [
    "//cc:libfused_bn.so",
    "@tensorflow//:libtensorflow_cc.so.2",  # Holds the XLA bridge.
    "@tensorflow//:libtensorflow_framework.so.2",
]

cc_binary(
    name = "libfused_bn_ops.so",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    additional_linker_inputs = LIBRARIES,
    copts = [
        "-fvisibility=default",  # As TensorFlow, whose types it shares; exports.lds hides them.
    ],
    linkopts = ["$(location %s)" % library for library in LIBRARIES] + [
        "-Wl,-rpath,$$ORIGIN",
        "-Wl,--version-script=$(location exports.lds)",
    ],
    linkshared = True,
    local_defines = if_cuda(["FBN_WITH_CUDA"]),
    visibility = ["//visibility:public"],
    deps = [
        "exports.lds",
        "//cc/adapters",
        "//cc/xla:header",
        "@tensorflow//:headers",
    ],
)
