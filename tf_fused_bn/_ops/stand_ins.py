"""Whole ops of ours in stock ops, for exports, for vectorizing, and to differentiate twice."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops import library, names, operands, plain, private
from tf_fused_bn._ops.gradients import source_of
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.operands import Attributes, Operands

_READ_BY_ALL = ("x", "scale", "offset", "mean", "variance", "reserve", "side_input", "y")
# A gradient op's inputs, and the results of forward that they are the gradients of.
INCOMING = {"dy": "y", "dunpooled": "unpooled", "dmeans": "means"}
# Its outputs, and the inputs of forward likewise.
_GIVEN = [name for step in library.STEPS.values() for name in step.backward_gives]
SOURCES = {name: source_of(name) for name in _GIVEN if name.startswith("d")}


def function_for(op: tf.Operation, compute: Callable[[Operands], Operands]) -> Any:
    """A concrete function with the op's inputs and outputs. What is not computed is empty."""

    def batch_norm(*values: tf.Tensor) -> list[tf.Tensor]:
        found = compute(operands.by_input(op, values))
        return [
            tf.cast(found[name], output.dtype) if name in found else _nothing(output)
            for name, output in operands.outputs(op).items()
        ]

    specs = [tf.TensorSpec(value.shape, value.dtype) for value in op.inputs]
    return tf.function(batch_norm, autograph=False).get_concrete_function(*specs)


def outputs(op: tf.Operation, given: Operands, is_reserve_ours: bool) -> Operands:
    """Of any op but a phase. A reserve is ours, or a stand-in's."""
    attributes = operands.attributes(op) | operands.input_attributes(op)
    if op.type in names.GRADIENTS:
        passes = kept_gate(op, given, is_reserve_ours)
        found = gradients(widened(op, given), attributes, passes, tf.identity)
        return {name: found[name] for name in gradient_names(op)}
    if op.type == names.REPLAY:
        return forward(*as_inference(given, attributes))
    return forward(given, attributes, "means" in operands.output_names(op)) | {
        "x_again": given["x"]
    }


def as_inference(given: Operands, attributes: Attributes) -> tuple[Operands, Attributes]:
    """For an op that is given what training saved."""
    inference = attributes | {"is_training": False, "epsilon": 0}
    return given | {"variance": given["variance"] ** -2}, inference


def _nothing(output: tf.Tensor) -> tf.Tensor:
    return tf.zeros(
        [size or 0 for size in output.shape] if output.shape.rank else [0], output.dtype
    )


def pull_back(
    function: Callable[[], Any], sources: Operands, dy: list[tf.Tensor] | None = None
) -> Operands:
    """The function's gradients. A graph needs no tape, and in forward mode none would record."""
    if not tf.executing_eagerly():
        return dict(zip(sources, tf.gradients(function(), [*sources.values()], dy), strict=True))
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        y = function()
    return dict(tape.gradient(y, sources, dy))


def gradient_names(op: tf.Operation) -> list[str]:
    """The outputs of a gradient op that hold gradients."""
    outputs = operands.outputs(op)
    skipped = set() if op.get_attr("has_side_input") else {"dz"}
    if "dx" in outputs and "dscale" in outputs and not op.get_attr("parameter_gradients"):
        skipped |= {"dscale", "doffset", "dcancelled_bias"}
    if "dbias" in outputs and not operands.is_given(outputs["dbias"]):
        skipped.add("dbias")
    return [name for name in outputs if name in SOURCES.keys() - skipped]


def widened(op: tf.Operation, given: Operands) -> Operands:
    """A gradient op's inputs in the dtype of its arithmetic, with no vector absent."""
    real, mean = given["mean"].dtype, given["mean"]
    found = {
        name: tf.identity(tf.cast(value, real))
        for name in (*INCOMING, *SOURCES.values(), "mean", "variance")
        for value in tf.nest.flatten(given.get(name, []))
    }
    if not given["side_input"]:
        found["side_input"] = tf.zeros_like(found["x"])
    if "excite" in operands.steps(op):  # Its result is the same for any gate.
        found["gate"] = tf.ones([tf.shape(found["x"])[0], tf.size(mean)], real)
    vector = mean.shape[1:] if "groups" in operands.steps(op) else tf.shape(mean)
    if not operands.is_given(given["scale"]):
        found["scale"] = tf.ones(vector, real)
    if not operands.is_given(given["offset"]):
        found["offset"] = tf.zeros(vector, real)
    return found


