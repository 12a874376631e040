"""Whether the pass is to fuse what is being traced, and what it needs to know of each graph."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import names

IS_ENABLED = threading.Event()
RECOMPUTES = threading.Event()
AT_FIRST_USE: list[Callable[[], None]] = []


@dataclasses.dataclass(frozen=True)
class Scope:
    """The inside of a model from `fuse`, or of a layer that it keeps. It overrides `enable`."""

    fuses: bool
    kept: frozenset[int] = frozenset()  # The ids of layers.


SCOPE: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


def fuses() -> bool:
    """Here and now. The pass then picks our op's layout, or plain ops in its place."""
    return IS_ENABLED.is_set() if (scope := SCOPE.get()) is None else scope.fuses


@_tensorflow.never_converted
@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@functools.cache
def note_use() -> None:
    """From the first call on, a graph that is exported may hold our op."""
    for prepare in AT_FIRST_USE:
        prepare()


@dataclasses.dataclass
class Notes:
    """They hold names and ids, since an op or a tensor would keep its graph alive.

    Attributes:
        norms: Our ops that the pass is to start from.
        kept: The ops of the layers that `fuse` keeps.
        watched: The tensors that a tape watches.
        left_stock: The batch and group norms that do not run our op, and why.
        layer_norms: The ids of the layers that are a LayerNormalization.
        largest_batch: The most that fits in memory, if the trace did not know its batch size.
        batch_in_data: The largest batch of the datasets that it reads, where they show that.
        bytes_in_calls: For each sample, the size of the norms' inputs in the functions that it calls.
        has_backward: Whether a tape has taken a gradient in it.
        is_logged: Whether the log has had its say on this graph.
        added: The ops that the pass added, if no gradient needs them.
        replaced: Then for each of their results, the tensor whose place it took.
    """

    norms: list[str] = dataclasses.field(default_factory=list)
    kept: set[str] = dataclasses.field(default_factory=set)
    watched: set[int] = dataclasses.field(default_factory=set)
    left_stock: dict[str, str] = dataclasses.field(default_factory=dict)
    layer_norms: set[int] = dataclasses.field(default_factory=set)
    largest_batch: float = math.inf
    batch_in_data: int = 0
    bytes_in_calls: int = 0
    has_backward: bool = False
    is_logged: bool = False
    added: set[str] = dataclasses.field(default_factory=set)
    replaced: dict[str, str] = dataclasses.field(default_factory=dict)


_NOTES: weakref.WeakKeyDictionary[Any, Notes] = weakref.WeakKeyDictionary()


def notes(graph: Any = None) -> Notes:
    """By default, of the graph that is being traced."""
    graph = graph or tf.compat.v1.get_default_graph()
    return _NOTES.get(graph) or _NOTES.setdefault(graph, Notes())  # Each call of a function asks.


def limit_batch(graph: Any, largest: float) -> None:
    noted = notes(_tensorflow.function_around(graph))
    noted.largest_batch = min(noted.largest_batch, largest)


@contextlib.contextmanager
def noted_for_the_pass() -> Iterator[None]:
    """It starts from each norm that is added meanwhile."""
    if not fuses() or not tf.inside_function():
        yield
        return
    with _tensorflow.added_ops(tf.compat.v1.get_default_graph()) as ops:
        yield
    notes().norms += [op.name for op in ops if op.type in names.NORMS]
