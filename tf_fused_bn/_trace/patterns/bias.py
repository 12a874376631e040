"""x + bias, then the norm or an activation before it."""

from collections.abc import Iterator

import tensorflow as tf

from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.scene import Scene, is_same_shape


def match(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    value, passed = scene.behind(chain.x)
    found = _split(value.op, chain.channel_axes)
    if found is None or not is_same_shape(found[0], value):
        return
    if chain.is_synchronized:
        yield steps.Refusal(value.op, "the batch norm is synchronized")
    else:
        yield steps.Bias(ops=(*passed, value.op), x=found[0], bias=found[1])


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
