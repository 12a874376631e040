"""An activation on either side of the norm, known by its formula however that is spelled."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import operands
from tf_fused_bn._ops.operands import Op
from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.patterns import fold, formulas, gate
from tf_fused_bn._trace.patterns.formulas import Formulas
from tf_fused_bn._trace.scene import Scene, is_same_shape


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class InputActivation(steps.Step):
    """The op applies it each time that it reads x, after any bias."""

    name: str = "input_activation"

    def around(self, op: Op) -> Op:
        def call(input_bias: tf.Tensor | None = None, **arguments: Any) -> Sequence[tf.Tensor]:
            bias = operands.absent(arguments["mean"].dtype) if input_bias is None else input_bias
            return op(**arguments, input_bias=bias)

        return call


def match(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    if chain.activates or chain.pools:
        return
    value, passed = scene.ahead(chain.result)
    read = Formulas(value)
    ends = [tensor for tensor in read.tensors if tensor.op.type != "Identity"]
    candidates = [found for found in map(read.activation, ends) if found]
    # The longest formula first: a ReLU6 may be part of a hard SiLU.
    for found in reversed(candidates):
        if found.difference:
            yield steps.Refusal(found.result.op, found.difference)
            continue
        arguments = _arguments(found, "") | {"add_after_activation": False}
        yield steps.Step(
            result=found.result, arguments=arguments, **_fields(value, found, read, passed)
        )
    for reader in () if candidates else value.consumers():
        is_unary = len(reader.inputs) == 1 and reader.type in formulas.ELEMENTWISE
        if is_unary and reader.type != "Identity":
            yield steps.Refusal(reader, "it does not compute an activation that the op has")


def before_norm(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    value, passed = scene.behind(chain.x)
    # Without a gradient, TensorFlow and XLA merge it into the layer before.
    if fold.suits_plain_ops(chain, scene) or not scene.may_differentiate(chain.norm):
        return
    for start in _starts(value):
        read = Formulas(start)
        if not (found := read.activation(value)):
            continue
        if reason := found.difference or _why_not_before(chain, found):
            yield steps.Refusal(value.op, reason)
        else:
            arguments = _arguments(found, "input_")
            yield InputActivation(
                x=start, arguments=arguments, **_fields(start, found, read, passed)
            )


def _starts(value: tf.Tensor) -> list[tf.Tensor]:
    """Those that `value` may be a formula of, with the longest formula first."""
    found = [value]
    for tensor in found:
        if tensor.op.type in formulas.READABLE and len(found) <= formulas.MOST_OPS:
            sources = [v for v in tensor.op.inputs if is_same_shape(v, value)]
            found += [v for v in sources if not any(v is known for known in found)]
    starts = [tensor for tensor in found[1:] if tensor.dtype == value.dtype]
    return sorted(starts, key=lambda tensor: _tensorflow.age(tensor.op))


def _why_not_before(chain: Chain, found: formulas.Activation) -> str | None:
    if chain.activates or chain.step(gate.SqueezeExcite):
        return "the op does not take it together with an activation or a gate after the norm"
    slope = found.negative_slope or 0
    if chain.x.dtype == tf.float64 and float(np.float32(slope)) != slope:
        return "its slope has more digits than the op's attribute"
    return chain.why_not_private


def _arguments(found: formulas.Activation, prefix: str) -> dict[str, Any]:
    given = {"activation": found.name, "negative_slope": found.negative_slope}
    return {prefix + name: value for name, value in given.items() if value is not None}


def _fields(
    value: tf.Tensor, found: formulas.Activation, read: Formulas, passed: tuple[tf.Operation, ...]
) -> dict[str, Any]:
    ops, constants = _between(value, found.result, read)
    return {
        "word": found.name,
        "ops": (*passed, *reversed(ops)),
        "constants": tuple(constants),
        "overridden": tuple(filter(formulas.has_true_custom_gradient, ops)),
    }


def _between(
    value: tf.Tensor, result: tf.Tensor, read: Formulas
) -> tuple[list[tf.Operation], list[tf.Tensor]]:
    """The ops that compute `result` from `value`, and the constants that they read."""
    ops, constants, waiting = [], [], [result]
    while waiting:
        tensor = waiting.pop()
        if tensor is value or tensor.op in ops:
            continue
        if read.has(tensor):
            ops.append(tensor.op)
        else:
            constants.append(tensor)
        waiting += tensor.op.inputs
    return ops, constants
