"""setuptools' build back end, with the TensorFlow to build against as a requirement."""

import os
import subprocess
import sys
from typing import Any

from setuptools.build_meta import *  # noqa: F403

from tools import tensorflows


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    """An installer hides the target environment from a build. Its TensorFlow should stay."""
    # -E undoes how pip hides it, and keeps the packages of `pip install --user`.
    command = [os.environ.get("FUSED_BN_PYTHON", sys.executable), "-E", tensorflows.__file__]
    found = subprocess.run(command, capture_output=True, text=True)
    if found.returncode:
        sys.exit(found.stderr)
    return [found.stdout.strip(), tensorflows.NUMPY]


get_requires_for_build_editable = get_requires_for_build_wheel
