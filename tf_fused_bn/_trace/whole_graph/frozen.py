"""A frozen norm needs no dscale. So where y tells the activation's slope, it need not keep x."""

from collections.abc import Iterator

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import library, names, operands
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._trace.edits import Edit, Redirect
from tf_fused_bn._trace.whole_graph.traced import Traced

# The op takes only a ReLU's slope from y. Stock takes these from it too, so we use its ops.
_STOCK_GRADIENTS = {
    "relu6": lambda dy, y: tf.raw_ops.Relu6Grad(gradients=dy, features=y),
    "elu": lambda dy, y: tf.raw_ops.EluGrad(gradients=dy, outputs=y),
}


def slope_from_y(traced: Traced) -> Iterator[Edit]:
    for forward in filter(_suits_stock_gradient, traced.ops(names.FORWARD)):
        reserve = operands.outputs(forward)["reserve"]
        ops = [op for op in reserve.consumers() if op.type in (names.BACKWARD, names.GRADIENT_SUMS)]
        if any(operands.outputs(op)["dscale"].consumers() for op in ops):
            continue
        for op in ops:
            yield from _take_activation_out(op, forward)


def _suits_stock_gradient(forward: tf.Operation) -> bool:
    given = operands.attributes(forward)
    ends_in_activation = not (given["add_after_activation"] or given["pool_window"])
    is_frozen_stock = given["replaces_stock"] and not given["is_training"]
    return given["activation"] in _STOCK_GRADIENTS and ends_in_activation and is_frozen_stock


def _take_activation_out(op: tf.Operation, forward: tf.Operation) -> Iterator[Edit]:
    inputs, attributes = operands.inputs(op), operands.attributes(op)
    with _tensorflow.beside(op):
        g = _STOCK_GRADIENTS[attributes["activation"]](inputs["dy"], forward.outputs[0])
        # With no activation, any tensor will do for x and y.
        inputs |= {"dy": g, "x": g, "side_input": []}
        attributes |= {"activation": "none", "has_side_input": False}
        if op.type == names.BACKWARD:
            inputs |= {"y": [g], "parameter_gradients": False}
            found = {"dx": raw_ops.fused_batch_norm_grad_ex(**inputs, **attributes).dx, "dz": g}
        else:
            sums = raw_ops.fused_batch_norm_ex_gradient_sums(**inputs, **attributes)
            found = {"doffset": sums.doffset}
    old = operands.outputs(op)
    for name, new in found.items():
        if old[name].consumers():
            yield Redirect(old[name], new)


def sum_from_y(traced: Traced) -> Iterator[Edit]:
    """For the gradient of a bias before the norm, which follows from doffset."""
    returned = set(map(id, traced.graph.outputs))
    for op in traced.ops(names.GRADIENT_SUMS):
        if op.get_attr("is_training"):
            continue
        inputs, results = operands.inputs(op), operands.outputs(op)
        doffset, forward = results.pop("doffset"), inputs["reserve"].op
        if forward.type != names.FORWARD or not returned.isdisjoint(map(id, op.outputs)):
            continue
        if any(value.consumers() for value in results.values()):
            continue
        attributes = operands.attributes(forward)
        has_side_input = bool(operands.inputs(forward)["side_input"])
        if not library.backward_needs(attributes, has_side_input).y_suffices:
            continue
        with _tensorflow.beside(op):
            # Normalized by these, y keeps its sign, which is all that the slope depends on.
            zeros, ones = tf.zeros_like(inputs["mean"]), tf.ones_like(inputs["mean"])
            inputs |= {"scale": ones, "offset": zeros, "mean": zeros, "variance": ones}
            y = inputs["dy"] if attributes["activation"] == "none" else forward.outputs[0]
            inputs |= {"x": y, "side_input": []}
            attributes |= {"epsilon": 0, "float64_bits": [], "add_after_activation": False}
            sums = raw_ops.fused_batch_norm_ex_gradient_sums(**inputs, **attributes)
        yield Redirect(doffset, sums.doffset)
