"""fused_bn.h and private.h, through ctypes."""

import ctypes
import functools
import importlib.util
from ctypes import c_bool, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

# In the order of the C enums.
BACKENDS = ("auto", "cpu", "cuda", "cudnn")
DTYPES = ("f32", "f16", "bf16", "f64")
MODES = ("persistent", "spatial", "per_activation")
ACTIVATIONS = (
    *("none", "relu", "relu6", "leaky_relu", "silu", "hard_silu"),
    *("gelu", "gelu_tanh", "mish", "elu"),
)
_UNSUPPORTED = 2


class Error(Exception):
    """A call failed."""


class Declined(Error):
    """The back end is not available, or does not take the problem."""


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Sized(ctypes.Structure):
    _fields_ = _fields(c_size_t, "struct_size")

    def __init__(self, **members: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **members)


class Blend(ctypes.Structure):
    _fields_ = _fields(c_double, "alpha beta")


class Problem(_Sized):
    _fields_ = (
        _fields(c_double, "epsilon factor negative_slope")
        + _fields(c_int32, "training bessel")
        + _fields(c_int64, "outer channels inner")
        + _fields(c_int32, "dtype mode activation has_side_input")
        + _fields(c_int32, "device backend deterministic reserved")
        + _fields(c_int32, "add_after_activation shares_device")
    )


class ForwardArgs(_Sized):
    _fields_ = [
        ("blend", Blend),
        *_fields(c_void_p, "x side_input scale offset mean variance y"),
        *_fields(c_void_p, "running_mean running_variance saved_mean saved_inv_variance reserve"),
        ("reserve_bytes", c_size_t),
        ("replica_moments", c_void_p),
        ("replicas", c_int64),
    ]


class BackwardArgs(_Sized):
    _fields_ = [
        *_fields(Blend, "data_blend parameter_blend"),
        *_fields(c_void_p, "dy x side_input y scale offset mean variance"),
        *_fields(c_void_p, "saved_mean saved_inv_variance reserve"),
        ("reserve_bytes", c_size_t),
        *_fields(c_void_p, "dx dz dscale doffset replica_sums"),
        ("replicas", c_int64),
    ]


class Execution(_Sized):
    _fields_ = [
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        *_fields(c_void_p, "pool stream context"),
    ]


class Pooling(ctypes.Structure):
    _fields_ = _fields(
        c_int32, "height width pooled_height pooled_width window top left"
    ) + _fields(c_int32, "pads_with_zeros nan_rule channels_first")


class Neighbours(ctypes.Structure):
    _fields_ = [
        ("pooling", Pooling),
        *_fields(c_int32, "keeps_unpooled input_activation"),
        ("input_negative_slope", c_double),
        ("samples", c_int64),
    ]


class Buffers(ctypes.Structure):
    _fields_ = _fields(c_void_p, "unpooled dunpooled input_bias dbias") + _fields(
        c_void_p, "means dmeans gate dgate mean_sums gate_sums"
    )


class Traits(ctypes.Structure):
    _fields_ = _fields(c_bool, "is_native runs_under_xla writes_in_place gates_relu_by_y")


class Needs(ctypes.Structure):
    _fields_ = _fields(c_bool, "side_input y mask y_suffices")


@functools.cache
def library() -> ctypes.CDLL:
    """libfused_bn.so, found without importing its package, which would import TensorFlow."""
    spec = importlib.util.find_spec("tf_fused_bn")
    folders = (spec and spec.submodule_search_locations) or []
    for path in (Path(folder) / "libfused_bn.so" for folder in folders):
        if path.exists():
            loaded = ctypes.CDLL(str(path))
            loaded.fbn_last_error.restype = ctypes.c_char_p
            loaded.fbn_private_traits_of.restype = Traits
            loaded.fbn_private_backward_needs.restype = Needs
            return loaded
    raise Error("libfused_bn.so was not found: install tf_fused_bn, or run `make build`")


def call(name: str, *arguments: Any) -> None:
    """Calls fbn_`name`, with each struct by reference."""
    passed = [ctypes.byref(a) if isinstance(a, ctypes.Structure) else a for a in arguments]
    if status := getattr(library(), f"fbn_{name}")(*passed):
        message = library().fbn_last_error().decode(errors="replace")
        raise (Declined if status == _UNSUPPORTED else Error)(message)


def describe(backend: str) -> str:
    """What the back end runs on. Raises Declined if it is not available."""
    text = ctypes.c_char_p()
    call("backend_description", BACKENDS.index(backend), ctypes.byref(text))
    return (text.value or b"").decode()


def is_native(backend: str) -> bool:
    """Whether it has our arithmetic and reserve, and takes every problem."""
    return bool(library().fbn_private_traits_of(backend.encode()).is_native)


def backward_needs(problem: Problem, pools: bool = False) -> Needs:
    names = BACKENDS[problem.backend].encode(), ACTIVATIONS[problem.activation].encode()
    flags = problem.training, problem.has_side_input, problem.add_after_activation, pools
    needs: Needs = library().fbn_private_backward_needs(*names, *map(c_bool, flags))
    return needs


def query_sizes(problem: Problem, neighbours: Neighbours | None = None) -> tuple[int, int, int]:
    """Bytes of forward workspace, backward workspace and reserve."""
    sizes = c_size_t(), c_size_t(), c_size_t()
    results = context(), *map(ctypes.byref, sizes)
    if neighbours is None:
        call("query_sizes", problem, *results)
    else:
        call("private_query_sizes", problem, neighbours, *results)
    return sizes[0].value, sizes[1].value, sizes[2].value


@functools.cache
def context() -> c_void_p:
    created = c_void_p()
    call("context_create", ctypes.byref(created))
    return created


@functools.cache
def thread_pool(threads: int) -> c_void_p:
    created = c_void_p()
    call("thread_pool_create", threads, ctypes.byref(created))
    return created
