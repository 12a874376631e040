"""What each whole-graph step gets, and which ops wait for which."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops.target import Target


@dataclasses.dataclass(frozen=True)
class Traced:
    graph: Any
    target: Target
    gradients: list[list[Any]]  # The results of each call of a tape, after a norm in training.
    backward: set[tf.Operation]  # The ops that tapes added for their gradients.
    recomputes: bool  # As `enable` was asked.

    def ops(self, *types: str) -> list[tf.Operation]:
        return [op for op in self.graph.get_operations() if op.type in types]


def predecessors(op: tf.Operation) -> set[tf.Operation]:
    return {*(value.op for value in op.inputs), *op.control_inputs}


def ancestors(ops: list[tf.Operation]) -> dict[tf.Operation, set[tf.Operation]]:
    """The ops and all that they wait for, each with its predecessors."""
    found, waiting = {}, list(ops)
    while waiting:
        if (op := waiting.pop()) not in found:
            found[op] = predecessors(op)
            waiting += found[op]
    return found
