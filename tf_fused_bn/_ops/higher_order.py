"""The gradients of the gradient ops, by differentiating plain ops twice."""

import tensorflow as tf

from tf_fused_bn._ops import names, operands, replicas, stand_ins
from tf_fused_bn._ops.gradients import Gradients


def _second_order(op: tf.Operation, *incoming: tf.Tensor) -> Gradients:
    attributes = operands.attributes(op) | operands.input_attributes(op)
    given, is_synchronized = operands.inputs(op), operands.is_phase(op)
    if is_synchronized:
        replicas.require()
    inputs, weights = stand_ins.widened(op, given), operands.by_output(op, incoming)
    passes = stand_ins.kept_gate(op, given, is_reserve_ours=True)
    add_up = replicas.add_up if is_synchronized else tf.identity

    def weighted_total() -> tf.Tensor:
        firsts = stand_ins.gradients(inputs, attributes, passes, add_up)
        products = [
            firsts[name] * tf.cast(weights[name], firsts[name].dtype)
            for name in stand_ins.gradient_names(op)
        ]
        return tf.add_n(list(map(tf.reduce_sum, products)))

    found = stand_ins.pull_back(weighted_total, inputs)
    return [
        tf.cast(found[name], value.dtype)
        if found.get(name) is not None and operands.is_given(value)
        else None
        for name, value in zip(operands.input_names(op), op.inputs, strict=True)
    ]


for _op_type in names.GRADIENTS:
    tf.RegisterGradient(_op_type)(_second_order)
