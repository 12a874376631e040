"""Has setuptools call Bazel, and says which TensorFlow the wheel needs."""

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


# A release's wheel serves every supported TensorFlow, and so names none: pip would install
# `tensorflow` over `tensorflow-cpu`. Any other build has one adapter, and needs that one's.
_TENSORFLOW = [] if install.other_pythons() else [tensorflows.requirement()]

setup(
    install_requires=[*_TENSORFLOW, tensorflows.NUMPY, "absl-py", "cffi", "h5py", "wrapt"],
    extras_require={"tensorflow": [tensorflows.ANY_SUPPORTED]},
    cmdclass={"build_py": BuildWithBazel, "bdist_wheel": AnyPythonWheel},
    distclass=BinaryDistribution,
)
