"""A tf.function whose batch size is open gets a further trace for a batch that would not fit.

Its first trace could not plan for a size, and noted up to which one it needs no plan. Smaller batches
go on using that trace.
"""

import contextvars
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn._ops import tracing
from tf_fused_bn._ops.target import BATCH_SIZE
from tf_fused_bn._trace import safety

# It sets the further traces apart in each function's cache.
PLANNED = contextvars.ContextVar[int | None]("planned_batch_size", default=None)
_STEP = 1.1  # Sizes that lie within this ratio may share a trace.


def find_trace(
    original: Callable[..., Any],
    /,
    args: Any = None,
    kwargs: Any = None,
    tracing_options: Any = None,
) -> Any:
    trace = original(args, kwargs, tracing_options)
    largest = tracing.notes(trace.graph).largest_batch
    if largest == math.inf:
        return trace
    size = None
    with safety.net(f"Left {trace.graph.name} without a plan for its batch size"):
        size = _size_above(largest, (args, kwargs), trace.graph)
    if size:
        planned = math.ceil(_STEP ** math.ceil(math.log(size, _STEP)))
        with tracing.setting(PLANNED, planned), tracing.setting(BATCH_SIZE, planned):
            return original(args, kwargs, tracing_options)
    if tf.inside_function():  # The caller's own size may be open too.
        tracing.limit_batch(tf.compat.v1.get_default_graph(), largest)
    return trace


def _size_above(largest: float, arguments: Any, graph: Any) -> int | None:
    """Of the tensors that go where the graph has left the first size open."""
    values = [
        value.values[0] if isinstance(value, tf.distribute.DistributedValues) else value
        for value in tf.nest.flatten(arguments)
    ]
    shapes = [tf.TensorShape(v.shape) for v in values if isinstance(v, tf.Tensor | np.ndarray)]
    large = [shape for shape in shapes if shape.rank and shape[0] and shape[0] > largest]
    if not large:
        return None
    opened = [value.shape for value in graph.inputs if value.shape[:1].num_elements() is None]
    sizes = [shape[0] for shape in large if any(map(shape.is_compatible_with, opened))]
    return max(sizes, default=None)
