"""A tf.function whose batch size is open gets a further trace for a batch that would not fit.

Its first trace could not plan for a size, and noted up to which one it needs no plan. Smaller batches
go on using that trace. The size comes from its arguments, or from the datasets that it reads.
"""

import contextvars
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import tracing
from tf_fused_bn._ops.target import BATCH_SIZE
from tf_fused_bn._trace import safety

# It sets the further traces apart in each function's cache.
PLANNED = contextvars.ContextVar[int | None]("planned_batch_size", default=None)
_STEP = 1.1  # Sizes that lie within this ratio may share a trace.
_DATA = (
    tf.data.Dataset,
    tf.data.Iterator,
    tf.distribute.DistributedDataset,
    tf.distribute.DistributedIterator,
)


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
    size = 0
    with safety.net(f"Left {trace.graph.name} without a plan for its batch size"):
        size = _largest_size((args, kwargs), trace.graph, largest)
    if size and size > largest:
        planned = math.ceil(_STEP ** math.ceil(math.log(size, _STEP)))
        with tracing.setting(PLANNED, planned), tracing.setting(BATCH_SIZE, planned):
            return original(args, kwargs, tracing_options)
    if tf.inside_function():  # The caller's own size may be open too.
        tracing.limit_batch(tf.compat.v1.get_default_graph(), largest)
    return trace


def read_batches(original: Callable[..., Any], data: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A dataset or an iterator need not be an argument."""
    if tf.inside_function():
        with safety.net("Left a function without a plan for its dataset's batch size"):
            noted = tracing.notes(_tensorflow.function_around(tf.compat.v1.get_default_graph()))
            noted.batch_in_data = max(noted.batch_in_data, _tensorflow.batch_size_of(data))
    return original(data, *args, **kwargs)


def adapt_arrays(original: Callable[..., Any], adapter: Any, /) -> Any:
    dataset = original(adapter)
    _tensorflow.note_batch_size(dataset, adapter.representative_batch_size())
    return dataset


def _largest_size(arguments: Any, graph: Any, least: float) -> int:
    values = [
        value.values[0] if isinstance(value, tf.distribute.DistributedValues) else value
        for value in tf.nest.flatten(arguments)
    ]
    in_data = [_tensorflow.batch_size_of(value) for value in values if isinstance(value, _DATA)]
    return max([tracing.notes(graph).batch_in_data, *in_data, *_open_sizes(values, graph, least)])


def _open_sizes(values: list[Any], graph: Any, least: float) -> list[int]:
    """Of the tensors that go where the graph has left the first size open."""
    shapes = [tf.TensorShape(v.shape) for v in values if isinstance(v, tf.Tensor | np.ndarray)]
    large = [shape for shape in shapes if shape.rank and shape[0] and shape[0] > least]
    if not large:
        return []
    opened = [value.shape for value in graph.inputs if value.shape[:1].num_elements() is None]
    return [shape[0] for shape in large if any(map(shape.is_compatible_with, opened))]
