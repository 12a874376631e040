"""Rules for tf.vectorized_map, which Jacobians use too."""

from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import names, operands, stand_ins


def _stand_in(op: tf.Operation, are_stacked: list[bool]) -> Any:
    """None where each mapped call has statistics of its own, for which a loop is right."""
    if not stand_ins.has_stand_in(op) or op.inputs[0].shape.rank is None:
        return None
    pairs = zip(operands.input_names(op), are_stacked, strict=True)
    others = {name for name, is_stacked in pairs if is_stacked} - stand_ins.INCOMING.keys()
    # In loops of their own, the gating ops could not hand their gradients over.
    if op.get_attr("is_training") and others and op.type not in names.GATING:
        return None
    return stand_ins.function_for(op, is_reserve_ours=True)


for _op_type in (*stand_ins.OP_TYPES, names.TO_INV_VARIANCE, names.TO_VARIANCE):
    _tensorflow.register_vectorizer(_op_type, _stand_in)
