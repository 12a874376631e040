"""Runs Bazel for this checkout: `python -m tools.bazel test //tests/cc/...`."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tools import locate, tensorflows

ROOT = Path(__file__).resolve().parent.parent


def cpu_only() -> bool:
    """Whether a build without CUDA was asked for."""
    return os.environ.get("FUSED_BN_CPU_ONLY", "0") not in ("", "0")


def _is_version(bazel: str, version: str) -> bool:
    # Bazelisk, also when it is named `bazel`, answers with the version in .bazelversion.
    answer = subprocess.run([bazel, "--version"], cwd=ROOT, capture_output=True, text=True)
    return answer.returncode == 0 and version in answer.stdout


def _find_bazel(environment: dict[str, str]) -> list[str]:
    version = (ROOT / ".bazelversion").read_text().strip()
    for name in ("bazelisk", "bazel"):
        if (path := shutil.which(name)) and _is_version(path, version):
            return [path]
    prefix = locate.provision("bazel", f"bazel =={version}")
    environment["JAVA_HOME"] = str(prefix / "lib/jvm")
    # Only the helper programs that the package unpacked under share/ can find their libraries.
    return [str(prefix / "bin/bazel-real"), f"--output_user_root={prefix}/share/bazel"]


def _use_our_compiler(environment: dict[str, str]) -> list[str]:
    """Returns Bazel's flags for it. Its libraries load wherever TensorFlow's do."""
    folder = locate.compiler()
    environment["CC"] = str(folder / "gcc")
    environment["PATH"] = os.pathsep.join([str(folder), environment["PATH"]])
    return ["--config=our_compiler"]


def run(command: str, arguments: Sequence[str]) -> int:
    """Runs one Bazel command against this interpreter's TensorFlow; returns its exit status."""
    tensorflow = tensorflows.required()
    environment = dict(
        os.environ,
        FUSED_BN_PYTHON=sys.executable,
        FUSED_BN_TENSORFLOW_VERSION=f"{tensorflow.version} {tensorflow.locate_file('')}",
        FUSED_BN_CUDA_ARCHS=",".join(map(str, locate.cuda_archs())),
    )
    bazel = _find_bazel(environment)
    if not sys.stderr.isatty():
        bazel.append("--batch")  # A server would keep the caller's pipes open.
    config = ["--config=cpu_only"] if cpu_only() else []
    if "CC" not in environment:
        config += _use_our_compiler(environment)
    return subprocess.run(
        [*bazel, command, *config, *arguments], cwd=ROOT, env=environment
    ).returncode


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(run(sys.argv[1], sys.argv[2:]))
