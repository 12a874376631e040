"""setuptools' build back end, with the TensorFlow to build against as a requirement."""

import argparse
import subprocess
import sys
from typing import Any

import psutil
from setuptools.build_meta import *  # noqa: F403

from tools import tensorflows


def _target_python() -> str:
    """That of the environment to install into. pip builds with it, and uv with one of its own."""
    installer = psutil.Process().parent()
    if installer is None or installer.name() != "uv":
        return sys.executable
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--python", "-p", nargs=1, default=[])
    parser.add_argument("--system", action="append_const", const="--system", default=[])
    asked = parser.parse_known_args(installer.cmdline()[1:])[0]
    command = [installer.exe(), "python", "find", *asked.python, *asked.system]
    found = subprocess.check_output(
        command, cwd=installer.cwd(), env=installer.environ(), text=True
    )
    return found.strip()


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    """An installer hides the target environment from a build. Its TensorFlow should stay."""
    # -E undoes how pip hides it, and keeps the packages of `pip install --user`.
    command = [_target_python(), "-E", tensorflows.__file__]
    found = subprocess.run(command, capture_output=True, text=True)
    if found.returncode:
        sys.exit(found.stderr)
    return [found.stdout.strip()]


get_requires_for_build_editable = get_requires_for_build_wheel
