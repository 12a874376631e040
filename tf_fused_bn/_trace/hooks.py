"""When the pass runs: before a tape gives a gradient, and when a graph is complete."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._keras import callers
from tf_fused_bn._trace import fusion, tapes


def trace_function(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    graph = original(*args, **kwargs)
    _close(graph)
    return graph


def adopt_open_trace() -> None:
    """For a trace that began before `enable`."""
    _tensorflow.when_trace_ends(functools.partial(_close, tf.compat.v1.get_default_graph()))


def _close(graph: Any) -> None:
    if callers.is_exporting(while_eager=True):
        fusion.discard(graph)
    else:
        fusion.close(graph)


def trace_cache_key(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An export must not pick up a fused trace of a tf.function inside the model."""
    key = original(*args, **kwargs)
    return _tensorflow.set_apart(key) if callers.is_exporting() else key


def tape_gradient(
    original: Callable[..., Any],
    tape: Any,
    target: Any,
    sources: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not tf.inside_function() or callers.is_exporting():
        return original(tape, target, sources, *args, **kwargs)
    fused = fusion.of(tf.compat.v1.get_default_graph())
    tapes.prepare(fused, tape, sources)
    gradients = original(tape, target, sources, *args, **kwargs)
    if any(chain.attributes["is_training"] for chain in fused.chains):
        fused.gradients.append(list(gradients))
    return gradients


def tape_watch(original: Callable[..., Any], tape: Any, tensor: Any) -> None:
    if tf.is_symbolic_tensor(tensor) and tf.inside_function():
        fusion.of(tensor.graph).watch(tensor)
    original(tape, tensor)
