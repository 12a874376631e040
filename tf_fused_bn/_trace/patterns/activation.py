"""An activation after the norm or its add, known by its formula however that is spelled."""

import tensorflow as tf

from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.patterns import formulas
from tf_fused_bn._trace.patterns.formulas import Formulas


def match(chain: Chain) -> None:
    if chain.attributes["activation"] != "none" or chain.attributes["pool_window"]:
        return
    value, passed = chain.ahead()
    read = Formulas(value)
    ends = [tensor for tensor in read.tensors if tensor.op.type != "Identity"]
    candidates = [found for found in map(read.activation, ends) if found]
    said = len(chain.left_apart)
    # The longest formula first: a ReLU6 may be part of a hard SiLU.
    for found in reversed(candidates):
        ops, constants = _between(value, found.result, read)
        checked = list(filter(formulas.has_true_custom_gradient, ops))
        obstacle = None
        if found.has_own_slope_at_zero:
            obstacle = f"its slope at 0 is not that of the op's {found.name}"
        if chain.take(found.result.op, [*passed, *ops], found.result, constants, obstacle, checked):
            del chain.left_apart[said:]
            chain.attributes |= {"activation": found.name, "add_after_activation": False}
            if found.negative_slope is not None:
                chain.attributes["negative_slope"] = found.negative_slope
            chain.words.append(found.name)
            return
    del chain.left_apart[said + 1 :]
    if not candidates:
        for reader in value.consumers():
            is_unary = len(reader.inputs) == 1 and reader.type in formulas.ELEMENTWISE
            if is_unary and reader.type != "Identity":
                chain.left_apart.append(
                    (reader, "it does not compute an activation that the op has")
                )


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
