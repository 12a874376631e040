"""The gradients of the forward ops and of the variance conversions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import library, names, operands, private, replicas
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.operands import Attributes, Operands

Gradients = list[tf.Tensor | None]

# The outputs of a gradient op that are not named as "d" and the input that they belong to.
_SOURCES = {"dz": "side_input", "dbias": "input_bias"}
_VECTORS = {"scale", "offset", "mean", "variance"}


def source_of(gradient: str) -> str:
    return _SOURCES.get(gradient, gradient.removeprefix("d"))


def backward_arguments(op: tf.Operation, dy: tf.Tensor) -> tuple[Operands, Attributes]:
    """What all gradient ops take. What they do not read can be freed after forward."""
    attributes, given = operands.attributes(op), operands.inputs(op)
    results = operands.outputs(op)
    needs = library.backward_needs(attributes, bool(given["side_input"]))
    reads = {name: given[name] for name in ("x", *_VECTORS)}
    reads |= {"dy": tf.convert_to_tensor(dy), "reserve": (given | results)["reserve"]}
    reads["side_input"] = given["side_input"] if needs.side_input else []
    reads["y"] = [results["y"]] if needs.y else []
    if attributes["is_training"] and "saved_mean" in results:  # Or else they were given.
        reads |= {"mean": results["saved_mean"], "variance": results["saved_inv_variance"]}
    # An add that comes last passes dy on, and backward need not know of it.
    adds_last = attributes["add_after_activation"] or attributes["activation"] == "none"
    has_side_input = bool(given["side_input"]) and not adds_last
    return reads, attributes | {"has_side_input": has_side_input, "add_after_activation": False}


def in_order(op: tf.Operation, found: Operands) -> Gradients:
    """One for each of the op's inputs, from those that were found by name."""
    pairs = zip(operands.input_names(op), op.inputs, strict=True)
    absent = {n for n, v in pairs if n in (*_VECTORS, "input_bias") and not operands.is_given(v)}
    return [None if name in absent else found.get(name) for name in operands.input_names(op)]


def _wanted_vectors(op: tf.Operation) -> set[str]:
    dropped = _tensorflow.unwanted_gradients(op)
    return _VECTORS & {name for i, name in enumerate(operands.input_names(op)) if i not in dropped}


def _of_tensors(results: Any, reads: Operands, attributes: Attributes) -> Operands:
    return {
        "x": results[0],
        "side_input": results[1] if attributes["has_side_input"] else reads["dy"],
    }


def _of_vectors(
    op: tf.Operation, dscale: tf.Tensor, doffset: tf.Tensor, reads: Operands, attributes: Attributes
) -> Operands:
    found, wanted = {"scale": dscale, "offset": doffset}, _wanted_vectors(op)
    if not attributes["is_training"] and wanted & {"mean", "variance"}:
        inv_variance = tf.math.rsqrt(reads["variance"] + attributes["epsilon"])
        gain = reads["scale"] * inv_variance if operands.is_given(reads["scale"]) else inv_variance
        found["mean"] = -gain * doffset
        if "variance" in wanted:
            found["variance"] = -0.5 * gain * inv_variance * dscale
    return found


def in_one_op(
    op: tf.Operation, dy: tf.Tensor, backward: Callable[..., Any], further: Sequence[str] = ()
) -> Gradients:
    """`backward` gives dx, dz, dscale, doffset and the `further` gradients."""
    reads, attributes = backward_arguments(op, dy)
    needs_sums = attributes["is_training"] or bool(_wanted_vectors(op))
    results = backward(
        **reads, **attributes, **({} if needs_sums else {"parameter_gradients": False})
    )
    found = _of_tensors(results, reads, attributes)
    if needs_sums:
        found |= _of_vectors(op, results[2], results[3], reads, attributes)
    return in_order(op, found | dict(zip(map(source_of, further), results[4:], strict=True)))


def of_steps(op: tf.Operation, steps: Sequence[str], arrived: Operands) -> Gradients:
    """`arrived` has dy, and what else the steps read that is no input or output of forward."""
    known = operands.inputs(op) | operands.outputs(op) | arrived
    reads = {
        name: tf.convert_to_tensor(known[name]) for name in operands.listed(steps, "backward_reads")
    }
    backward = functools.partial(private.backward, steps, **reads, **operands.input_attributes(op))
    return in_one_op(op, arrived["dy"], backward, operands.listed(steps[1:], "backward_gives"))


def _with_given_statistics(op: tf.Operation, dy: tf.Tensor) -> Gradients:
    """The vectors' gradients have an op of their own, which a graph prunes if none is used."""
    reads, attributes = backward_arguments(op, dy)
    data_reads = reads
    if library.backward_needs(operands.attributes(op), op.get_attr("num_side_inputs")).y_suffices:
        # Any will do for no activation.
        y = reads["dy"] if attributes["activation"] == "none" else op.outputs[0]
        data_reads = reads | {"x": y, "y": [y], "side_input": []}
    results = raw_ops.fused_batch_norm_grad_ex(
        **data_reads, **attributes, parameter_gradients=False
    )
    found = _of_tensors(results, reads, attributes)
    if _wanted_vectors(op):
        if library.traits(attributes["backend"]).is_native:
            sums = raw_ops.fused_batch_norm_ex_gradient_sums(**reads, **attributes)
        else:
            sums = raw_ops.fused_batch_norm_grad_ex(**reads, **attributes)
        found |= _of_vectors(op, sums.dscale, sums.doffset, reads, attributes)
    return in_order(op, found)


@tf.RegisterGradient(names.FORWARD)
def _forward_gradient(op: tf.Operation, dy: tf.Tensor, *_: Any) -> Gradients:
    if op.get_attr("is_training"):
        return in_one_op(op, dy, raw_ops.fused_batch_norm_grad_ex)
    return _with_given_statistics(op, dy)


@tf.RegisterGradient(names.REPLAY)
def _replay_gradient(op: tf.Operation, dy: tf.Tensor) -> Gradients:
    steps = ["norm", "input_activation"] if operands.input_attributes(op) else ["norm"]
    return of_steps(op, steps, {"dy": dy})


@tf.RegisterGradient(names.NORMALIZE)
def _synchronized_gradient(op: tf.Operation, dy: tf.Tensor, *_: Any) -> Gradients:
    replicas.require()
    return in_one_op(op, dy, replicas.backward)


# That gradient covers the moments too.
tf.no_gradient(names.MOMENTS)


@tf.RegisterGradient(names.TO_INV_VARIANCE)
def _to_inv_variance_gradient(op: tf.Operation, incoming: tf.Tensor) -> Gradients:
    gradient = incoming * -0.5 * op.outputs[0] ** 3
    return [gradient, tf.cast(tf.reduce_sum(gradient), tf.float64)]


@tf.RegisterGradient(names.TO_VARIANCE)
def _to_variance_gradient(op: tf.Operation, incoming: tf.Tensor) -> Gradients:
    inv_variance, _, sample_size = op.inputs
    size = tf.cast(sample_size, incoming.dtype)
    unclamped = tf.cast(op.outputs[0] > 0, incoming.dtype)
    incoming *= unclamped * size / tf.maximum(size - 1, 1)
    return [incoming * -2 / inv_variance**3, -tf.cast(tf.reduce_sum(incoming), tf.float64), None]
