"""`fuse`."""

import collections
import itertools
import json
import logging
import warnings
from collections.abc import Iterable
from typing import Any

from tf_fused_bn._keras import (
    Functional,
    Layer,
    StockBatchNormalization,
    copies,
    graph,
    operations,
    traps,
)
from tf_fused_bn._keras.graph import Call
from tf_fused_bn._keras.layer import FusedBatchNormalization
from tf_fused_bn._keras.norms import Extras
from tf_fused_bn._rewrite import plan, spellings, twins, unseen
from tf_fused_bn._rewrite.rewriter import Rewriter, Translate, check_model

_LOG = logging.getLogger("tf_fused_bn")
_HAND_EDIT = (
    "To fuse their neighbours too, call tf_fused_bn.enable(), or replace "
    "`relu(self.bn(x) + shortcut)` in that layer with `self.bn([x, shortcut])`, where self.bn is "
    "FusedBatchNormalization(activation='relu')."
)


def fuse(model: Any, keep: Iterable[str] = ()) -> Any:
    """Returns `model` with each BatchNormalization, and the Add and activation after it, fused.

    The result shares its variables, its other layers and its optimizer with `model`, which keeps
    working. Absorbed layers stay as identities. The logger "tf_fused_bn" says what was done.

    Args:
        model: A built tf.keras model.
        keep: Names of layers whose own output must survive, such as a batch norm that is read
            before its activation.

    Example:
        fast = tf_fused_bn.fuse(model, keep=["conv5_block3_3_bn"])
        fast.fit(images, labels)
    """
    check_model(model)
    fusion = Fusion(model, [keep] if isinstance(keep, str) else list(keep or ()))
    fused = fusion.run(model)
    report = fusion.report()
    _LOG.info("%s", report)
    if not fusion.norms:
        warnings.warn(f"Nothing was fused. {report}", stacklevel=2)
    return fused


def _why_left(norm: Layer) -> str:
    if isinstance(norm, FusedBatchNormalization):
        return "it is fused already"
    if type(norm) is not StockBatchNormalization:
        return f"{type(norm).__name__} is a subclass, which may compute anything"
    return "its call was replaced" if norm.built else "it is not built yet"


