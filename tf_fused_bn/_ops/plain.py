"""What the op computes, in TensorFlow's own ops."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_fused_bn._ops import activations, operands
from tf_fused_bn._ops.operands import Attributes, Operands

AddUp = Callable[[tf.Tensor], tf.Tensor]  # Sums a value over the replicas.


class Normalized(NamedTuple):
    v: tf.Tensor  # Before any add or activation.
    mean: tf.Tensor
    variance: tf.Tensor  # The biased one.
    count: tf.Tensor  # Of the values behind each channel's statistics.


def add_and_activate(
    v: tf.Tensor, sides: list[tf.Tensor], activation: str, negative_slope: float, adds_after: bool
) -> tf.Tensor:
    if sides and not adds_after:
        v += sides[0]
    v = activations.formula(activation)(v, negative_slope)
    return v + sides[0] if sides and adds_after else v


def finish(v: tf.Tensor, sides: list[tf.Tensor], attributes: Attributes) -> tf.Tensor:
    """All that follows the normalization."""
    return results(v, {"side_input": sides}, attributes)["y"]


def results(
    v: tf.Tensor, inputs: Operands, attributes: Attributes, with_means: bool = False
) -> Operands:
    """Likewise, with the further results that some of the ops have."""
    names = "activation", "negative_slope", "add_after_activation"
    v = add_and_activate(v, inputs["side_input"], *(attributes[name] for name in names))
    found = {"y": _pool(v, attributes) if attributes["pool_window"] else v, "unpooled": v}
    if "gate" in inputs:
        found["y"] = v * tf.cast(_with_image_axes(inputs["gate"], v, attributes["axis"]), v.dtype)
    if with_means:
        wide = tf.cast(v, inputs["mean"].dtype)
        found["means"] = tf.reduce_mean(wide, image_axes(v, attributes["axis"]))
    return found


def image_axes(x: tf.Tensor, axes: Sequence[int]) -> list[int]:
    """All but the batch and the channels."""
    return [axis for axis in range(1, x.shape.rank) if axis != axes[0] % x.shape.rank]


def _with_image_axes(values: tf.Tensor, x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    """From [samples, channels] to x's rank."""
    channels = x.shape[axes[0]]
    ones = image_axes(x, axes)
    return tf.reshape(values, [-1, *(1 if a in ones else channels for a in range(1, x.shape.rank))])


def _pool(v: tf.Tensor, attributes: Attributes) -> tf.Tensor:
    is_first = attributes["axis"][0] % 4 == 1  # TensorFlow's CPU kernel pools channels last only.
    v, zeros = tf.transpose(v, [0, 2, 3, 1]) if is_first else v, attributes["pool_padding"]
    if any(zeros):
        v = tf.pad(v, [[0, 0], zeros[:2], zeros[2:], [0, 0]])
    v = tf.nn.max_pool2d(v, attributes["pool_window"], 2, "VALID" if zeros else "SAME")
    return tf.transpose(v, [0, 3, 1, 2]) if is_first else v


def along_channels(vector: tf.Tensor, x: tf.Tensor, attributes: Attributes) -> tf.Tensor:
    for _ in range(attributes["axis"][-1] % x.shape.rank + 1, x.shape.rank):
        vector = tf.expand_dims(vector, -1)
    return vector


def with_input_steps(inputs: Operands, attributes: Attributes) -> Operands:
    """The inputs, with an x that is past any bias, shift or activation before the norm."""
    x = inputs["x"]
    if (bias := inputs.get("cancelled_bias")) is not None:
        # As in the op, the statistics are those of x. The bias keeps its gradient, and its NaN.
        zero = bias - tf.stop_gradient(bias)
        return inputs | {"x": x + tf.cast(along_channels(zero, x, attributes), x.dtype)}
    if (shift := inputs.get("shift")) is not None:
        wide = tf.cast(x, shift.dtype) + _with_image_axes(shift, x, attributes["axis"])
        return inputs | {"x": tf.cast(wide, x.dtype)}
    if "input_activation" not in attributes:
        return inputs
    if operands.is_given(inputs["input_bias"]):
        x += tf.cast(along_channels(inputs["input_bias"], x, attributes), x.dtype)
    formula = activations.formula(attributes["input_activation"])
    return inputs | {"x": formula(x, attributes["input_negative_slope"])}


