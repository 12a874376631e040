"""The pass over one graph.

Beside each chain of ops that it matches, it builds their replacement. The old ops stay valid, so a
reader that comes later still gets the stock value, and TensorFlow prunes them otherwise.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._trace import concatenations, frozen, launches, layout, patterns, report
from tf_fused_bn._trace.chain import FORWARD_OPS, Chain, Claims

_ATTRIBUTE = "_tf_fused_bn"  # Of the graph, so that both are freed together.


class Fusion:
    def __init__(self, graph: Any) -> None:
        self._graph, self._claims = graph, Claims()
        self._seen = 0
        self._waiting: list[tf.Operation] = []
        self.chains: list[Chain] = []
        self.watched: set[int] = set()
        self.gradients: list[list[Any]] = []  # From each call of a tape, after a norm in training.
        self.left_stock: dict[str, str] = {}  # Batch norms that do not run our op, and why.

    def protect(self, tensors: Iterable[Any]) -> None:
        self._claims.protected |= {id(tensor): tensor for tensor in tensors}

    def watch(self, tensor: tf.Tensor) -> None:
        self.protect([tensor])
        self.watched.add(id(tensor))

    def is_protected(self, tensors: Iterable[tf.Tensor]) -> bool:
        return any(id(tensor) in self._claims.protected for tensor in tensors)

    def match(self, is_due: Callable[[tf.Operation], bool]) -> None:
        """Decides, once, for each of our ops that is due, and builds its replacement."""
        ops = self._graph.get_operations()
        self._waiting += [op for op in ops[self._seen :] if op.type in FORWARD_OPS]
        self._seen = len(ops)
        chains = [Chain(op, self._claims) for op in self._waiting if is_due(op)]
        matched = {chain.norm for chain in chains}
        self._waiting = [op for op in self._waiting if op not in matched]
        self.chains += chains
        # Of two batch norms that meet in an Add, the later one takes it.
        candidates = [c for c in reversed(chains) if c.inputs["x"].shape.rank is not None]
        for match in patterns.PATTERNS:
            for chain in candidates:
                match(chain)

        ends = {}
        for chain in chains:
            if chain.is_changed:
                chain.build()
                ends[chain] = max(_tensorflow.age(v.op) for v in chain.replacement.values())
        added = self._graph.get_operations()[self._seen :] if ends else []
        self._seen += len(added)
        remaining = added[::-1]
        for chain, end in ends.items():
            while remaining and _tensorflow.age(remaining[-1]) <= end:
                chain.new_ops.append(remaining.pop())

    def close(self) -> None:
        graph = self._graph
        self._claims.returned = set(map(id, graph.outputs))
        self.match(lambda _: True)
        moved = {}
        for chain in self.chains:
            for name, new in chain.replacement.items():
                old = chain.result if name == "y" else chain.results[name]
                _tensorflow.redirect(old, new)
                moved[id(old)] = new
        if not self._claims.returned.isdisjoint(moved):
            graph.outputs[:] = [moved.get(id(value), value) for value in graph.outputs]
            graph.structured_outputs = tf.nest.map_structure(
                lambda value: moved.get(id(value), value), graph.structured_outputs
            )
        report.log(graph.name, self.chains, self.left_stock)


def of(graph: Any) -> Fusion:
    if not hasattr(graph, _ATTRIBUTE):
        setattr(graph, _ATTRIBUTE, Fusion(graph))
    fusion: Fusion = getattr(graph, _ATTRIBUTE)
    return fusion


def discard(graph: Any) -> None:
    if hasattr(graph, _ATTRIBUTE):
        delattr(graph, _ATTRIBUTE)


def close(graph: Any) -> None:
    """For any complete graph. Most have none of our ops."""
    ours = [op for op in graph.get_operations() if op.type in layout.OUR_OPS]
    fusion = of(graph)
    discard(graph)
    if ours:
        with graph.as_default(), _tensorflow.in_xla_context_of(ours[0]):
            fusion.close()
            concatenations.join_again(graph)
            frozen.sum_from_y(graph)
            layout.keep_channels_last(graph)
            for gradients in fusion.gradients:
                launches.gather(graph, gradients)
    elif fusion.left_stock:
        report.log(graph.name, [], fusion.left_stock)
