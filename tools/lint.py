"""Runs the formatters, the linters and the type checker. With --fix, formats instead."""

import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import bazel, locate, tensorflows

_SCRIPTS = Path(sysconfig.get_path("scripts"))
Command = list[str | Path]


def _files(*patterns: str) -> list[Path]:
    folders = ("cc", "examples", "tests", "third_party")
    return sorted(p for f in folders for pattern in patterns for p in Path(f).rglob(pattern))


def _clang_tidy() -> list[Command]:
    """For the C++ that a host compiler builds. nvcc's own warnings cover the kernels."""
    tensorflow = Path(str(tensorflows.required().locate_file("tensorflow/include")))
    external = ("farmhash_archive/src", "highwayhash", "llvm-project/mlir/include")
    system = [tensorflow, *(tensorflow / "external" / name for name in external)]
    system += [Path(str(finder()["include"])) for finder in (locate.highway, locate.cuda)]
    flags = ["-std=c++17", "-I.", "-w", "-DFBN_WITH_CUDA", *(f"-isystem{path}" for path in system)]
    flags += ["-DHWY_COMPILE_ONLY_STATIC", "-DHWY_BASELINE_TARGETS=HWY_AVX2"]
    # It needs the headers that tests/test_cudnn.py installs.
    sources = [path for path in _files("*.cc") if path.stem != "cudnn_declarations_test"]
    return [[_SCRIPTS / "clang-tidy", "--quiet", source, "--", *flags] for source in sources]


def _passes(command: Command) -> bool:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"{Path(command[0]).name} failed:\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode == 0


def main() -> None:
    os.chdir(bazel.ROOT)
    ruff, clang_format = _SCRIPTS / "ruff", _SCRIPTS / "clang-format"
    buildifier = locate.provision("buildifier", "buildifier ==8.5.1") / "bin/buildifier"
    native = _files("*.h", "*.c", "*.cc", "*.cu", "*.cuh")
    starlark = [Path("BUILD"), Path("WORKSPACE"), *_files("BUILD", "*.BUILD", "*.bzl")]
    workflows = Path(".github/workflows").glob("*.yml")
    commands: list[Command]
    if sys.argv[1:] == ["--fix"]:
        commands = [
            [ruff, "check", "--fix"],
            [ruff, "format"],
            [clang_format, "-i", *native],
            [buildifier, *starlark],
        ]
        results = list(map(_passes, commands))
    else:
        commands = [
            [ruff, "check"],
            [ruff, "format", "--check"],
            [_SCRIPTS / "mypy"],
            [clang_format, "--dry-run", "--Werror", *native],
            [
                buildifier,
                "-mode=check",
                "-lint=warn",
                "-warnings=-native-cc-info,-external-path",
                *starlark,
            ],
            [locate.provision("actionlint", "actionlint 1.7.*") / "bin/actionlint", *workflows],
            *_clang_tidy(),
        ]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            results = list(pool.map(_passes, commands))
    print(f"{sum(results)} of {len(results)} lint commands passed.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
