"""The ops that a graph runs, in order, and which of forward's values its backward reads."""

import collections
import heapq

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import names, operands
from tf_fused_bn._trace.whole_graph.traced import Traced, ancestors

_READ_SHAPE_ONLY = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_GIVE_PARAMETERS = ("Const", "ReadVariableOp")


def source(value: tf.Tensor) -> tf.Tensor:
    """The tensor whose memory it is."""
    while value.op.type in ("Identity", "IdentityN") and not _tensorflow.has_own_gradient(value.op):
        value = value.op.inputs[value.value_index]
    return value


def _in_order(roots: list[tf.Operation]) -> list[tf.Operation]:
    """Each after its predecessors, and otherwise in the order in which they were traced."""
    unmet, followers = ancestors(roots), collections.defaultdict(list)
    for op, earlier in unmet.items():
        for predecessor in earlier:
            followers[predecessor].append(op)
    ready = sorted((_tensorflow.age(op), op) for op in unmet if not unmet[op])
    order = []
    while ready:
        order.append(op := heapq.heappop(ready)[1])
        for follower in followers[op]:
            unmet[follower].remove(op)
            if not unmet[follower]:
                heapq.heappush(ready, (_tensorflow.age(follower), follower))
    return order


class Flow:
    """*Data* are the float tensors of rank 2 or more that follow from the batch.

    Attributes:
        order: The ops that run.
        backward: Those of them that wait for a gradient.
        readers: For the id of each of forward's data that they read, those that read it.
        kept: Those data by id, in forward's order.
    """

    def __init__(self, traced: Traced) -> None:
        graph, self.target = traced.graph, traced.target
        stateful = [op for op in graph.get_operations() if op.op_def.is_stateful]
        self.order = _in_order([*(value.op for value in graph.outputs), *stateful])
        self.backward: set[tf.Operation] = set()
        self.readers: dict[int, list[tf.Operation]] = collections.defaultdict(list)
        self._parameters: set[tf.Operation] = set()
        # The batch may itself be a variable or a constant. A norm's input follows from it for sure.
        self._from_batch = {op.inputs[0].op for op in self.order if operands.gives_y(op)}
        for op in self.order:
            self._classify(op, op in traced.backward)
        values = (value for op in self.order for value in op.outputs)
        self.kept = {id(value): value for value in values if id(value) in self.readers}

    def _classify(self, op: tf.Operation, is_from_tape: bool) -> None:
        if op.type in _READ_SHAPE_ONLY:
            return
        floats = [value for value in op.inputs if value.dtype.is_floating]
        # A tape's first gradient is a constant. Its ops on forward's values alone may run early.
        is_first = is_from_tape and not any(map(self.is_data, floats))
        if any(value.op in self.backward for value in floats) or (is_first and self._spreads(op)):
            self.backward.add(op)
            for value in filter(self.is_forward_data, map(source, op.inputs)):
                self.readers[id(value)].append(op)
        elif op.type in _GIVE_PARAMETERS or (floats and {v.op for v in floats} <= self._parameters):
            self._parameters |= {op} - self._from_batch

    @staticmethod
    def _spreads(op: tf.Operation) -> bool:
        return (
            op.type in ("Const", "Fill", "Tile", "BroadcastTo") and op.outputs[0].dtype.is_floating
        )

    def is_data(self, value: tf.Tensor) -> bool:
        is_large = value.dtype.is_floating and (value.shape.rank or 0) >= 2
        is_x_again = (
            value.op.type == names.STEPS and operands.outputs(value.op).get("x_again") is value
        )
        return is_large and not is_x_again and value.op not in self._parameters

    def is_forward_data(self, value: tf.Tensor) -> bool:
        return self.is_data(value) and value.op not in self.backward

    def arriving_gradient(self, op: tf.Operation) -> tf.Tensor | None:
        """The largest that a backward op reads."""
        gradients = [v for v in op.inputs if v.op in self.backward and self.is_data(v)]
        return max(gradients, key=self.target.sample_bytes, default=None)
