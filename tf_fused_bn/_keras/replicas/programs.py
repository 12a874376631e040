"""One replica's share of a step, as a function that XLA can compile."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import replicas, tracing
from tf_fused_bn._ops.target import Target


class NotCompilable(Exception):
    """Its message completes a warning."""


def trace(function: Callable[[Any], Any], argument: Any) -> Any:
    """A new concrete function for each replica, since each captures its own variables."""
    if not all(isinstance(v, tf.Tensor | tf.TensorSpec | None) for v in tf.nest.flatten(argument)):
        raise NotCompilable("its data are not all dense tensors")
    if Target.current().has_gpu and _tensorflow.is_deterministic():
        raise NotCompilable("op determinism is on")
    with tracing.setting(replicas.RUNS_ALONE, True):
        compiled = tf.function(lambda given: function(given), jit_compile=True, autograph=False)
        traced = compiled.get_concrete_function(argument)
    graph_def = traced.graph.as_graph_def()
    nodes = [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]
    for op_type in sorted({node.op for node in nodes} - {"Placeholder"}):
        if op_type.startswith(("Collective", "Nccl")):
            raise NotCompilable("the replicas exchange values within it")
        if not _tensorflow.has_xla_kernel(op_type):
            raise NotCompilable(f"XLA lacks the op {op_type}")
    return traced


def cause_of(error: Exception) -> str:
    if isinstance(error, NotCompilable):
        return str(error)
    if "merge_call" in str(error):
        return "the replicas exchange values within it"
    return f"tracing it failed with {error!r}"
