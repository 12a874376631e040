"""Builds the sdist and the one manylinux wheel into dist/, and tests them in clean environments."""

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
_OLDEST_PYTHON, _NEWEST_PYTHON = "3.10", "3.14"
_MOST_BYTES = 100 * 2**20  # Of a file on PyPI.


def _run(*command: str | Path, folder: Path, **settings: str) -> None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # For patchelf.
    environment = {**os.environ, "PATH": path}
    for name in ("CC", "FUSED_BN_CPU_ONLY", "PYTHONPATH"):
        environment.pop(name, None)
    subprocess.run(command, cwd=folder, env=environment | settings, check=True)


def _new_environment(folder: Path, python: str, *packages: str) -> Path:
    """Returns its Python."""
    base = locate.provision("python", f"python {python}.*") / "bin/python"
    _run(base, "-m", "venv", folder, folder=folder.parent)
    _run(folder / "bin/python", "-m", "pip", "install", "--quiet", *packages, folder=folder)
    return folder / "bin/python"


def _build(pythons: list[Path], folder: Path) -> tuple[Path, Path]:
    """The sdist, and the wheel from it. XLA takes older handlers, so the oldest comes first."""
    first, others = pythons[0], os.pathsep.join(map(str, pythons[1:]))
    tools = "build", "setuptools>=77", "py-rattler", "twine"
    _run(first, "-m", "pip", "install", "--quiet", *tools, folder=folder)
    build = "-m", "build", "--no-isolation", "--outdir=built", bazel.ROOT
    _run(first, *build, folder=folder, FUSED_BN_CUDA_ARCHS="all", FUSED_BN_OTHER_PYTHONS=others)
    sdist = Path(shutil.copy(next(folder.glob("built/*.tar.gz")), _DIST))

    repair = "repair", f"--plat=manylinux_2_28_{platform.machine()}", "--only-plat"
    outside = "--exclude=libtensorflow_*", "--wheel-dir=checked"
    built = next(folder.glob("built/*.whl"))
    _run(sys.executable, "-m", "auditwheel", *repair, *outside, built, folder=folder)
    wheel = Path(shutil.copy(next(folder.glob("checked/*.whl")), _DIST))
    _run(first, "-m", "twine", "check", "--strict", sdist, wheel, folder=folder)
    for file in (sdist, wheel):
        if file.stat().st_size > _MOST_BYTES:
            sys.exit(f"{file} has {file.stat().st_size:,} bytes, and PyPI takes {_MOST_BYTES:,}.")
    return sdist, wheel


def _tensorflows_of(python: Path) -> set[str]:
    listed = subprocess.check_output([python, "-m", "pip", "freeze"], text=True)
    return {line for line in listed.splitlines() if line.lower().startswith("tensorflow")}


def _test(file: Path, python: Path, folder: Path, **settings: str) -> None:
    """The self-test trains a model under enable(). GCC 9's libstdc++ is older than Anaconda's."""
    before = _tensorflows_of(python)
    _run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "tf_fused_bn", folder=folder)
    _run(python, "-m", "pip", "install", "--quiet", file, folder=folder, **settings)
    if (after := _tensorflows_of(python)) != before:
        sys.exit(f"Installing {file.name} changed {sorted(before)} into {sorted(after)}.")
    old = locate.provision("libstdcxx", "libstdcxx-ng 9.*") / "lib/libstdc++.so.6"
    _run(python, "-m", "tf_fused_bn", folder=folder, LD_PRELOAD=str(old))
    print(f"{file.name} passed with {', '.join(sorted(before))}.", flush=True)


def main() -> None:
    shutil.rmtree(_DIST, ignore_errors=True)  # All that is there gets published.
    _DIST.mkdir()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pythons = [
            _new_environment(folder / minor, _OLDEST_PYTHON, f"tensorflow=={minor}.*")
            for minor in tensorflows.SUPPORTED
        ]
        sdist, wheel = _build(pythons, folder)
        cpu = f"tensorflow-cpu=={tensorflows.SUPPORTED[-1]}.*"
        pythons.append(_new_environment(folder / "newest", _NEWEST_PYTHON, cpu))
        for python in pythons:
            _test(wheel, python, folder)
        _test(sdist, pythons[-1], folder, FUSED_BN_CPU_ONLY="1")


if __name__ == "__main__":
    main()
