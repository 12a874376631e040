"""Has setuptools call Bazel, and pins the wheel to the TensorFlow that it was built against."""

import re
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).parent))
from tools import install, tensorflows  # noqa: E402


class BuildWithBazel(build_py):
    def run(self) -> None:
        super().run()
        folder = Path(__file__).parent if self.editable_mode else Path(self.build_lib)
        install.build_into(folder / "tf_fused_bn")


class AnyPythonWheel(bdist_wheel):
    """The libraries use no Python API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


def version() -> str:
    """A wheel's names its TensorFlow, as in 0.3.0+tf2.22, so that pip tells two builds apart."""
    source = (Path(__file__).parent / "tf_fused_bn/__init__.py").read_text()
    release: str = re.findall(r'__version__ = "(.*)"', source)[0]
    tensorflow = tensorflows.installed()
    if tensorflow is None or "sdist" in sys.argv:
        return release
    return f"{release}+tf{tensorflows.minor(tensorflow.version)}"


setup(
    version=version(),
    install_requires=[
        tensorflows.requirement(),
        tensorflows.NUMPY,
        "absl-py",
        "cffi",
        "h5py",
        "wrapt",
    ],
    cmdclass={"build_py": BuildWithBazel, "bdist_wheel": AnyPythonWheel},
    distclass=BinaryDistribution,
)
