"""Whole ops of ours in stock ops, for exports, for vectorizing, and to differentiate twice."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops import library, names, operands, plain
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.operands import Attributes, Operands

_PHASES = (names.MOMENTS, names.NORMALIZE, names.INPUT_GRADIENT)
OP_TYPES = tuple(op_type for op_type in names.BATCH_NORMS if op_type not in _PHASES)
# A gradient op's inputs, and the results of forward that they are the gradients of.
INCOMING = {"dy": "y", "dunpooled": "unpooled", "dmeans": "means"}
# Its outputs, and the inputs of forward likewise.
SOURCES = {"dx": "x", "dz": "side_input", "dscale": "scale", "doffset": "offset"}
SOURCES |= {"dbias": "input_bias", "dgate": "gate"}


def has_stand_in(op: tf.Operation) -> bool:
    """The phases of synchronized training have none."""
    is_phase = op.type == names.GRADIENT_SUMS and op.get_attr("is_training")
    return op.type in OP_TYPES and not is_phase


def function_for(op: tf.Operation, is_reserve_ours: bool) -> Any:
    """A concrete function with the op's inputs and outputs. A reserve is ours, or a stand-in's."""

    def batch_norm(*values: tf.Tensor) -> list[tf.Tensor]:
        return _outputs(op, operands.by_input(op, values), is_reserve_ours)

    specs = [tf.TensorSpec(value.shape, value.dtype) for value in op.inputs]
    return tf.function(batch_norm, autograph=False).get_concrete_function(*specs)


def _outputs(op: tf.Operation, given: Operands, is_reserve_ours: bool) -> list[tf.Tensor]:
    attributes = operands.attributes(op) | operands.input_attributes(op)
    if op.type in names.GRADIENTS:
        passes = kept_gate(op, given, is_reserve_ours)
        found = gradients(widened(op, given), attributes, passes, tf.identity)
        found = {name: found[name] for name in gradient_names(op)}
    elif op.type == names.REPLAY:
        saved = given | {"variance": given["variance"] ** -2}
        found = _forward(saved, attributes | {"is_training": False, "epsilon": 0}, False)
    else:
        found = _forward(given, attributes, op.type == names.SQUEEZE) | {"x_again": given["x"]}
    return [
        tf.cast(found[name], output.dtype) if name in found else _nothing(output)
        for name, output in operands.by_output(op, op.outputs).items()
    ]


def _nothing(output: tf.Tensor) -> tf.Tensor:
    return tf.zeros([size or 0 for size in output.shape], output.dtype)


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
    outputs = operands.by_output(op, op.outputs)
    skipped = set() if op.get_attr("has_side_input") else {"dz"}
    if "dx" in outputs and "dscale" in outputs and not op.get_attr("parameter_gradients"):
        skipped |= {"dscale", "doffset"}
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
    if op.type == names.EXCITE_GRADIENT:  # Its result is the same for any gate.
        found["gate"] = tf.ones([tf.shape(found["x"])[0], tf.size(mean)], real)
    if not operands.is_given(given["scale"]):
        found["scale"] = tf.ones_like(mean)
    if not operands.is_given(given["offset"]):
        found["offset"] = tf.zeros_like(mean)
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
    reads = {name: value for name, value in given.items() if name != "replica_sums"}
    reads["dy"] = tf.ones_like(given["x"])
    found = raw_ops.fused_batch_norm_grad_ex(
        **reads, **attributes, has_side_input=True, parameter_gradients=False
    )
    return found.dz > 0


def gradients(
    inputs: Operands, attributes: Attributes, passes: tf.Tensor | None, add_up: plain.AddUp
) -> Operands:
    """Under the names of SOURCES, for `widened` inputs. Saved statistics are computed again."""

    incoming = [name for name in INCOMING if name in inputs]

    def forward() -> list[tf.Tensor]:
        activated = plain.with_input_activated(inputs, attributes)
        v, side = plain.normalize_exactly(activated, attributes, add_up).v, inputs["side_input"]
        if passes is not None:
            return [tf.where(passes, v + side, tf.zeros_like(v))]
        results = plain.results(v, inputs | {"side_input": [side]}, attributes, "dmeans" in inputs)
        return [results[INCOMING[name]] for name in incoming]

    sources = {name: inputs[source] for name, source in SOURCES.items() if source in inputs}
    return pull_back(forward, sources, [inputs[name] for name in incoming])


def _forward(given: Operands, attributes: Attributes, with_means: bool) -> Operands:
    given = plain.with_input_activated(given, attributes)
    x, sides = given["x"], given["side_input"]
    if not attributes["is_training"]:
        found = plain.results(
            plain.normalize_as_stock(given, attributes), given, attributes, with_means
        )
        return found | {"running_mean": given["mean"], "running_variance": given["variance"]}
    wide = given | {"x": tf.cast(x, given["mean"].dtype)}
    batch = plain.normalize_exactly(wide, attributes, tf.identity)
    found = plain.results(tf.cast(batch.v, x.dtype), given, attributes, with_means)
    inv_variance = tf.math.rsqrt(batch.variance + attributes["epsilon"])
    found |= _running_statistics(given, attributes, batch)
    found |= {"saved_mean": batch.mean, "saved_inv_variance": inv_variance}
    if library.backward_needs(attributes, bool(sides)).mask:
        found["reserve"] = tf.reshape(found["y"] > 0, [-1])
    return found


def _running_statistics(
    given: Operands, attributes: Attributes, batch: plain.Normalized
) -> Operands:
    factor, count = attributes["exponential_avg_factor"], batch.count
    bessel = count / tf.maximum(count - 1, 1) if attributes["bessel"] else 1
    is_usable = tf.math.is_finite(batch.variance) & (count > 0)
    found = {}
    for name, new in (("mean", batch.mean), ("variance", batch.variance * bessel)):
        old = given[name] if operands.is_given(given[name]) else new * float("nan")
        moved = new if factor == 1 else (1 - factor) * old + factor * new
        found[f"running_{name}"] = tf.stop_gradient(tf.where(is_usable, moved, old))
    return found
