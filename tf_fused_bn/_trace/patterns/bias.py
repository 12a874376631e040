"""x + bias, then the norm or an activation before it. The sum is never written.

In training the norm cancels the bias, which only moves the running mean. With given statistics it is
taken from their mean. Before an activation, the op adds it each time that it reads x.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops.operands import Op
from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.scene import Scene, is_same_shape


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Bias(steps.Step):
    depth = steps.Depth.BEFORE

    bias: tf.Tensor
    word: str = "bias"

    def around(self, op: Op) -> Op:
        def call(mean: tf.Tensor, **arguments: Any) -> Sequence[tf.Tensor]:
            flat = self.bias if self.bias.shape.rank == 1 else tf.reshape(self.bias, [-1])
            bias = tf.cast(flat, mean.dtype)
            if "input_activation" in arguments:
                return op(mean=mean, input_bias=bias, **arguments)
            if arguments["is_training"]:
                return op(mean=mean, cancelled_bias=bias, **arguments)
            y, _, *rest = op(mean=mean - bias, **arguments)
            return y, mean, *rest

        return call


def match(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    value, passed = scene.behind(chain.x)
    found = split(value.op, chain.channel_axes)
    if found is None or chain.is_grouped or not is_same_shape(found[0], value):
        return
    (x, bias), is_cancelled = found, chain.is_training and not chain.argument("input_activation")
    if chain.is_synchronized:
        yield steps.Refusal(value.op, "the batch norm is synchronized")
    elif not is_cancelled:
        yield Bias(ops=(*passed, value.op), x=x, bias=bias)
    elif not chain.is_native:
        yield steps.Refusal(value.op, "this back end does not take one in training")
    else:
        source, between = in_float32(bias, scene)
        yield Bias(ops=(*between, *passed, value.op), x=x, bias=source, name="bias")


def in_float32(bias: tf.Tensor, scene: Scene) -> tuple[tf.Tensor, tuple[tf.Operation, ...]]:
    """A cancelled bias' gradient is so small that float16 would lose it, so it goes past that."""
    value, passed = bias, []
    while value.op.type in ("Identity", "Reshape", "Squeeze", "ExpandDims"):
        passed.append(value.op)
        value = value.op.inputs[0]
    source, casts = scene.unrounded(value)
    return (source, (*passed, *casts)) if casts else (bias, ())


def split(op: tf.Operation, axes: list[int]) -> tuple[tf.Tensor, tf.Tensor] | None:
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
