"""Loads the libraries, and asks them about back ends."""

import ctypes
import functools
import itertools
import warnings
from typing import Any, NamedTuple

import tensorflow as tf

from tf_fused_bn._installed import ADAPTER, BUILD_INFO, FOLDER, REBUILD

BACKENDS = ("auto", "cpu", "cuda", "cudnn")  # In the order of fbn_backend.


def _load_ops() -> Any:
    try:
        return tf.load_op_library(str(ADAPTER))
    except tf.errors.NotFoundError as error:
        raise ImportError(
            f"tf_fused_bn's library does not load here: {error.message}. If that names GLIBC, "
            "GLIBCXX or CXXABI, it was built against newer system libraries than this process has. "
            f"Use a wheel from `make wheel`, or rebuild it in this environment with `{REBUILD}`."
        ) from None


class Traits(ctypes.Structure):
    """fbn_private_traits."""

    _fields_ = [
        (name, ctypes.c_bool)
        for name in ("is_native", "runs_under_xla", "writes_in_place", "gates_relu_by_y")
    ]


class Needs(ctypes.Structure):
    """fbn_private_needs."""

    _fields_ = [(name, ctypes.c_bool) for name in ("side_input", "y", "mask", "y_suffices")]


class Step(NamedTuple):
    """A row of cc/tf/steps.h: the operands that it appends to the lists of the two private ops."""

    reads: list[str]
    gives: list[str]
    backward_reads: list[str]
    backward_gives: list[str]


def _read_steps() -> dict[str, Step]:
    row_at = ctypes.CDLL(str(ADAPTER)).fbn_private_step
    row_at.argtypes, row_at.restype = [ctypes.c_size_t], ctypes.c_char_p
    rows = itertools.takewhile(bool, map(row_at, itertools.count()))
    cells = (row.decode().split(",") for row in rows)
    return {name: Step(*map(str.split, lists)) for name, *lists in cells}


raw_ops = _load_ops()
STEPS = _read_steps()
_core = ctypes.CDLL(str(FOLDER / "libfused_bn.so"))
_core.fbn_last_error.restype = ctypes.c_char_p
_core.fbn_private_traits_of.restype = Traits
_core.fbn_private_backward_needs.restype = Needs


def traits(backend: str) -> Traits:
    found: Traits = _core.fbn_private_traits_of(backend.encode())
    return found


def backward_needs(attributes: dict[str, Any], has_side_input: bool) -> Needs:
    names = attributes["backend"].encode(), attributes["activation"].encode()
    flags = attributes["is_training"], has_side_input, attributes["add_after_activation"]
    pools = ctypes.c_bool(attributes["pool_window"])
    found: Needs = _core.fbn_private_backward_needs(*names, *map(ctypes.c_bool, flags), pools)
    return found


def describe(backend: str) -> tuple[bool, str]:
    """Whether the back end is available, and what it runs on or why it is not."""
    text = ctypes.c_char_p()
    if _core.fbn_backend_description(BACKENDS.index(backend), ctypes.byref(text)):
        return False, _core.fbn_last_error().decode(errors="replace")
    return True, (text.value or b"").decode()


def has_code_for(capability: int) -> bool:
    """For a GPU, such as 90. Machine code serves its major version, and PTX all that is newer."""
    archs = BUILD_INFO["cuda_archs"]
    if any(arch <= capability and arch // 10 == capability // 10 for arch in archs):
        return True
    return bool(archs) and capability > max(archs) and bool(_core.fbn_private_driver_takes_ptx())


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
