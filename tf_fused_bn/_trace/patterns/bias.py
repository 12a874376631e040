"""x + bias, then the norm: the bias moves into the mean."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import operands
from tf_fused_bn._ops.broadcasting import Op
from tf_fused_bn._trace.chain import Chain


def match(chain: Chain) -> None:
    x, passed = chain.behind(chain.inputs["x"])
    found = _split(x.op, chain.channel_axes)
    if found is None:
        return
    obstacle = "the batch norm is synchronized" if chain.is_synchronized else None
    if chain.take(x.op, [*passed, x.op], obstacle=obstacle):
        chain.inputs["x"], bias = found
        chain.wrappers.append(functools.partial(_with_bias, bias))
        chain.words.insert(0, "bias")


def _split(op: tf.Operation, axes: list[int]) -> tuple[tf.Tensor, tf.Tensor] | None:
    """x and the bias, if the op adds one value to each channel."""
    if op.type not in ("BiasAdd", "AddV2", "Add") or len(axes) != 1:
        return None
    shape, (axis,) = op.outputs[0].shape, axes
    if op.type == "BiasAdd":
        bias_axis = 1 if op.get_attr("data_format") == b"NCHW" else shape.rank - 1
        return (op.inputs[0], op.inputs[1]) if bias_axis == axis else None
    wanted = [shape[axis] if a == axis else 1 for a in range(shape.rank)]
    for x, bias in (op.inputs, op.inputs[::-1]):
        if None in wanted or None in (x.shape.rank, bias.shape.rank):
            return None
        padded = [1] * (shape.rank - bias.shape.rank) + bias.shape.as_list()
        if padded == wanted and x.shape.as_list() == shape.as_list():
            return x, bias
    return None


def _with_bias(bias: tf.Tensor, op: Op) -> Op:
    def call(x: tf.Tensor, mean: tf.Tensor, **arguments: Any) -> Sequence[tf.Tensor]:
        vector = bias if bias.shape.rank == 1 else tf.reshape(bias, [-1])
        shift = tf.cast(vector, mean.dtype)
        if not arguments["is_training"]:
            y, _, variance, *_ = op(x=x, mean=mean - shift, **arguments)
            return y, mean, variance
        # The norm cancels the bias. Through this its gradient is zero, and not None, at no cost.
        x, _ = tf.identity_n([x, bias])
        shift = tf.stop_gradient(shift)
        if _tensorflow.is_under_xla():
            # XLA fuses what follows the op, while what precedes it costs a launch. For a bad batch,
            # the op gives a NaN batch mean and leaves the running one alone.
            y, new_mean, variance, batch_mean, *_ = op(x=x, mean=mean, **arguments)
            moved = new_mean + arguments["exponential_avg_factor"] * shift
            return y, tf.where(tf.math.is_nan(batch_mean), new_mean, moved), variance
        old = mean - shift if operands.is_given(mean) else mean
        y, new_mean, variance, *_ = op(x=x, mean=old, **arguments)
        return y, new_mean + shift, variance

    return call
