"""The pass over one graph that holds our op.

Beside each chain of ops that it matches, it builds their replacement. The old ops stay valid, so a
reader that comes later still gets the stock value, and TensorFlow prunes them otherwise.
"""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops import tracing
from tf_fused_bn._ops.target import Target
from tf_fused_bn._trace import builder, edits, maxima, patterns, proofs, safety, skips
from tf_fused_bn._trace.builder import Replacement
from tf_fused_bn._trace.chain import Chain, label
from tf_fused_bn._trace.scene import Scene
from tf_fused_bn._trace.steps import Refusal

_ATTRIBUTE = "_tf_fused_bn"  # Of the graph, so that both are freed together.


class Fusion:
    """Decides once for each of our ops: when a tape is asked for its gradient, or else at the end.

    Attributes:
        chains: One for each op that has been decided.
        replacements: One for each of those that has any steps.
        taken: The ops of those chains, and of those replacements.
        asked: The ids of the tensors whose gradient a tape has been asked for.
        links: The tapes that take their gradient through each replacement.
        gradients: The results of each call of a tape, after a norm in training.
        backward: The ops that were added during those calls.
    """

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.taken: set[tf.Operation] = set()
        self.chains: list[Chain] = []
        self.replacements: list[Replacement] = []
        self.asked: set[int] = set()
        self.links: set[tuple[Any, Replacement]] = set()
        self.gradients: list[list[Any]] = []
        self.backward: set[tf.Operation] = set()

    @property
    def norms(self) -> list[tf.Operation]:
        return list(map(self.graph.get_operation_by_name, tracing.notes(self.graph).norms))

    @property
    def protected(self) -> frozenset[int]:
        return frozenset(self.asked | tracing.notes(self.graph).watched)

    def match(self, scene: Scene, is_due: Callable[[tf.Operation], bool]) -> None:
        chains = {op: Chain(op) for op in self.norms if op not in self.taken and is_due(op)}
        self.taken.update(chains)
        # Of two batch norms that meet in an Add, the later one takes it.
        candidates = [op for op in reversed(chains) if op.inputs[0].shape.rank is not None]
        skipped = skips.skipped()
        for pattern in (match for name, match in patterns.PATTERNS if name not in skipped):
            for op in list(candidates):
                extended = None
                with safety.net(f"Left {label(op)} unfused"):
                    extended = self._extended(chains[op], pattern, scene)
                chains[op] = extended or Chain(op)
                if extended is None:
                    candidates.remove(op)
        for op, chain in chains.items():
            self.chains.append(Chain(op))
            with safety.net(f"Left {label(op)} unfused"):
                if chain.steps:
                    self.replacements.append(builder.build(chain))
                    self.taken.update(self.replacements[-1].ops)
                self.chains[-1] = chain

    def _extended(self, chain: Chain, pattern: patterns.Pattern, scene: Scene) -> Chain:
        """By the pattern's first offer that is safe, or else by the first reason against one."""
        refusals = []
        for offer in pattern(chain, scene):
            if isinstance(offer, Refusal):
                refusals.append(offer)
            elif self.taken.isdisjoint(offer.ops):
                reason = proofs.why_unsafe(chain.plus(offer), scene)
                if reason is None:
                    self.taken.update(offer.ops)
                    return chain.plus(offer)
                refusals += [Refusal(op, reason) for op in offer.ops[-1:]]
        known = {refusal.neighbour for refusal in chain.refusals}
        return chain.plus(refusals[0]) if refusals and refusals[0].neighbour not in known else chain

    def match_the_rest(self) -> None:
        """What no tape asked for, once the graph is complete."""
        returned = frozenset(map(id, self.graph.outputs))
        self.match(Scene(Target.current(), self.protected, returned=returned), lambda _: True)

    def redirections(self) -> Iterator[edits.Edit]:
        """They point all readers at the replacements."""
        for old, new in self._moves():
            # A pool's gradient also reads the old pool's input.
            spared = [reader for reader in old.consumers() if maxima.pooled_by(reader) is old]
            yield edits.Redirect(old, new, spared)

    def note_for_exports(self) -> None:
        """They go back to the old ops, unless backward needs the new ones."""
        if not self.links:
            notes = tracing.notes(self.graph)
            notes.added = {op.name for new in self.replacements for op in new.ops}
            notes.replaced = {b.name: a.name for a, b in self._moves() if b.op.name in notes.added}

    def _moves(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        return [move for new in self.replacements for move in new.results + new.running_statistics]


def of(graph: Any) -> Fusion | None:
    """None for as long as the graph has none of our ops."""
    if not hasattr(graph, _ATTRIBUTE):
        if not tracing.notes(graph).norms:
            return None
        setattr(graph, _ATTRIBUTE, Fusion(graph))
    fusion: Fusion = getattr(graph, _ATTRIBUTE)
    return fusion


def detach(graph: Any) -> Fusion | None:
    """For a complete graph, which should no longer keep it alive."""
    if fusion := of(graph):
        delattr(graph, _ATTRIBUTE)
    return fusion
