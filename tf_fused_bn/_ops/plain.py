"""What the op computes, in TensorFlow's own ops."""

import threading
from collections.abc import Callable

import tensorflow as tf

from tf_fused_bn._ops import activations, operands
from tf_fused_bn._ops.operands import Attributes, Operands

# Set while enable() is on. Its pass then finds our op in a graph, and picks the plain ops itself.
PASS_FOLLOWS = threading.Event()


def add_and_activate(
    v: tf.Tensor, sides: list[tf.Tensor], activation: str, negative_slope: float, adds_after: bool
) -> tf.Tensor:
    if sides and not adds_after:
        v += sides[0]
    v = activations.FORMULAS[activation](v, negative_slope)
    return v + sides[0] if sides and adds_after else v


def finish(v: tf.Tensor, sides: list[tf.Tensor], attributes: Attributes) -> tf.Tensor:
    """All that follows the normalization."""
    names = "activation", "negative_slope", "add_after_activation"
    v = add_and_activate(v, sides, *(attributes[name] for name in names))
    if not attributes["pool_window"]:
        return v
    if zeros := attributes["pool_padding"]:
        v = tf.pad(v, [[0, 0], zeros[:2], zeros[2:], [0, 0]])
    return tf.nn.max_pool2d(v, attributes["pool_window"], 2, "VALID" if zeros else "SAME")


def gain_and_shift(inputs: Operands, attributes: Attributes) -> tuple[tf.Tensor, tf.Tensor]:
    """With given statistics, the normalization is x * gain + shift."""
    gain = tf.math.rsqrt(inputs["variance"] + attributes["epsilon"])
    if operands.is_given(inputs["scale"]):
        gain *= inputs["scale"]
    shift = -inputs["mean"] * gain
    return gain, inputs["offset"] + shift if operands.is_given(inputs["offset"]) else shift


def normalize_exactly(
    inputs: Operands, attributes: Attributes, add_up: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """With the op's accuracy. All inputs are given, in one dtype. `add_up` sums over replicas."""
    x, axes = inputs["x"], attributes["axis"]
    first = axes[0] % tf.rank(x) if x.shape.rank is None else axes[0] % x.shape.rank
    shape = tf.shape(x, out_type=tf.int64)
    pieces = shape[:first], shape[first : first + len(axes)], shape[first + len(axes) :]
    outer, channels, inner = map(tf.reduce_prod, pieces)
    x = tf.reshape(x, [outer, channels, inner])

    def vector(name: str) -> tf.Tensor:
        return tf.reshape(inputs[name], [channels, 1])

    if attributes["is_training"]:
        count = add_up(tf.cast(outer * inner, x.dtype))

        def average(values: tf.Tensor) -> tf.Tensor:
            return add_up(tf.reduce_sum(values, (0, 2)))[:, None] / tf.maximum(count, 1)

        centered = x - average(x)
        centered -= average(centered)  # What rounding the mean lost.
        variance = average(tf.square(centered))
    else:
        centered, variance = x - vector("mean"), vector("variance")
    unit = centered * tf.math.rsqrt(variance + attributes["epsilon"])
    v = tf.reshape(unit * vector("scale") + vector("offset"), shape)
    v.set_shape(inputs["x"].shape)
    return v
