"""A GroupNormalization layer's call, done by our op."""

import numbers
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn._keras import norms
from tf_fused_bn._ops import arguments, groups


def obstacle(layer: Any, x: Any, mask: Any) -> str | None:
    """Why the op cannot do this call."""
    if reason := norms.input_obstacle(layer, x):
        return reason
    if not x.dtype.is_floating:
        return "its input is not a float tensor"
    if mask is not None:
        return "it has a mask"
    axis, count = layer.axis, layer.groups
    if not isinstance(axis, numbers.Integral) or not 0 < abs(int(axis)) < x.shape.rank:
        return "its axis is not one of those after the batch"
    if not x.shape[axis] or not isinstance(count, numbers.Integral) or x.shape[axis] % count:
        return "its input's channels are not a known multiple of its groups"
    return None


def normalize(stock_call: Callable[..., Any], layer: Any, x: tf.Tensor) -> tf.Tensor:
    """For a call with no `obstacle`."""
    if tf.inside_function():
        norms.TRACED_LAYERS.add(layer)
    scale, offset = norms.parameters(layer, arguments.real_dtype(x))
    y = groups.normalize(x, scale, offset, int(layer.axis), int(layer.groups), layer.epsilon)
    # Newer versions of Keras 3 cast the result, where the others cast the input.
    casts_result = "compute_dtype" in stock_call.__code__.co_names
    return tf.cast(y, layer.compute_dtype) if casts_result else y
