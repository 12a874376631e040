"""Calls of the two ops that are private to the pass, with their steps' operands by name."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops import operands
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.operands import Op

_LIKE_X = ("y", "unpooled", "x_again", "dx", "dz")


def forward(steps: Sequence[str], **arguments: Any) -> list[tf.Tensor]:
    lists = operands.listed(steps, "reads"), operands.listed(steps, "gives")
    return _call(raw_ops.fused_batch_norm_ex_steps, steps, *lists, arguments)


def backward(steps: Sequence[str], **arguments: Any) -> list[tf.Tensor]:
    lists = operands.listed(steps, "backward_reads"), operands.listed(steps, "backward_gives")
    return _call(raw_ops.fused_batch_norm_ex_steps_grad, steps, *lists, arguments)


def _call(
    op: Op, steps: Sequence[str], reads: list[str], gives: list[str], arguments: dict[str, Any]
) -> list[tf.Tensor]:
    special = dict.fromkeys(_LIKE_X, arguments["x"].dtype) | {"reserve": tf.uint8}
    dtypes = [special.get(name, arguments["mean"].dtype) for name in gives]
    listed = [arguments.pop(name) for name in reads]
    return list(op(**arguments, steps=list(steps), operands=listed, Tresults=dtypes))
