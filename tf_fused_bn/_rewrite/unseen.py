"""What code that we cannot see may do with a model's layers."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from tf_fused_bn._keras import Functional, Layer, graph, is_keras_own, keras

_LIBRARIES = ("keras.", "tf_keras.", "tensorflow.", "tf_fused_bn.")


def _has_stock_call(layer: Layer) -> bool:
    return "call" not in vars(layer) and layer.__class__.call in (
        Functional.call,
        keras.Sequential.call,
    )


def held_layers(layers: list[Layer]) -> set[int]:
    """The ids of those that such code may call on their own, and that so keep their own work."""
    held: set[int] = set()
    for layer in layers:
        inner = graph.inner_graph(layer) if _has_stock_call(layer) else None
        in_graph = set() if inner is None else set(map(id, graph.operations(inner)))
        for child in graph.children(layer):
            if id(child) not in in_graph:
                # Keras' own wrappers call a child only as a whole.
                reached = [child] if is_keras_own(layer.__class__) else graph.descendants(child)
                held |= set(map(id, reached))
    return held


def _enclosed(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        return [function.__self__]
    function = getattr(function, "python_function", function)  # Of a tf.function.
    if not inspect.isfunction(function) or function.__module__.startswith(_LIBRARIES):
        return []
    names = inspect.getclosurevars(function)
    return [*names.nonlocals.values(), *names.globals.values(), *(function.__defaults__ or ())]


def layers_behind_functions(holder: Layer) -> Iterator[Layer]:
    """Those that the holder's function attributes refer to. A copy of it still calls these."""
    waiting, seen = [], set()
    for value in vars(holder).values():
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if not (inspect.ismethod(item) and item.__self__ is holder):  # A copy rebinds those.
                waiting += [] if isinstance(item, Layer) else _enclosed(item)
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Layer):
            yield value
        else:
            waiting += value if isinstance(value, (list, tuple)) else _enclosed(value)
