"""Rules for tf.vectorized_map, which Jacobians use too."""

from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import names, operands, stand_ins


def _stand_in(op: tf.Operation, are_stacked: list[bool]) -> Any:
    """None where each mapped call has statistics of its own, for which a loop is right."""
    if op.type in names.CONVERSIONS or operands.is_phase(op) or op.inputs[0].shape.rank is None:
        return None
    pairs = zip(operands.input_names(op), are_stacked, strict=True)
    others = {name for name, is_stacked in pairs if is_stacked} - stand_ins.INCOMING.keys()
    # In loops of their own, the gating ops could not hand their gradients over.
    if op.get_attr("is_training") and others and not {"squeeze", "excite"} & {*operands.steps(op)}:
        return None
    return stand_ins.function_for(op, lambda given: stand_ins.outputs(op, given, True))


for _op_type in (*names.BATCH_NORMS, *names.CONVERSIONS):
    _tensorflow.register_vectorizer(_op_type, _stand_in)