def kept_gate(op: tf.Operation, given: Operands, is_reserve_ours: bool) -> tf.Tensor | None:
    """Where a ReLU passes the gradient on, if the gradient op lacks what came before it."""
    attributes = operands.attributes(op)
    if given["y"] and not attributes["is_training"]:
        return given["y"][0] > 0 if attributes["activation"] == "relu" else None
    if not library.backward_needs(attributes, op.get_attr("has_side_input")).mask:
        return None
    if not is_reserve_ours:
        return tf.reshape(tf.cast(given["reserve"], tf.bool), tf.shape(given["x"]))
    reads = {name: given[name] for name in _READ_BY_ALL}
    reads["dy"] = tf.ones_like(given["x"])
    backward = raw_ops.fused_batch_norm_grad_ex
    if "groups" in attributes:
        backward = functools.partial(private.backward, ["norm", "groups"])
    _, dz, *_ = backward(**reads, **attributes, has_side_input=True, parameter_gradients=False)
    return dz > 0


def gradients(
    inputs: Operands, attributes: Attributes, passes: tf.Tensor | None, add_up: plain.AddUp
) -> Operands:
    """Under the names of SOURCES, for `widened` inputs. Saved statistics are computed again."""

    incoming = [name for name in INCOMING if name in inputs]

    def results() -> list[tf.Tensor]:
        activated = plain.with_input_steps(inputs, attributes)
        side = inputs["side_input"]
        if "groups" in attributes:
            v = plain.normalize_groups(activated, attributes)
        else:
            v = plain.normalize_exactly(activated, attributes, add_up).v
        if passes is not None:
            return [tf.where(passes, v + side, tf.zeros_like(v))]
        found = plain.results(v, inputs | {"side_input": [side]}, attributes, "dmeans" in inputs)
        return [found[INCOMING[name]] for name in incoming]

    sources = {name: inputs[source] for name, source in SOURCES.items() if source in inputs}
    return pull_back(results, sources, [inputs[name] for name in incoming])


def forward(
    given: Operands,
    attributes: Attributes,
    with_means: bool = False,
    batch: plain.Normalized | None = None,
) -> Operands:
    """In training, `batch` may have other replicas' statistics in it."""
    given = plain.with_input_steps(given, attributes)
    x = given["x"]
    statistics = {"running_mean": given["mean"], "running_variance": given["variance"]}
    if not attributes["is_training"] and x.shape.rank:
        v = plain.normalize_as_stock(given, attributes)
        return plain.results(v, given, attributes, with_means) | statistics
    wide = given | {"x": tf.cast(x, given["mean"].dtype)}
    if "groups" in attributes:  # Its other stand-ins read no saved statistics.
        v = tf.cast(plain.normalize_groups(wide, attributes), x.dtype)
        return _with_reserve(plain.results(v, given, attributes), given, attributes)
    batch = batch or plain.normalize_exactly(wide, attributes, tf.identity)
    found = plain.results(tf.cast(batch.v, x.dtype), given, attributes, with_means)
    if not attributes["is_training"]:
        return found | statistics
    inv_variance = tf.math.rsqrt(batch.variance + attributes["epsilon"])
    found |= _running_statistics(given, attributes, batch)
    found |= {"saved_mean": batch.mean, "saved_inv_variance": inv_variance}
    return _with_reserve(found, given, attributes)


def _with_reserve(found: Operands, given: Operands, attributes: Attributes) -> Operands:
    if library.backward_needs(attributes, bool(given["side_input"])).mask:
        return found | {"reserve": tf.reshape(found["y"] > 0, [-1])}
    return found


def _running_statistics(
    given: Operands, attributes: Attributes, batch: plain.Normalized
) -> Operands:
    factor, count = attributes["exponential_avg_factor"], batch.count
    bessel = count / tf.maximum(count - 1, 1) if attributes["bessel"] else 1
    is_usable = tf.math.is_finite(batch.variance) & (count > 0)
    found = {}
    mean = batch.mean + given["cancelled_bias"] if "cancelled_bias" in given else batch.mean
    for name, new in (("mean", mean), ("variance", batch.variance * bessel)):
        old = given[name] if operands.is_given(given[name]) else new * float("nan")
        moved = new if factor == 1 else (1 - factor) * old + factor * new
        found[f"running_{name}"] = tf.stop_gradient(tf.where(is_usable, moved, old))
    return found
