"""The gradients of the gradient ops, by differentiating plain ops twice."""

import tensorflow as tf

from tf_fused_bn._ops import library, operands, plain, replicas
from tf_fused_bn._ops.gradients import Gradients
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.operands import Attributes, Operands

# A gradient op's outputs, and the inputs of forward that they are the gradients of.
_SOURCES = {"dx": "x", "dz": "side_input", "dscale": "scale", "doffset": "offset"}


def _kept_slope(given: Operands, attributes: Attributes) -> tf.Tensor:
    """Where the op lacks what came before the activation, only its mask or its y has the slope."""
    reads = {name: value for name, value in given.items() if name != "replica_sums"}
    reads["dy"] = tf.ones_like(given["dy"])
    return raw_ops.fused_batch_norm_grad_ex(
        **reads, **attributes, has_side_input=True, parameter_gradients=False
    ).dz


@tf.RegisterGradient("FusedBatchNormGradEx")
@tf.RegisterGradient("FusedBatchNormExGradientSums")
@tf.RegisterGradient("FusedBatchNormExInputGradient")
def _second_order(op: tf.Operation, *incoming: tf.Tensor) -> Gradients:
    attributes, given = operands.attributes(op), operands.inputs(op)
    training, has_side_input = attributes["is_training"], op.get_attr("has_side_input")
    is_whole = op.type == "FusedBatchNormGradEx"
    synchronized = training and not is_whole
    if synchronized:
        replicas.require()
    skipped = {"sums"}
    if not has_side_input:
        skipped.add("dz")
    if is_whole and not op.get_attr("parameter_gradients"):
        skipped |= {"dscale", "doffset"}
    weights = operands.by_output(op, incoming)
    weights = {_SOURCES[name]: value for name, value in weights.items() if name not in skipped}

    real = given["mean"].dtype
    names = ["dy", "x", "scale", "offset"]
    if not training:  # Saved statistics are functions of x, and are computed again here.
        names += ["mean", "variance"]
    originals = {name: given[name] for name in names if operands.is_given(given[name])}
    if given["side_input"]:
        originals["side_input"] = given["side_input"][0]
    inputs = {name: tf.identity(tf.cast(value, real)) for name, value in originals.items()}
    inputs.setdefault("side_input", tf.zeros_like(inputs["x"]))
    inputs.setdefault("scale", tf.ones_like(given["mean"]))
    inputs.setdefault("offset", tf.zeros_like(given["mean"]))

    slope = None
    if library.backward_needs(attributes, has_side_input).mask or (given["y"] and not training):
        slope = tf.stop_gradient(tf.cast(_kept_slope(given, attributes), real))

    with tf.GradientTape(watch_accessed_variables=False) as outer:
        outer.watch(inputs)
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(inputs)
            add_up = replicas.add_up if synchronized else tf.identity
            v = plain.normalize_exactly(inputs, attributes, add_up)
            side = inputs["side_input"]
            y = plain.finish(v, [side], attributes) if slope is None else (v + side) * slope
        firsts = inner.gradient(y, [inputs[name] for name in weights], inputs["dy"])
        products = zip(firsts, weights.values(), strict=True)
        total = tf.add_n([tf.reduce_sum(a * tf.cast(b, real)) for a, b in products])
    found = outer.gradient(total, inputs)
    return [
        tf.cast(found[name], originals[name].dtype)
        if name in originals and found[name] is not None
        else None
        for name in operands.input_names(op)
    ]