def gain_and_shift(inputs: Operands, attributes: Attributes) -> tuple[tf.Tensor, tf.Tensor]:
    """With given statistics, the normalization is x * gain + shift."""
    gain = tf.math.rsqrt(inputs["variance"] + attributes["epsilon"])
    if operands.is_given(inputs["scale"]):
        gain *= inputs["scale"]
    shift = -inputs["mean"] * gain
    return gain, inputs["offset"] + shift if operands.is_given(inputs["offset"]) else shift


def normalize_as_stock(inputs: Operands, attributes: Attributes) -> tf.Tensor:
    """With given statistics, for an x of known rank. Compilers and converters know this form."""
    x = inputs["x"]
    gain, shift = (along_channels(v, x, attributes) for v in gain_and_shift(inputs, attributes))
    return tf.cast(tf.cast(x, gain.dtype) * gain + shift, x.dtype)


def normalize_exactly(inputs: Operands, attributes: Attributes, add_up: AddUp) -> Normalized:
    """With the op's accuracy. All inputs have one dtype, and the statistics come as vectors."""
    x, axes = inputs["x"], attributes["axis"]
    first = axes[0] % tf.rank(x) if x.shape.rank is None else axes[0] % x.shape.rank
    shape = tf.shape(x, out_type=tf.int64)
    pieces = shape[:first], shape[first : first + len(axes)], shape[first + len(axes) :]
    outer, channels, inner = map(tf.reduce_prod, pieces)
    x = tf.reshape(x, [outer, channels, inner])
    count = tf.cast(outer * inner, x.dtype)

    def column(name: str) -> tf.Tensor:
        return tf.reshape(inputs[name], [channels, 1])

    if attributes["is_training"]:
        count = add_up(count)

        def average(values: tf.Tensor) -> tf.Tensor:
            return add_up(tf.reduce_sum(values, (0, 2), keepdims=True)) / tf.maximum(count, 1)

        mean = average(x)
        centered = x - mean
        centered -= average(centered)  # What rounding the mean lost.
        variance = average(tf.square(centered))
    else:
        mean, variance = column("mean"), column("variance")
        centered = x - mean
    v = centered * tf.math.rsqrt(variance + attributes["epsilon"])
    v = v * column("scale") if operands.is_given(inputs["scale"]) else v
    v = v + column("offset") if operands.is_given(inputs["offset"]) else v
    v = tf.reshape(v, shape)
    v.set_shape(inputs["x"].shape)
    return Normalized(v, tf.reshape(mean, pieces[1]), tf.reshape(variance, pieces[1]), count)


def normalize_groups(inputs: Operands, attributes: Attributes) -> tf.Tensor:
    """Likewise for a group norm. It has four axes in between, since converters take few more."""
    x, (axis,), groups = inputs["x"], attributes["axis"], attributes["groups"]
    shape = [tf.shape(x)[a] if size is None else size for a, size in enumerate(x.shape)]
    outer, inner = math.prod(shape[1:axis]), math.prod(shape[axis + 1 :])
    v = tf.reshape(x, [shape[0], outer, groups, shape[axis] // groups * inner])
    v -= tf.reduce_mean(v, (1, 3), keepdims=True)
    if not activations.IS_FOR_EXPORT.get():  # There it would be a pass more than stock's.
        v -= tf.reduce_mean(v, (1, 3), keepdims=True)
    variance = tf.reduce_mean(tf.square(v), (1, 3), keepdims=True)
    v = tf.reshape(v * tf.math.rsqrt(variance + attributes["epsilon"]), shape)
    if operands.is_given(inputs["scale"]):
        v *= along_channels(inputs["scale"], x, attributes)
    if operands.is_given(inputs["offset"]):
        v += along_channels(inputs["offset"], x, attributes)
    return v
