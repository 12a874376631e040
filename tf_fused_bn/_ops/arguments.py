"""Checks of the Python functions' arguments. Each error names the argument and its value."""

import math
import operator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn._ops import activations, operands
from tf_fused_bn._ops.library import BACKENDS

_CHANNEL_AXIS = {
    **dict.fromkeys(("NHWC", "NDHWC", "NWC", "NC"), -1),
    **dict.fromkeys(("NCHW", "NCDHW", "NCW"), 1),
}


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    known = tf.get_static_value(value) if tf.is_tensor(value) else value
    try:
        if isinstance(known, (str, bytes)):
            raise TypeError
        result = float(known)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {value!r}: it must be a Python number.") from None
    if not (math.isfinite(result) and low <= result <= high):
        bounds = f" and at least {low}" if math.isfinite(low) else ""
        bounds += f" and at most {high}" if math.isfinite(high) else ""
        raise ValueError(f"{name} is {value!r}: it must be finite{bounds}.")
    return result


def flag(name: str, value: Any) -> bool:
    known = tf.get_static_value(value) if tf.is_tensor(value) else value
    if known is None or getattr(known, "shape", ()) != () or known not in (False, True):
        raise TypeError(f"{name} is {value!r}: it must be True or False.")
    return bool(known)


def backend(value: Any) -> str:
    if not isinstance(value, str) or value not in BACKENDS:
        raise ValueError(f"backend is {value!r}: use one of {', '.join(BACKENDS)}.")
    return value


def real_dtype(x: tf.Tensor) -> tf.DType:
    """The type of x's parameters, statistics and arithmetic."""
    if x.dtype not in (tf.float16, tf.bfloat16, tf.float32, tf.float64):
        raise TypeError(f"x is {x.dtype.name}: cast it to float16, bfloat16, float32 or float64.")
    return tf.float64 if x.dtype == tf.float64 else tf.float32


def channel_axes(x: tf.Tensor, axis: Any, data_format: Any) -> list[int]:
    """In order, and counted from 0 if the rank is known."""
    rank = x.shape.rank
    if rank is not None and rank < 2:
        raise ValueError(f"x has shape {x.shape}: it needs a rank of at least 2.")
    if axis is None:
        if not isinstance(data_format, str) or data_format not in _CHANNEL_AXIS:
            raise ValueError(f"data_format is {data_format!r}: use {', '.join(_CHANNEL_AXIS)}.")
        axis = _CHANNEL_AXIS[data_format]
    try:
        is_sequence = np.ndim(axis) > 0
        axes = [operator.index(a) for a in (axis if is_sequence else [axis])]
    except TypeError:
        raise TypeError(f"axis is {axis!r}: it must be an int or a sequence of ints.") from None
    if rank is not None:
        if not all(-rank <= a < rank for a in axes):
            raise ValueError(f"axis is {axis!r}, but x has shape {x.shape}: use one of its axes.")
        axes = [a % rank for a in axes]
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis is {axis!r}: give at least one axis, and each only once.")
    return sorted(axes)


def operand(
    name: str, value: Any, dtype: tf.DType, shape: tf.TensorShape, x: tf.Tensor
) -> tf.Tensor:
    try:
        tensor = tf.convert_to_tensor(value, dtype_hint=dtype, name=name)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is {value!r}: it must be a {dtype.name} tensor.") from error
    if tensor.dtype != dtype:
        raise TypeError(
            f"{name} is {tensor.dtype.name}, but x is {x.dtype.name}: cast {name} to {dtype.name}."
        )
    if not tensor.shape.is_compatible_with(shape):
        raise ValueError(
            f"{name} has shape {tensor.shape}, but x of shape {x.shape} needs {shape}."
        )
    return tensor


def scalar_attributes(
    real: tf.DType, epsilon: Any, factor: Any, activation: Any, negative_slope: Any
) -> dict[str, Any]:
    scalars = {
        "epsilon": number("epsilon", epsilon, 0),
        "exponential_avg_factor": number("exponential_avg_factor", factor, 0, 1),
        "negative_slope": number("negative_slope", negative_slope),
    }
    bits = operands.float64_bits(scalars, real)
    return {**scalars, "float64_bits": bits, "activation": activations.resolve(activation)}
