"""fused_bn.h and private.h, as cffi reads them."""

import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

import cffi

Struct = Any  # A pointer to one.


class Error(Exception):
    """A call failed."""


class Declined(Error):
    """The back end is not available, or does not take the problem."""


def _package() -> Path:
    """Found without importing it, which would import TensorFlow."""
    spec = importlib.util.find_spec("tf_fused_bn")
    for folder in map(Path, (spec and spec.submodule_search_locations) or []):
        if (folder / "libfused_bn.so").exists():
            return folder
    raise Error("libfused_bn.so was not found: install tf_fused_bn, or run `make build`")


def _declarations() -> str:
    """cffi has no preprocessor. A reference is passed as a pointer is."""
    text = "".join((_package() / name).read_text() for name in ("include/fused_bn.h", "_private.h"))
    return re.sub(r'^(#.*|extern "C" \{|\})$|FBN_EXPORT', "", text, flags=re.M).replace("& ", "* ")


LIBRARY = _package() / "libfused_bn.so"
ffi: Any = cffi.FFI()
ffi.cdef(_declarations())
library: Any = ffi.dlopen(str(LIBRARY))


def _names(enum: str) -> tuple[str, ...]:
    members = sorted(ffi.typeof(f"enum fbn_{enum}").elements.items())
    return tuple(name.lower().removeprefix("fbn_").removeprefix(f"{enum}_") for _, name in members)


BACKENDS, MODES, ACTIVATIONS = map(_names, ("backend", "mode", "activation"))
DTYPES = tuple(name.replace("float", "f") for name in _names("dtype"))


def pointer(address: int) -> Any:
    return ffi.cast("void*", address)


def new(name: str, **members: Any) -> Struct:
    """An fbn_`name`, whose other members are 0."""
    struct = ffi.new(f"fbn_{name}*", members)
    if hasattr(struct, "struct_size"):
        struct.struct_size = ffi.sizeof(struct[0])
    return struct


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library, f"fbn_{name}")(*arguments):
        message = ffi.string(library.fbn_last_error()).decode(errors="replace")
        raise (Declined if status == library.FBN_UNSUPPORTED else Error)(message)


def _result(kind: str, name: str, *arguments: Any) -> Any:
    """Of a function that writes it through its last argument."""
    call(name, *arguments, result := ffi.new(f"{kind}*"))
    return result[0]


def describe(backend: str) -> str:
    """What the back end runs on. Raises Declined if it is not available."""
    return str(
        ffi.string(_result("char*", "backend_description", BACKENDS.index(backend))), "utf-8"
    )


def is_native(backend: str) -> bool:
    """Whether it has our arithmetic and reserve, and takes every problem."""
    return bool(library.fbn_private_traits_of(backend.encode()).is_native)


def backward_needs(problem: Struct, pools: bool = False) -> Any:
    names = BACKENDS[problem.backend].encode(), ACTIVATIONS[problem.activation].encode()
    flags = problem.training, problem.has_side_input, problem.add_after_activation, pools
    return library.fbn_private_backward_needs(*names, *flags)


def query_sizes(problem: Struct, neighbours: Struct | None = None) -> list[int]:
    """Bytes of forward workspace, backward workspace and reserve."""
    sizes = ffi.new("size_t[3]")
    results = context(), sizes, sizes + 1, sizes + 2
    if neighbours is None:
        call("query_sizes", problem, *results)
    else:
        call("private_query_sizes", problem, neighbours, *results)
    return list(sizes)


@functools.cache
def context() -> Any:
    return _result("fbn_context*", "context_create")


@functools.cache
def thread_pool(threads: int) -> Any:
    return _result("fbn_thread_pool*", "thread_pool_create", threads)
