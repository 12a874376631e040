"""Loads the op library, once it is known to fit this TensorFlow."""

import functools
import json
import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf

_FOLDER = Path(__file__).parent
_REBUILD = "pip install --force-reinstall --no-deps --no-build-isolation <tf_fused_bn's source>"


def _read_build_info() -> dict[str, Any]:
    try:
        info: dict[str, Any] = json.loads((_FOLDER / "_build_info.json").read_text())
    except FileNotFoundError:
        raise ImportError(
            f"tf_fused_bn in {_FOLDER} is not built: run `make build` in its checkout, or leave "
            "that folder to import the installed package."
        ) from None
    built = info["tensorflow"].split(".")[:2]
    if built != tf.__version__.split(".")[:2]:
        raise ImportError(
            f"tf_fused_bn was built for TensorFlow {info['tensorflow']}, but {tf.__version__} is "
            f"installed, and C++ ops load within one minor version only. Rebuild it with "
            f"`{_REBUILD}`, or install 'tensorflow=={'.'.join(built)}.*'."
        )
    return info


BUILD_INFO = _read_build_info()
raw_ops = tf.load_op_library(str(_FOLDER / "libfused_bn_ops.so"))


@functools.cache
def leaves_gpu_unused() -> bool:
    """Whether this is a CPU-only build on a machine with a GPU. Warns the first time."""
    if BUILD_INFO["cuda_archs"] or not tf.config.list_physical_devices("GPU"):
        return False
    warnings.warn(
        "This is a CPU-only build of tf_fused_bn, so its ops will not use the GPU. Reinstall it "
        "without FUSED_BN_CPU_ONLY.",
        stacklevel=3,
    )
    return True
