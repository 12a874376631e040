"""Builds the libraries and puts them in a package folder. By default, that is the checkout's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tools import bazel, locate, tensorflows


def _build() -> None:
    if bazel.run("build", ["//:libraries"]) != 0:
        sys.exit("The Bazel build failed: see its messages above.")


def _copy_adapter(package: Path) -> None:
    minor = tensorflows.minor(tensorflows.required().version)
    built = bazel.ROOT / "bazel-bin/cc/tf/libfused_bn_ops.so"
    shutil.copyfile(built, package / f"libfused_bn_ops_{minor}.so")


def other_pythons() -> list[str]:
    """Those whose TensorFlow gets an adapter too. The core is built against this one's."""
    return [path for path in os.environ.get("FUSED_BN_OTHER_PYTHONS", "").split(os.pathsep) if path]


def build_into(package: Path) -> None:
    _build()
    (package / "include").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(bazel.ROOT / "cc/include/fused_bn.h", package / "include/fused_bn.h")
    shutil.copyfile(bazel.ROOT / "cc/include/private.h", package / "_private.h")  # For benchbn.
    for old in package.glob("*.so"):  # A running process may have it mapped.
        old.unlink()
    shutil.copyfile(bazel.ROOT / "bazel-bin/cc/libfused_bn.so", package / "libfused_bn.so")
    _copy_adapter(package)
    for python in other_pythons():
        command = [python, "-m", "tools.install", "--adapter", str(package.resolve())]
        subprocess.run(command, cwd=bazel.ROOT, check=True)
    info = {
        "supported_tensorflows": tensorflows.SUPPORTED,
        "cuda_archs": [] if bazel.cpu_only() else locate.cuda_archs(),
    }
    (package / "_build_info.json").write_text(json.dumps(info) + "\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--adapter"]:
        _build()
        _copy_adapter(Path(sys.argv[2]))
    else:
        build_into(Path(sys.argv[1]) if sys.argv[1:] else bazel.ROOT / "tf_fused_bn")
