"""Recognizes a mean in a graph. In float16, Keras 3.16 gives each one a tf.function of its own."""

import numpy as np
import tensorflow as tf

from tf_fused_bn import _tensorflow


def reduced_axes(op: tf.Operation) -> list[int] | None:
    """In order, if the op is a mean of its first input over axes that are known."""
    mean = op if op.type == "Mean" else _called_mean(op)
    axes = None if mean is None else tf.get_static_value(mean.inputs[1])
    if axes is None or not (rank := op.inputs[0].shape.rank):
        return None
    return sorted(map(int, np.ravel(axes) % rank))


def _called_mean(call: tf.Operation) -> tf.Operation | None:
    if call.type != "PartitionedCall" or not len(call.inputs) == len(call.outputs) == 1:
        return None
    body = _tensorflow.graph_of_function(call.graph, call.get_attr("f").name)
    ops = body.get_operations() if body else []
    if [op.type for op in ops] != ["Placeholder", "Const", "Mean", "Identity"]:
        return None
    argument, _, mean, result = ops
    is_plain = not any(op.device or _tensorflow.has_own_gradient(op) for op in ops)
    is_in_line = mean.inputs[0].op is argument and result.inputs[0].op is mean
    return mean if is_plain and is_in_line and not _tensorflow.has_gradient_name(call) else None
