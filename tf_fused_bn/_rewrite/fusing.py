"""`fuse`."""

import collections
import json
import logging
import warnings
from collections.abc import Iterable
from typing import Any

from tf_fused_bn import _activations, _library
from tf_fused_bn._keras import IS_LEGACY, Layer, StockBatchNormalization, keras
from tf_fused_bn._layer import FusedBatchNormalization
from tf_fused_bn._rewrite import copies, graph, plan, spellings, twins
from tf_fused_bn._rewrite.graph import Call
from tf_fused_bn._rewrite.rewriter import Rewriter, Translate, check_model

_LOG = logging.getLogger("tf_fused_bn")
_HAND_EDIT = (
    "To fuse their neighbours too, replace `relu(self.bn(x) + shortcut)` in that layer with "
    "`self.bn([x, shortcut])`, where self.bn is FusedBatchNormalization(activation='relu')."
)


def fuse(model: Any, keep: Iterable[str] = ()) -> Any:
    """Returns `model` with each BatchNormalization, and the Add and activation after it, fused.

    The result shares its variables, its other layers and its optimizer with `model`, which keeps
    working. Absorbed layers stay as identities. The logger "tf_fused_bn" says what was done.

    Args:
        model: A built tf.keras model.
        keep: Names of layers whose own output must survive, such as a batch norm that is read
            before its activation.
    """
    check_model(model)
    fusion = Fusion(model, [keep] if isinstance(keep, str) else list(keep or ()))
    fused = fusion.run(model)
    report = fusion.report()
    _LOG.info("%s", report)
    if not fusion.norms:
        warnings.warn(f"Nothing was fused. {report}", stacklevel=2)
    return fused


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

    def _find_stand_ins(self) -> set[int]:
        """Weight files number the layers of each class, so a list must not change class in part."""
        rebuilt_by_code = [
            layer
            for layer in self._layers
            if not plan.is_stock_container(layer)
            and not (graph.has_graph(layer) and plan.loads_graph_from_config(layer))
        ]
        found = self._plan.held | {
            id(d) for layer in rebuilt_by_code for d in graph.descendants(layer)[1:]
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
        activation, slope = chain and chain.spelled() or (None, _activations.DEFAULT_NEGATIVE_SLOPE)
        vars(fused).update(
            activation=activation,
            negative_slope=slope,
            bessel=None,
            backend="auto",
            _input_spec=None,
        )
        fused.supports_jit = not _library.leaves_gpu_unused()
        twins.share_frozen_state(fused, operation)
        return fused

    def _make_identity(self, operation: Any, chain: plan.Chain) -> Any:
        is_add = chain.add is not None and operation is chain.add.operation
        call = chain.add if is_add else chain.activation
        assert call is not None
        serialize = keras.layers.serialize if IS_LEGACY else keras.utils.serialize_keras_object
        recipe = {"operation": serialize(operation)}
        if IS_LEGACY and spellings.is_operation(operation) and not is_add:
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
        if IS_LEGACY:
            arguments["autocast"] = False
        return twins.AbsorbedOperation(**arguments)

    def emit(self, call: Call, translate: Translate) -> Any:
        chain = self._chain_of.get(call)
        if not chain:
            return self.call_again(call, translate)
        if call is chain.activation:
            return self.replace(call.operation)(translate(call.inputs[0]))
        if not chain.add:
            return self.call_again(call, translate)
        if call is chain.norm:
            return None  # The side input may not exist yet.
        kwargs = dict(chain.norm.kwargs)
        x, *args = chain.norm.args or [kwargs.pop("inputs")]
        if kwargs.get("mask") is getattr(x, "_keras_mask", None):
            kwargs.pop("mask", None)  # Keras passes it again, with the side input's.
        inputs = translate([x, call.inputs[1 - chain.slot]])
        y = self.replace(chain.norm.operation)(inputs, *translate(args), **translate(kwargs))
        return self.replace(call.operation)(y)

    def copy_container(self, layer: Layer) -> Layer:
        copy = copies.shell(
            layer, twins.OrderedFunctional if type(layer) is twins.Functional else None
        )
        if isinstance(copy, twins.SHARES_FROZEN_STATE):
            twins.share_frozen_state(copy, layer)
        return copy

    def finish_graph(self, copy: Any, original: Any) -> None:
        if not plan.loads_graph_from_config(original):
            return graph.put_in_order(copy, [o.name for o in graph.operations(original)])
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
            kinds[
                " + ".join(["BN", *["add"] * bool(chain and chain.add), *(spelled or ())[:1]])
            ] += 1
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        lines = [
            f"Fused {len(self.norms)} of {len(self.norms) + len(others)} batch norms in "
            f"{self._model.name!r}" + (f": {counts}." if counts else ".")
        ]
        for layer in others:
            is_ours = isinstance(layer, FusedBatchNormalization)
            reason = (
                "it is fused already"
                if is_ours
                else f"{type(layer).__name__} is a subclass, which may compute anything"
            )
            lines.append(f"Left {layer.name}: {reason}.")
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
            and not isinstance(self.replace(layer), twins.SHARES_FROZEN_STATE)
        ]
        if apart:
            lines.append(
                f"To unfreeze {', '.join(apart[:3])}, set `trainable` on the fused model's copy, "
                "not on the original."
            )
        return "\n".join(lines)
