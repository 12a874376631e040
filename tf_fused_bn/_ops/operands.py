"""An op's tensors and attributes, under the names that its definition gives them."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import library, names

Attributes = dict[str, Any]
Operands = dict[str, Any]  # A tensor each, but a list of none or one where the op takes a list.
Op = Callable[..., Sequence[tf.Tensor]]  # With the forward op's arguments and results.

_SCALARS = ("epsilon", "exponential_avg_factor", "negative_slope")
_IMPLIED = ("T", "U", "num_side_inputs")


@functools.cache
def _shared_attributes() -> list[str]:
    """Those that every batch-norm op has, and that its tensors do not imply."""
    definition = _tensorflow.op_definition(names.FORWARD)
    return [attribute.name for attribute in definition.attr if attribute.name not in _IMPLIED]


def float64_bits(attributes: Attributes, dtype: tf.DType) -> list[int]:
    """Float attributes have only 32 bits, so for float64 this one carries their exact values."""
    if dtype != tf.float64:
        return []
    return list(struct.unpack("3q", struct.pack("3d", *(attributes[name] for name in _SCALARS))))


def attributes(op: tf.Operation) -> Attributes:
    """Only a group norm has "groups" among them."""
    found = {name: op.get_attr(name) for name in _shared_attributes()}
    if "groups" in steps(op):
        found["groups"] = op.get_attr("groups")
    if bits := found["float64_bits"]:
        found.update(zip(_SCALARS, struct.unpack("3d", struct.pack("3q", *bits)), strict=True))
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in found.items()}


def steps(op: tf.Operation) -> list[str]:
    """Only the two private ops have any."""
    is_private = op.type in (names.STEPS, names.STEPS_GRADIENT)
    return list(map(tf.compat.as_str, op.get_attr("steps"))) if is_private else []


def listed(steps: Sequence[str], column: str) -> list[str]:
    """The names in one list of a private op. `column` is a field of library.Step."""
    return [name for step in steps for name in getattr(library.STEPS[step], column)]


def input_attributes(op: tf.Operation) -> Attributes:
    """Those of an activation before the norm, if the op has one."""
    if "input_bias" not in input_names(op) or op.get_attr("input_activation") == b"none":
        return {}
    return {
        "input_activation": op.get_attr("input_activation").decode(),
        "input_negative_slope": op.get_attr("input_negative_slope"),
    }


def _input_counts(op: tf.Operation) -> list[tuple[str, int | None]]:
    """None for a single tensor."""
    fixed = [
        (argument.name, op.get_attr(argument.number_attr) if argument.number_attr else None)
        for argument in _tensorflow.op_definition(op.type).input_arg
        if argument.name != "operands"
    ]
    column = "backward_reads" if op.type == names.STEPS_GRADIENT else "reads"
    return fixed + [(name, None) for name in listed(steps(op), column)]


def inputs(op: tf.Operation) -> Operands:
    return by_input(op, op.inputs)


def by_input(op: tf.Operation, values: Sequence[tf.Tensor]) -> Operands:
    """Names the op's inputs, or others in their place."""
    tensors = iter(values)
    return {
        name: next(tensors) if count is None else [next(tensors) for _ in range(count)]
        for name, count in _input_counts(op)
    }


def output_names(op: tf.Operation) -> list[str]:
    if own := steps(op):
        return listed(own, "backward_gives" if op.type == names.STEPS_GRADIENT else "gives")
    return [argument.name for argument in _tensorflow.op_definition(op.type).output_arg]


def by_output(op: tf.Operation, values: Any) -> Operands:
    """Names the op's outputs, or their gradients."""
    return dict(zip(output_names(op), values, strict=True))


def outputs(op: tf.Operation) -> Operands:
    return by_output(op, op.outputs)


def gives_y(op: tf.Operation) -> bool:
    """Whether it is an op of ours that ends a norm's forward pass."""
    return op.type in names.NORMS and "y" in output_names(op) and "replay" not in steps(op)


def gives_dx(op: tf.Operation) -> bool:
    """Likewise for backward."""
    return op.type in names.GRADIENTS and "dx" in output_names(op)


def is_phase(op: tf.Operation) -> bool:
    """Of synchronized training."""
    is_sums = op.type == names.GRADIENT_SUMS and op.get_attr("is_training")
    return is_sums or op.type in (names.MOMENTS, names.NORMALIZE, names.INPUT_GRADIENT)


def input_names(op: tf.Operation) -> list[str]:
    """One for each of op.inputs."""
    return [name for name, count in _input_counts(op) for _ in range(1 if count is None else count)]


def is_native(op: tf.Operation) -> bool:
    return bool(library.traits(op.get_attr("backend").decode()).is_native)


def absent(dtype: tf.DType) -> tf.Tensor:
    return tf.constant([], dtype)


def is_given(vector: tf.Tensor) -> bool:
    return bool(vector.shape != [0])
