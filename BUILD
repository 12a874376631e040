exports_files(["tools/locate.py"])

config_setting(
    name = "cpu_only",
    define_values = {"fused_bn_cpu_only": "1"},
    visibility = ["//visibility:public"],
)

# What the Python package ships.
filegroup(
    name = "libraries",
    srcs = [
        "//cc:libfused_bn.so",
        "//cc/tf:libfused_bn_ops.so",
    ],
)
