"""When the pass runs: before a tape gives a gradient, and when a graph is complete.

It stays out of a graph without automatic control dependencies, such as wrap_function's. That is run
as in TensorFlow 1, where any value in between may still be fed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._keras import callers
from tf_fused_bn._ops import enabled, names
from tf_fused_bn._trace import fusion, notes, report, safety, skips, tapes, whole_graph


def trace_function(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    graph = original(*args, **kwargs)
    if kwargs.get("add_control_dependencies", True):
        _complete(graph)
    return graph


def adopt_open_trace() -> None:
    """For a trace that began before `enable`."""
    if _tensorflow.has_automatic_dependencies():
        _tensorflow.when_trace_ends(functools.partial(_complete, tf.compat.v1.get_default_graph()))


def _complete(graph: Any) -> None:
    fused = fusion.detach(graph)
    if callers.is_exporting(while_eager=True):
        return
    if fused is None:
        with safety.net(f"Left {graph.name} out of the log"):
            report.log(graph, [], set())
        return
    with safety.net(f"Left the rest of {graph.name} unfused"):
        _rewrite(fused)


def _rewrite(fused: fusion.Fusion) -> None:
    graph = fused.graph
    first = next(op for op in graph.get_operations() if op.type in names.BATCH_NORMS)
    with graph.as_default(), _tensorflow.in_xla_context_of(first):
        fused.match_the_rest()
        with safety.net(f"Left {graph.name} out of the log"):
            report.log(graph, fused.chains, fused.taken | fused.backward)
        fused.redirect()
        # Replicas take turns, so one may build its replacements during another's gradient.
        backward = fused.backward.difference(*(new.ops for new in fused.replacements))
        traced = whole_graph.Traced(graph, fused.gradients, backward, enabled.RECOMPUTES.is_set())
        skipped = skips.skipped()
        for name, step in whole_graph.STEPS:
            if name not in skipped:
                with safety.net(f"Skipped {name} in {graph.name}"):
                    step(traced)


def trace_cache_key(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An export traces the model's functions anew, in stock's ops, and apart from other calls."""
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
    is_traced = _tensorflow.has_automatic_dependencies() and not callers.is_exporting()
    fused = fusion.of(tf.compat.v1.get_default_graph()) if is_traced else None
    if fused is None:
        return original(tape, target, sources, *args, **kwargs)
    with safety.net(f"Left a gradient in {fused.graph.name} unfused"):
        tapes.prepare(fused, tape, sources)
    with _tensorflow.added_ops(fused.graph) as ops:
        gradients = original(tape, target, sources, *args, **kwargs)
    fused.backward.update(ops)
    if any(chain.is_training for chain in fused.chains):
        fused.gradients.append(list(gradients))
    return gradients


def tape_watch(original: Callable[..., Any], tape: Any, tensor: Any) -> None:
    if tf.is_symbolic_tensor(tensor):
        notes.of(tensor.graph).watched.add(id(tensor))
    original(tape, tensor)