class Fusion(Rewriter):
    def __init__(self, model: Any, keep: list[str]) -> None:
        self._model = model
        self._plan = plan.Plan(model, keep)
        super().__init__(self._plan.graphs)
        self._layers = graph.descendants(model)
        self.norms = list(filter(plan.is_stock, self._layers))
        self._chain_of = {
            call: chain for chain in self._plan.chains for call in (chain.norm, *chain.absorbed())
        }
        self._chain_of_layer = {id(call.operation): chain for call, chain in self._chain_of.items()}
        self._stand_ins = self._find_stand_ins()
        # Shared layers, whose `input` and `output` stay those of the original graph.
        self._left_behind: list[Any] = []

    def run(self, model: Any) -> Any:
        fused = super().run(model)
        for layer, name in itertools.product(self._left_behind, ("input", "output")):
            message = (
                f"The {name} of {layer.name!r} belongs to the model that was given to fuse(), so a "
                "model built on it runs no fused op, and cannot be joined with the fused one."
            )
            traps.warn_on_reading(layer, name, message, fused)
        return fused

    def _find_stand_ins(self) -> set[int]:
        """Weight files number the layers of each class, so a list must not change class in part."""
        rebuilt_by_code = [
            layer
            for layer in self._layers
            if not (plan.is_stock_container(layer) or unseen.is_keras_own(layer))
            and not (graph.has_graph(layer) and plan.loads_graph_from_config(layer))
        ]
        found = {id(d) for layer in rebuilt_by_code for d in graph.descendants(layer)[1:]}
        found |= {
            id(child)
            for layer in self._layers
            if not unseen.is_keras_own(layer)
            for child in graph.children(layer)
            if id(child) in self._plan.held
        }
        while True:
            mixed = {
                id(child)
                for children in map(graph.children, self._layers)
                if any(
                    isinstance(c, FusedBatchNormalization) or plan.is_stock(c) and id(c) in found
                    for c in children
                )
                for child in filter(plan.is_stock, children)
            }
            if mixed <= found:
                return found
            found |= mixed

    def changes(self, operation: Any) -> bool:
        return plan.is_stock(operation) or id(operation) in self._chain_of_layer

    def make(self, operation: Any) -> Any:
        chain = self._chain_of_layer.get(id(operation))
        if not plan.is_stock(operation):
            assert chain is not None
            return self._make_identity(operation, chain)
        cls = twins.StandIn if id(operation) in self._stand_ins else FusedBatchNormalization
        fused = copies.shell(operation, cls)
        copies.adopt(fused, operation, self.replace)
        spelled = chain.spelled() if chain else None
        fused._set_extras(Extras(*spelled) if spelled else Extras())
        fused.input_spec = None
        copies.share_frozen_state(fused, operation)
        return fused

    def _make_identity(self, operation: Any, chain: plan.Chain) -> Any:
        is_add = chain.add is not None and operation is chain.add.operation
        call = chain.add if is_add else chain.activation
        assert call is not None
        recipe = {"operation": operations.serialize(operation)}
        if operations.has_settings_in_call(operation) and not is_add:
            recipe |= {"args": list(call.args[1:]), "kwargs": dict(call.kwargs)}
        arguments = {
            "original": json.dumps(recipe, default=float),
            "slot": chain.slot if is_add else None,
            "name": operation.name,
        }
        if not spellings.is_operation(operation):
            return twins.Absorbed(
                **arguments, dtype=operation.dtype_policy, trainable=operation.trainable
            )
        return twins.AbsorbedOperation(**arguments, **operations.OPERATION_ARGUMENTS)

    def emit(self, call: Call, translate: Translate) -> Any:
        chain = self._chain_of.get(call)
        if not chain:
            outputs = self.call_again(call, translate)
            if outputs is not call.outputs and self.replace(call.operation) is call.operation:
                self._left_behind.append(call.operation)
            return outputs
        if call is chain.activation:
            return self.replace(call.operation)(translate(call.inputs[0]))
        if not chain.add:
            return self.call_again(call, translate)
        if call is chain.norm:
            return None  # The side input may not exist yet.
        kwargs = dict(chain.norm.kwargs)
        x, *args = chain.norm.args or [kwargs.pop("inputs")]
        inputs = translate([x, call.inputs[1 - chain.slot]])
        if not plan.has_explicit_mask(chain.norm):
            kwargs.pop("mask", None)  # Keras passes it again, with the side input's.
        y = self.replace(chain.norm.operation)(inputs, *translate(args), **translate(kwargs))
        return self.replace(call.operation)(y)

    def copy_container(self, layer: Layer) -> Layer:
        copy = copies.shell(layer, twins.OrderedFunctional if type(layer) is Functional else None)
        if isinstance(copy, copies.SharesFrozenState):
            copies.share_frozen_state(copy, layer)
        return copy

    def finish_graph(self, copy: Any, original: Any) -> None:
        if not plan.loads_graph_from_config(original):
            return twins.put_in_order(copy, [o.name for o in graph.operations(original)])
        if any(a is not b for a, b in zip(copy.weights, original.weights, strict=False)):
            raise ValueError(
                f"Fusing {original.name!r} would reorder its weights, which "
                f"{type(original).__name__} "
                "cannot restore when it is loaded. Fuse a plain keras.Model of the same inputs and "
                "outputs, and build the subclass around that."
            )

    def report(self) -> str:
        others = [
            layer
            for layer in self._layers
            if isinstance(layer, StockBatchNormalization) and not plan.is_stock(layer)
        ]
        kinds: collections.Counter[str] = collections.Counter()
        for norm in self.norms:
            chain = self._chain_of_layer.get(id(norm))
            spelled = chain and chain.spelled()
            words = ["BN", "add"] if chain and chain.add else ["BN"]
            kinds[" + ".join([*words, spelled[0]] if spelled else words)] += 1
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        lines = [
            f"Fused {len(self.norms)} of {len(self.norms) + len(others)} batch norms in "
            f"{self._model.name!r}" + (f": {counts}." if counts else ".")
        ]
        for layer in others:
            lines.append(f"Left {layer.name}: {_why_left(layer)}.")
        stops = {(c.norm.operation.name, c.stopped_by) for c in self._plan.chains if c.stopped_by}
        lines += [f"Left a neighbour of {name} apart: {reason}." for name, reason in sorted(stops)]
        if hidden := sum(id(norm) not in self._chain_of_layer for norm in self.norms):
            lines.append(f"{hidden} lie inside custom layers, and were swapped alone. {_HAND_EDIT}")
        apart = [
            layer.name
            for layer in self._layers
            if not layer.trainable
            and self.replace(layer) is not layer
            and graph.children(layer)
            and not isinstance(self.replace(layer), copies.SharesFrozenState)
        ]
        if apart:
            lines.append(
                f"To unfreeze {', '.join(apart[:3])}, set `trainable` on the fused model's copy, "
                "not on the original."
            )
        return "\n".join(lines)
