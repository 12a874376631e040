"""When the pass runs: before a tape gives a gradient, and when a graph is complete.

It stays out of a graph without automatic control dependencies, such as wrap_function's. That is run
as in TensorFlow 1, where any value in between may still be fed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import tracing
from tf_fused_bn._ops.target import Target
from tf_fused_bn._trace import (
    edits,
    fusion,
    large_batches,
    report,
    safety,
    skips,
    tapes,
    whole_graph,
)


def trace_function(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    graph = original(*args, **kwargs)
    if kwargs.get("add_control_dependencies", True):
        complete(graph)
    return graph


def complete(graph: Any) -> None:
    if fused := fusion.detach(graph):
        with safety.net(f"Left the rest of {graph.name} unfused"):
            _rewrite(fused)
    elif tracing.fuses() or tracing.notes(graph).left_stock or tracing.notes(graph).layer_norms:
        with safety.net(f"Left {graph.name} out of the log"):
            report.log(graph, [], set())


def _rewrite(fused: fusion.Fusion) -> None:
    graph = fused.graph
    with graph.as_default(), _tensorflow.in_xla_context_of(fused.norms[0]):
        fused.match_the_rest()
        with safety.net(f"Left {graph.name} out of the log"):
            report.log(graph, fused.chains, fused.taken | fused.backward)
        edits.apply(graph, fused.redirections())
        fused.note_for_exports()
        # Replicas take turns, so one may build its replacements during another's gradient.
        backward = fused.backward.difference(*(new.ops for new in fused.replacements))
        recomputes = tracing.RECOMPUTES.is_set()
        traced = whole_graph.Traced(graph, Target.current(), fused.gradients, backward, recomputes)
        skipped = skips.skipped()
        for name, step in whole_graph.STEPS:
            if name not in skipped:
                with safety.net(f"Skipped {name} in {graph.name}"):
                    edits.apply(graph, step(traced))


def trace_cache_key(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A model from `fuse` traces its functions apart from the original, which shares them."""
    key, tag = original(*args, **kwargs), (tracing.SCOPE.get(), large_batches.PLANNED.get())
    return _tensorflow.set_apart(key, tag) if any(tag) else key


def tape_gradient(
    original: Callable[..., Any],
    /,
    tape: Any,
    target: Any,
    sources: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_traced = _tensorflow.has_automatic_dependencies()
    fused = fusion.of(tf.compat.v1.get_default_graph()) if is_traced else None
    if fused is None:
        return original(tape, target, sources, *args, **kwargs)
    with safety.net(f"Left a gradient in {fused.graph.name} unfused"):
        tapes.prepare(fused, tape, sources)
    with _tensorflow.added_ops(fused.graph) as ops:
        gradients = original(tape, target, sources, *args, **kwargs)
    fused.backward.update(ops)
    tracing.notes().has_backward = True
    if any(chain.is_training for chain in fused.chains):
        fused.gradients.append(list(gradients))
    return gradients


def tape_watch(
    original: Callable[..., Any], /, tape: Any, tensor: Any, *args: Any, **kwargs: Any
) -> Any:
    if tf.is_symbolic_tensor(tensor):
        tracing.notes(tensor.graph).watched.add(id(tensor))
    return original(tape, tensor, *args, **kwargs)
