"""Buffers on the host or the GPU, between guard bytes."""

import contextlib
import math
import os
from typing import Any

import numpy as np

from benchbn import capi

Array = Any  # NumPy's or CuPy's.

ELEMENT_BYTES = {"u8": 1, "f16": 2, "bf16": 2, "f32": 4, "f64": 8}
_STORAGE = {"u8": "uint8", "f16": "float16", "bf16": "uint16", "f32": "float32", "f64": "float64"}
_GUARD_BYTES = 256
_DIRT = 0xFF  # NaN in every float type, so that a read of what was never written shows.


class Device:
    """A back end, with the arrays and the threads or stream that it needs."""

    def __init__(self, backend: str, threads: int = 0) -> None:
        self.backend = backend
        self.is_gpu, self.is_native = backend != "cpu", capi.is_native(backend)
        self.threads = threads or len(os.sched_getaffinity(0))
        self.xp: Any = np
        if backend == "cudnn":
            _preload_cudnn()
        self.description = capi.describe(backend)
        if self.is_gpu:
            try:
                import cupy
            except ImportError:
                raise capi.Declined("GPU buffers need CuPy: pip install cupy-cuda12x") from None
            self.xp = cupy

    def execution(self, workspace: "Buffer") -> capi.Struct:
        """For a call on the current stream."""
        on = capi.new(
            "execution", workspace=capi.pointer(workspace.address), workspace_bytes=workspace.size
        )
        if self.is_gpu:
            on.stream = capi.pointer(self.xp.cuda.get_current_stream().ptr)
            on.context = capi.context()
        else:
            on.pool = capi.thread_pool(self.threads)
        return on


def _preload_cudnn() -> None:
    """pip puts cuDNN where the dynamic loader does not look."""
    import ctypes
    import importlib.util
    from pathlib import Path

    with contextlib.suppress(ImportError, OSError):
        spec = importlib.util.find_spec("nvidia.cudnn")
        for folder in (spec and spec.submodule_search_locations) or []:
            for path in Path(folder).glob("lib/libcudnn.so.*"):
                ctypes.CDLL(str(path))


def encode(values: Array, dtype: str) -> Array:
    if dtype != "bf16":
        return values.astype(_STORAGE[dtype])
    bits = values.astype("float32").view("uint32")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("uint16")


def decode(stored: Array, dtype: str) -> Array:
    if dtype == "bf16":
        stored = (stored.astype("uint32") << 16).view("float32")
    return stored.astype("float64")


class Buffer:
    """An array that starts dirty, `shift` elements past an aligned address."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: str, shift: int = 0) -> None:
        self.dtype, self._xp = dtype, device.xp
        self.size = math.prod(shape) * ELEMENT_BYTES[dtype]
        self._raw = device.xp.full(self.size + 3 * _GUARD_BYTES, _DIRT, "uint8")
        base = self._raw.data.ptr if device.is_gpu else self._raw.ctypes.data
        self._start = _GUARD_BYTES + -base % 64 + shift * ELEMENT_BYTES[dtype]
        self.address: int = base + self._start
        inside = self._raw[self._start : self._start + self.size]
        self.array = inside.view(_STORAGE[dtype]).reshape(shape)

    def write(self, values: Array) -> None:
        self.array[...] = self._xp.asarray(encode(values, self.dtype))

    def stored(self, xp: Any = np) -> Array:
        """The elements as they are stored, in an array of `xp`."""
        return self.array if xp is self._xp else self.array.get()

    def read(self, xp: Any = np) -> Array:
        return decode(self.stored(xp), self.dtype)

    def guards_are_intact(self) -> bool:
        guards = self._raw[: self._start], self._raw[self._start + self.size :]
        return all(set(guard.tobytes()) == {_DIRT} for guard in guards)
