"""Builds the libraries and puts them in a package folder. By default, that is the checkout's."""

import json
import shutil
import sys
from pathlib import Path

from tools import bazel, locate, tensorflows

_LIBRARIES = ("cc/libfused_bn.so", "cc/tf/libfused_bn_ops.so")


def build_into(package: Path) -> None:
    if bazel.run("build", ["//:libraries"]) != 0:
        sys.exit("The Bazel build failed: see its messages above.")
    (package / "include").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(bazel.ROOT / "cc/include/fused_bn.h", package / "include/fused_bn.h")
    shutil.copyfile(bazel.ROOT / "cc/include/private.h", package / "_private.h")  # For benchbn.
    for library in _LIBRARIES:
        target = package / Path(library).name
        target.unlink(missing_ok=True)  # A running process may have the old file mapped.
        shutil.copyfile(bazel.ROOT / "bazel-bin" / library, target)
    info = {
        "tensorflow": tensorflows.required().version,
        "cuda_archs": [] if bazel.cpu_only() else locate.cuda_archs(),
    }
    (package / "_build_info.json").write_text(json.dumps(info) + "\n")


if __name__ == "__main__":
    build_into(Path(sys.argv[1]) if sys.argv[1:] else bazel.ROOT / "tf_fused_bn")
