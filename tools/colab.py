"""Builds for the Python, TensorFlow and Keras that Colab and Kaggle have, and tests under them.

That happens in a copy of the checkout, whose own libraries stay as they are. Any arguments are for
pytest, in the place of the usual tests.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools import bazel, locate

_FOLDERS = ("tf_fused_bn", "tests", "tools", "benchbn", "benchmarks", "examples")
_TESTS = [
    *("tests/keras/test_export.py", "tests/keras/test_fuse.py"),
    "tests/keras/test_loop.py::test_an_error_in_a_step_that_started_apart",
    *(f"tests/trace/test_{name}.py" for name in ("enable", "patterns_under_xla", "recompute")),
    *(f"tests/trace/test_{name}.py" for name in ("exports_are_stock", "other_versions", "budget")),
    "--deselect=tests/trace/test_enable.py::test_a_keras_that_is_imported_later",  # Needs tf_keras.
]


def _python() -> Path:
    environment = locate.cache_directory() / "colab"
    base = locate.provision("python", "python 3.12.*") / "bin/python"
    subprocess.run([base, "-m", "venv", environment], check=True)
    python, locked = environment / "bin/python", bazel.ROOT / "requirements/colab.txt"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", locked], check=True)
    return python


def main() -> int:
    python = _python()
    with tempfile.TemporaryDirectory() as copy:
        for name in _FOLDERS:
            shutil.copytree(bazel.ROOT / name, Path(copy, name))
        shutil.copy(bazel.ROOT / "pyproject.toml", copy)
        build: list[str | Path] = [python, "-m", "tools.install", Path(copy, "tf_fused_bn")]
        subprocess.run(build, cwd=bazel.ROOT, check=True)
        options = ["-n", "2", "--dist", "worksteal", "-m", "not slow", *(sys.argv[1:] or _TESTS)]
        return subprocess.run([python, "-m", "pytest", *options], cwd=copy).returncode


if __name__ == "__main__":
    sys.exit(main())
