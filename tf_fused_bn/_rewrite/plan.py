"""Decides what each batch norm of a model absorbs."""

import collections
import dataclasses
from collections.abc import Collection
from typing import Any

from tf_fused_bn._keras import Functional, Layer, StockBatchNormalization, graph, keras
from tf_fused_bn._keras.graph import Call, Graph
from tf_fused_bn._rewrite import spellings, twins, unseen


@dataclasses.dataclass
class Chain:
    """One call of a batch norm, and the calls after it that it absorbs."""

    norm: Call
    add: Call | None = None
    activation: Call | None = None
    stopped_by: str = ""  # Why a neighbour was left apart.

    @property
    def slot(self) -> int:
        """Which operand of the Add the batch norm is."""
        return int(self.add is not None and self.add.inputs[1] is self.norm.outputs[0])

    def absorbed(self) -> list[Call]:
        return [call for call in (self.add, self.activation) if call]

    def spelled(self) -> spellings.Activation | None:
        return spellings.activation(self.activation) if self.activation else None


def is_stock(layer: Any) -> bool:
    """And built: a copy of any other would make weights of its own."""
    return type(layer) is StockBatchNormalization and layer.built and "call" not in vars(layer)


def has_explicit_mask(norm: Call) -> bool:
    mask = norm.kwargs.get("mask")
    return len(norm.args) > 2 or not (mask is None or mask is graph.mask_of(norm.inputs[0]))


def is_stock_container(layer: Layer) -> bool:
    return type(layer) in (Functional, twins.OrderedFunctional, keras.Sequential)


def loads_graph_from_config(model: Any) -> bool:
    """Whether a subclass is loaded from its graph, in Keras' own order of layers."""
    if is_stock_container(model):
        return False
    try:
        return "input_layers" in model.get_config()
    except (NotImplementedError, TypeError, ValueError):
        return False


def find_graphs(layers: list[Layer]) -> dict[int, Graph]:
    """By the id of the model that has each."""
    models = {id(m): m for m in map(graph.inner_graph, layers) if m is not None}
    return {key: Graph(model) for key, model in models.items()}


class Plan:
    def __init__(self, model: Any, keep: Collection[str]) -> None:
        self._keep = keep
        layers = graph.descendants(model)
        self.graphs = find_graphs(layers)
        self._calls = collections.defaultdict(list)
        for call in (call for g in self.graphs.values() for call in g.calls):
            self._calls[id(call.operation)].append(call)
        self._check_keep(layers)
        self.held = unseen.held_layers(layers)

        self.chains: list[Chain] = []
        for g in self.graphs.values():
            self._find_chains(g)
        while self._drop_conflicts():
            pass

    def _check_keep(self, layers: list[Layer]) -> None:
        known = {layer.name for layer in layers}
        known |= {calls[0].operation.name for calls in self._calls.values()}
        if unknown := sorted(set(self._keep) - known):
            raise ValueError(f"keep has {unknown}, but the model has no layer of that name.")

    def _find_chains(self, g: Graph) -> None:
        norms = [call for call in g.calls if is_stock(call.operation)]
        keeps_order = bool(norms) and not loads_graph_from_config(g.model)
        rivals = unseen.order_matters(g) if norms else ""
        claimed: set[Call] = set()
        # Of two batch norms that meet in an Add, the later one takes it. Each class's layers then
        # keep their order even in a model that is built anew around the fused graph.
        place = {id(operation): i for i, operation in enumerate(graph.operations(g.model))}
        for norm in sorted(norms, key=lambda call: -place[id(call.operation)]):
            chain = Chain(norm)
            self.chains.append(chain)
            following = self._next(g, chain, norm)
            if following and spellings.addends(following) and following not in claimed:
                x = norm.outputs[0]
                side = following.inputs[following.inputs[0] is x]
                if tuple(side.shape) != tuple(x.shape) or side.dtype != x.dtype:
                    chain.stopped_by = f"{following.operation.name} broadcasts or casts"
                elif has_explicit_mask(norm) and graph.mask_of(side) is not None:
                    chain.stopped_by = (
                        f"its mask argument would hide a mask from {following.operation.name}"
                    )
                elif rivals and not g.keeps_order_if_read(norm, side):
                    chain.stopped_by = (
                        f"absorbing {following.operation.name} could reorder the calls of {rivals}"
                    )
                elif not keeps_order and not g.depends_on(norm, side):
                    chain.stopped_by = (
                        f"absorbing {following.operation.name} would reorder the weights"
                    )
                else:
                    claimed.add(following)
                    chain.add = following
                    following = self._next(g, chain, following)
            if following and spellings.activation(following):
                chain.activation = following

    def _next(self, g: Graph, chain: Chain, call: Call) -> Call | None:
        """The addition or activation that reads the call's result, if nothing else needs it."""
        value, norm = call.outputs[0], chain.norm.operation
        readers = g.readers(value)
        reader = next((r for r in readers if spellings.addends(r) or spellings.activation(r)), None)
        if not reader:
            return None
        name, other = call.operation.name, reader.operation
        policy = norm.dtype_policy if spellings.is_operation(other) else other.dtype_policy
        obstacles = {
            f"keep has {name}": name in self._keep,
            f"something else also reads {name}": len(readers) > 1 or g.is_output(value),
            f"{other.name} has another dtype policy": policy.name != norm.dtype_policy.name,
            "an activity regularizer reads a value in between": any(
                getattr(layer, "activity_regularizer", None) for layer in (norm, other)
            ),
            "a custom layer or a subclass may call it on its own": bool(
                {id(norm), id(other)} & self.held
            ),
        }
        chain.stopped_by = next((reason for reason, holds in obstacles.items() if holds), "")
        return None if chain.stopped_by else reader

    def _drop_conflicts(self) -> bool:
        """A shared layer does the same in all its calls. Returns whether anything changed."""
        absorbed = {call for chain in self.chains for call in chain.absorbed()}
        activations = collections.defaultdict(set)
        slots = collections.defaultdict(set)
        for chain in self.chains:
            activations[id(chain.norm.operation)].add(chain.spelled())
            if chain.add:
                slots[id(chain.add.operation)].add(chain.slot)

        def is_used_elsewhere(call: Call) -> bool:
            return not absorbed.issuperset(self._calls[id(call.operation)])

        changed = False
        for chain in self.chains:
            if chain.add and (
                is_used_elsewhere(chain.add) or len(slots[id(chain.add.operation)]) > 1
            ):
                chain.stopped_by = f"{chain.add.operation.name} is shared with other calls"
                chain.add = chain.activation = None
                changed = True
            elif chain.activation and (
                is_used_elsewhere(chain.activation)
                or len(activations[id(chain.norm.operation)]) > 1
            ):
                chain.stopped_by = (
                    f"it or {chain.activation.operation.name} is shared with other calls"
                )
                chain.activation = None
                changed = True
        return changed
