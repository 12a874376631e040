load("@rules_cc//cc:defs.bzl", "cc_binary")

# The C API, its back ends and the XLA handlers, with the CUDA runtime linked in and hidden.
cc_binary(
    name = "libfused_bn.so",
    linkopts = [
        "-Wl,-soname,libfused_bn.so",
        "-Wl,--version-script=$(location exports.lds)",
        "-Wl,-z,defs",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [
        "exports.lds",
        "//cc/api",
        "//cc/xla:handlers",
    ],
)
