"""setuptools' build back end, with the TensorFlow to build against as a requirement."""

import importlib.metadata
import subprocess
import sys
from typing import Any

from setuptools.build_meta import *  # noqa: F403

from tools import bazel

_SUPPORTED = "tensorflow>=2.20,<2.23"
_VERSION_QUERY = "import importlib.metadata as m; print(m.version('tensorflow'))"


def _pin(name: str, version: str) -> str:
    return f"{name}=={'.'.join(version.split('.')[:2])}.*"


def tensorflow_requirement() -> str:
    """The minor version that this build sees: the C++ ABI holds within one only."""
    try:
        found = bazel.tensorflow_distribution()
    except importlib.metadata.PackageNotFoundError:
        return _SUPPORTED
    return _pin(found.name, found.version)


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    """pip hides the target environment from a build. Its TensorFlow should stay all the same."""
    found = subprocess.run(
        [sys.executable, "-I", "-c", _VERSION_QUERY], capture_output=True, text=True
    )
    return [_pin("tensorflow", found.stdout) if found.returncode == 0 else _SUPPORTED]


get_requires_for_build_editable = get_requires_for_build_wheel
