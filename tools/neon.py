"""Runs the CPU test on NEON under emulation. Needs Debian's g++-aarch64-linux-gnu and qemu-user."""

import shutil
import subprocess
import sys
import tempfile

from tools import bazel, locate

_COMPILER, _EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def main() -> None:
    if not (shutil.which(_COMPILER) and shutil.which(_EMULATOR)):
        sys.exit(
            f"{_COMPILER} or {_EMULATOR} is missing: install g++-aarch64-linux-gnu and qemu-user."
        )
    sources = [
        path for name in ("core", "cpu", "api") for path in bazel.ROOT.glob(f"cc/{name}/*.cc")
    ]
    flags = ["-std=c++17", "-O1", "-static", "-pthread", "-I.", f"-I{locate.highway()['include']}"]
    flags += ["-DHWY_COMPILE_ONLY_STATIC", "-DHWY_BASELINE_TARGETS=HWY_NEON_WITHOUT_AES"]
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/cpu_test"
        tests = ["tests/cc/trial.cc", "tests/cc/cpu_test.cc"]
        subprocess.run(
            [_COMPILER, *flags, *sources, *tests, "-o", program], cwd=bazel.ROOT, check=True
        )
        sys.exit(subprocess.run([_EMULATOR, program]).returncode)


if __name__ == "__main__":
    main()
