"""An Add broadcasts along unknown dimensions at run time, and the op's side input does not."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import means, names
from tf_fused_bn._ops.operands import Op

# Ops whose first output has the shape of their first input, or at least its batch size.
_KEEP_SHAPE = {
    *("Identity", "Cast", "StopGradient", "BiasAdd", "FusedBatchNormV3", "Neg"),
    *("Relu", "Relu6", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "Softplus", "Erf", "Erfc"),
    *("Selu", "Square", "Exp", "ClipByValue"),
}
_KEEP_BATCH = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool", "AvgPool", "ResizeBilinear"}
_BROADCAST = {"AddV2", "Add", "Sub", "Mul", "RealDiv", "Maximum", "Minimum"}
_MOST_STEPS = 200  # Several residual blocks' worth. It keeps tracing linear.


def _sources(value: tf.Tensor, axis: int) -> list[tf.Tensor]:
    """Earlier tensors such that, if all have one size along `axis`, `value` has it too."""
    op, rank = value.op, value.shape.rank
    if op.type == "IdentityN":
        return [op.inputs[value.value_index]]
    if op.type in _BROADCAST:
        if any(v.shape.rank is None or (axis and v.shape.rank not in (0, rank)) for v in op.inputs):
            return []
        return [v for v in op.inputs if v.shape.rank == rank and v.shape[axis] != 1]
    if op.type in names.NORMS:
        keeps = axis == 0 or not op.get_attr("pool_window")
    elif op.type == "MatMul":
        keeps = axis == 0 and not op.get_attr("transpose_a")
    elif op.type == "BatchMatMulV2":
        keeps = axis == 0 and rank > 2 and op.inputs[1].shape.rank == 2
    elif op.type in ("Reshape", "ExpandDims", "Squeeze", "StridedSlice"):
        keeps = axis == 0 and _keeps_samples(op)
    elif (reduced := means.reduced_axes(op)) is not None:
        keeps = axis not in reduced
    elif op.type == "Pad":
        zeros = tf.get_static_value(op.inputs[1])
        keeps = zeros is not None and not zeros[axis].any()
    else:
        keeps = op.type in _KEEP_SHAPE or (axis == 0 and op.type in _KEEP_BATCH)
    return [op.inputs[0]] if keeps and value.value_index == 0 else []


def _keeps_samples(op: tf.Operation) -> bool:
    """For an op that picks or moves values: whether it keeps all, and as many to a sample."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    if op.type == "StridedSlice":  # As in gate[:, None, None, :].
        masks = [
            op.get_attr(f"{name}_mask") & 1
            for name in ("begin", "end", "new_axis", "shrink_axis", "ellipsis")
        ]
        strides = tf.get_static_value(op.inputs[3])
        return masks == [1, 1, 0, 0, 0] and strides is not None and strides[0] == 1
    size = before[1:].num_elements() if before.rank and after.rank else None
    return bool(size) and size == after[1:].num_elements()


def _have_one_source(tensors: list[tf.Tensor], axis: int) -> bool:
    frontier = {id(tensor): tensor for tensor in tensors}
    for _ in range(_MOST_STEPS):
        if len(frontier) == 1:
            return True
        latest = max(frontier.values(), key=lambda tensor: _tensorflow.age(tensor.op))
        sources = _sources(latest, axis)
        ranks = {source.shape.rank for source in sources}
        if not sources or not all(ranks) or (axis and ranks != {latest.shape.rank}):
            return False
        del frontier[id(latest)]
        frontier |= {id(source): source for source in sources}
    return False


def surely_match(x: tf.Tensor, side: tf.Tensor) -> bool:
    """Whether their shapes are equal in every run."""
    if x.shape.rank is None or x.shape.rank != side.shape.rank:
        return False
    if x.shape.as_list() != side.shape.as_list():
        return False
    unknown = [axis for axis, size in enumerate(x.shape) if size is None]
    if unknown and x.graph is not side.graph:
        return False
    return all(_have_one_source([x, side], axis) for axis in unknown)


def have_one_batch_size(x: tf.Tensor, other: tf.Tensor) -> bool:
    """In every run."""
    return x.shape[0] == other.shape[0] and (
        x.shape[0] is not None or _have_one_source([x, other], 0)
    )


def may_match(x: tf.Tensor, side: tf.Tensor, axes: Sequence[int]) -> bool:
    """Whether their shapes can be equal, and x never broadcasts along its channel axes."""
    if x.shape.rank is None or side.shape.rank is None:
        return False
    channels_stay = all(x.shape[a] not in (None, 1) or side.shape[a] == 1 for a in axes)
    return channels_stay and bool(x.shape.is_compatible_with(side.shape))


def broadcasting(op: Op) -> Op:
    """Makes `op` take tensors that `may_match`. Where they do match, this copies nothing.

    Repeating x changes neither its mean nor its biased variance.
    """

    def call(x: tf.Tensor, side_input: list[tf.Tensor], **arguments: Any) -> list[tf.Tensor]:
        shape = tf.broadcast_dynamic_shape(*(tf.shape(v) for v in (x, *side_input)))
        # An empty side input empties the result, but the statistics still see x.
        filled = tf.maximum(shape, tf.shape(x))
        known = tf.broadcast_static_shape(x.shape, side_input[0].shape)
        whole = tf.broadcast_to(x, filled)
        side = tf.pad(
            tf.broadcast_to(side_input[0], shape), tf.stack([0 * shape, filled - shape], 1)
        )
        whole.set_shape(known)
        side.set_shape(known)
        if (shift := arguments.get("shift")) is not None:
            arguments["shift"] = tf.broadcast_to(shift, [filled[0], shift.shape[1]])
        y, mean, variance, *saved = op(x=whole, side_input=[side], **arguments)
        y = tf.broadcast_to(y, shape)
        y.set_shape(known)
        if arguments["is_training"] and arguments["bessel"]:
            factor = arguments["exponential_avg_factor"]
            batch = variance if factor == 1 else variance - (1 - factor) * arguments["variance"]
            variance += batch * (_bessel(x, variance) / _bessel(whole, variance) - 1)
        return [y, mean, variance, *saved]

    return call


def _bessel(x: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    count = tf.cast(tf.size(x, tf.int64) // tf.size(vector, tf.int64), vector.dtype)
    return tf.maximum(count, 1) / tf.maximum(count - 1, 1)
