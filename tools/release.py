"""Builds the sdist and manylinux wheels into dist/, and tests each wheel in clean environments.

python -m tools.release [2.20 2.21 ...]      By default, for the newest TensorFlow that is supported.
"""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tools import bazel, locate, tensorflows

_DIST = bazel.ROOT / "dist"
_OLDEST_PYTHON = "3.10"
_NEWEST_PYTHON = {"2.20": "3.13", "2.21": "3.13", "2.22": "3.14"}  # That it has wheels for.


def _run(*command: str | Path, folder: Path, **settings: str) -> None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # For patchelf.
    environment = {**os.environ, "PATH": path, **settings}
    for name in ("CC", "FUSED_BN_CPU_ONLY", "PYTHONPATH"):
        environment.pop(name, None)
    subprocess.run(command, cwd=folder, env=environment, check=True)


def _new_environment(folder: Path, python: str, *packages: str | Path) -> Path:
    """Returns its Python."""
    base = locate.provision("python", f"python {python}.*") / "bin/python"
    _run(base, "-m", "venv", "--clear", "environment", folder=folder)
    inside = folder / "environment/bin/python"
    _run(inside, "-m", "pip", "install", "--quiet", *packages, folder=folder)
    return inside


def _build(minor: str, folder: Path) -> Path:
    """From the sdist."""
    needs = f"tensorflow=={minor}.*", "build", "setuptools>=77", "py-rattler", tensorflows.NUMPY
    python = _new_environment(folder, _OLDEST_PYTHON, *needs)
    build = "-m", "build", "--no-isolation", "--outdir=built", bazel.ROOT
    _run(python, *build, folder=folder, FUSED_BN_CUDA_ARCHS="all")
    shutil.copy(next(folder.glob("built/*.tar.gz")), _DIST)

    repair = "repair", f"--plat=manylinux_2_28_{platform.machine()}", "--only-plat"
    outside = "--exclude=libtensorflow_*", "--wheel-dir=checked"
    built = next(folder.glob("built/*.whl"))
    _run(sys.executable, "-m", "auditwheel", *repair, *outside, built, folder=folder)
    return Path(shutil.copy(next(folder.glob("checked/*.whl")), _DIST))


def _test(wheel: Path, python: str, folder: Path) -> None:
    """The self-test trains a model under enable(). GCC 9's libstdc++ is older than Anaconda's."""
    old = locate.provision("libstdcxx", "libstdcxx-ng 9.*") / "lib/libstdc++.so.6"
    inside = _new_environment(folder, python, wheel)
    _run(inside, "-m", "tf_fused_bn", folder=folder, LD_PRELOAD=str(old))


def main() -> None:
    minors = sys.argv[1:] or [tensorflows.SUPPORTED[-1]]
    if not set(minors) <= set(tensorflows.SUPPORTED):
        sys.exit(f"Got {' '.join(minors)}: name some of {', '.join(tensorflows.SUPPORTED)}.")
    _DIST.mkdir(exist_ok=True)
    for minor in minors:
        with tempfile.TemporaryDirectory() as folder:
            wheel = _build(minor, Path(folder))
            for python in (_OLDEST_PYTHON, _NEWEST_PYTHON[minor]):
                _test(wheel, python, Path(folder))
        print(f"{wheel} passed.")


if __name__ == "__main__":
    main()
