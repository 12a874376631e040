"""What an export holds in the place of each of our ops."""

from collections.abc import Collection

import tensorflow as tf

from tf_fused_bn._ops import names, operands, plain, stand_ins
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.operands import Attributes, Operands

_FORWARD_INPUTS = ("x", "scale", "offset", "mean", "variance", "side_input")


def in_stock_ops(op: tf.Operation, wanted: Collection[str], given: Operands) -> Operands:
    """At least the `wanted` outputs. A reserve or a table is for other such stand-ins to read."""
    if op.type in names.CONVERSIONS:
        return _converted(given)
    attributes = operands.attributes(op)
    if operands.is_phase(op):
        is_backward = op.type in names.GRADIENTS
        return (_backward_phase if is_backward else _forward_phase)(op, given, attributes)
    if _was_tensorflows_op(op, attributes, wanted):
        settings = ("epsilon", "exponential_avg_factor", "is_training")
        y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
            **{name: given[name] for name in _FORWARD_INPUTS[:-1]},
            **{name: attributes[name] for name in settings},
            data_format="NHWC" if attributes["axis"] == [3] else "NCHW",
        )
        if not attributes["is_training"]:  # A GPU leaves its own uninitialized.
            mean, variance = given["mean"], given["variance"]
        y = plain.finish(y, given["side_input"], attributes)
        return {"y": y, "running_mean": mean, "running_variance": variance}
    return stand_ins.outputs(op, given, is_reserve_ours=False)


def in_released_ops(op: tf.Operation, given: Operands) -> Operands:
    """For a private op that the user's own norm became. Its only further step can be a bias."""
    attributes, bias = operands.attributes(op), given.get("cancelled_bias")
    if op.type == names.STEPS:
        inputs = plain.with_input_steps(given, attributes)
        found = raw_ops.fused_batch_norm_ex(**{n: inputs[n] for n in _FORWARD_INPUTS}, **attributes)
        moved = found.running_mean + attributes["exponential_avg_factor"] * tf.stop_gradient(bias)
        # For a bad batch, the op gives a NaN batch mean and leaves the running one alone.
        mean = tf.where(tf.math.is_nan(found.saved_mean), found.running_mean, moved)
        return dict(found._asdict(), running_mean=mean)
    reads = {name: value for name, value in given.items() if value is not bias}
    attributes |= {name: op.get_attr(name) for name in ("has_side_input", "parameter_gradients")}
    found = raw_ops.fused_batch_norm_grad_ex(**reads, **attributes)
    others = [axis for axis in range(given["x"].shape.rank) if axis not in attributes["axis"]]
    total = tf.reduce_sum(tf.cast(found.dx, given["mean"].dtype), others)
    return dict(found._asdict(), dcancelled_bias=total)


def _was_tensorflows_op(op: tf.Operation, attributes: Attributes, wanted: Collection[str]) -> bool:
    """Only that one corrects the running variance. Runtimes have faster code for it."""
    return (
        op.type == names.FORWARD
        and attributes["replaces_stock"]
        and attributes["bessel"]
        and op.inputs[0].shape.rank == 4
        and op.inputs[0].dtype != tf.float64
        and attributes["axis"] in ([1], [3])
        and all(map(operands.is_given, op.inputs[1:5]))
        and set(wanted) <= {"y", "running_mean", "running_variance"}
    )


def _converted(given: Operands) -> Operands:
    if "variance" in given:
        epsilon = tf.cast(given["epsilon"], given["variance"].dtype)
        return {"inv_variance": tf.math.rsqrt(given["variance"] + epsilon)}
    inverse = given["inv_variance"]
    epsilon, size = (tf.cast(given[name], inverse.dtype) for name in ("epsilon", "sample_size"))
    return {"variance": tf.maximum(inverse**-2 - epsilon, 0) * size / tf.maximum(size - 1, 1)}


def _table(count: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.stack([count + tf.zeros_like(first), first, second]), [3, -1])


def _rows(tables: tf.Tensor, like: tf.Tensor) -> list[tf.Tensor]:
    """Three, each with a vector like that for every replica."""
    shape = tf.concat([[-1], tf.shape(like)], 0)
    return [tf.reshape(row, shape) for row in tf.unstack(tf.cast(tables, like.dtype), 3, 1)]


def _forward_phase(op: tf.Operation, given: Operands, attributes: Attributes) -> Operands:
    wide = given | {"x": tf.cast(given["x"], given["mean"].dtype)}
    own = plain.normalize_exactly(wide, attributes, tf.identity)
    if op.type == names.MOMENTS:
        return {"moments": _table(own.count, own.mean, own.variance)}
    counts, means, variances = _rows(given["replica_moments"], own.mean)
    count = tf.reduce_sum(counts, 0)
    shares = counts / tf.maximum(count, 1)
    mean = tf.reduce_sum(shares * means, 0)
    variance = tf.reduce_sum(shares * (variances + tf.square(means - mean)), 0)
    whole = wide | {"mean": mean, "variance": variance}
    v = plain.normalize_exactly(whole, attributes | {"is_training": False}, tf.identity).v
    return stand_ins.forward(given, attributes, batch=plain.Normalized(v, mean, variance, count))


def _backward_phase(op: tf.Operation, given: Operands, attributes: Attributes) -> Operands:
    """The gradients for fixed statistics, and what the batch's statistics add to dx."""
    inputs, fixed = stand_ins.as_inference(stand_ins.widened(op, given), attributes)
    passes = stand_ins.kept_gate(op, given, is_reserve_ours=False)
    found, x = stand_ins.gradients(inputs, fixed, passes, tf.identity), inputs["x"]
    if op.type == names.GRADIENT_SUMS:
        count = tf.cast(tf.size(x, tf.int64), x.dtype) / tf.cast(tf.size(given["mean"]), x.dtype)
        return found | {"sums": _table(count, found["doffset"], found["dscale"])}
    rows = _rows(given["replica_sums"], given["mean"])
    count, doffset, dscale, mean, inverse, scale = (
        plain.along_channels(vector, x, attributes)
        for vector in (
            *(tf.reduce_sum(row, 0) for row in rows),
            *(given["mean"], given["variance"], inputs["scale"]),
        )
    )
    shared = (doffset + (x - mean) * inverse * dscale) / tf.maximum(count, 1)
    results = found | {"dx": found["dx"] - scale * inverse * shared}
    return {name: results[name] for name in stand_ins.gradient_names(op)}
