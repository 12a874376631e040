"""`unfuse`. It copies just the containers that hold a layer of ours."""

import json
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn._keras import (
    Functional,
    Layer,
    StockBatchNormalization,
    copies,
    graph,
    keras,
    operations,
)
from tf_fused_bn._keras.graph import Call, Graph
from tf_fused_bn._keras.layer import EXTRAS, FusedBatchNormalization, main_shape
from tf_fused_bn._rewrite import twins, unseen
from tf_fused_bn._rewrite.fusing import Fused, check_model

Translate = Callable[[Any], Any]

_ABSORBED = (twins.Absorbed, twins.AbsorbedOperation)
_OURS = (FusedBatchNormalization, *_ABSORBED)


def unfuse(model: Any) -> Any:
    """Returns `model` in stock layers and ops.

    The result shares its variables and its other layers with `model`.

    Args:
        model: A built tf.keras model that came from `fuse`, or holds `FusedBatchNormalization`.

    Example:
        tf_fused_bn.unfuse(model).save("stock.keras")
    """
    check_model(model)
    _warn_of_functions(model)
    unfusion = _Unfusion(model)
    with copies.scope_of(model):
        return unfusion.replace(model) if isinstance(model, _OURS) else unfusion.copy(model)


def _holds_ours(layer: Any) -> bool:
    is_layer = isinstance(layer, Layer)
    return is_layer and any(isinstance(d, (*_OURS, Fused)) for d in graph.descendants(layer))


def _warn_of_functions(model: Any) -> None:
    for holder in graph.descendants(model):
        reached = (d for r in unseen.layers_behind_functions(holder) for d in graph.descendants(r))
        if any(isinstance(layer, _OURS) for layer in reached):
            warnings.warn(
                f"{holder.name!r} holds a function, such as a lambda, that refers to layers of the "
                "original, so those that it calls stay ours. Keras' `export` needs no unfuse().",
                stacklevel=3,
            )


def _absorbed_after(g: Graph, call: Call) -> list[Any]:
    for reader in g.readers(call.outputs[0]):
        if isinstance(reader.operation, _ABSORBED):
            return [reader.operation, *_absorbed_after(g, reader)]
    return []


class _Unfusion:
    def __init__(self, model: Any) -> None:
        layers = graph.descendants(model)
        models = {id(m): m for m in map(graph.inner_graph, layers) if m is not None}
        self._graphs = {key: Graph(inner) for key, inner in models.items()}
        self._graph_of = {call: g for g in self._graphs.values() for call in g.calls}
        in_graphs = {id(call.operation) for call in self._graph_of}
        # Unseen code may pass these a side input.
        self._unseen = unseen.held_layers(layers) | set(map(id, layers)) - in_graphs
        self._names = {layer.name for layer in layers}
        self._replacements: dict[int, Any] = {}

    def replace(self, operation: Any) -> Any:
        key = id(operation)
        if key not in self._replacements:
            if isinstance(operation, FusedBatchNormalization):
                self._replacements[key] = self._stock_norm(operation)
            elif isinstance(operation, _ABSORBED):
                config = json.loads(operation.original)["operation"]
                self._replacements[key] = operations.deserialize(config)
            else:
                return self.copy(operation) if _holds_ours(operation) else operation
        return self._replacements[key]

    def copy(self, layer: Layer) -> Any:
        cls = Functional if layer.__class__ is twins.OrderedFunctional else None
        copy = self._replacements[id(layer)] = copies.shell(layer, cls)
        copies.adopt(copy, layer, self.replace)
        if id(layer) in self._graphs and any(map(_holds_ours, graph.children(layer))):
            self._graphs[id(layer)].replay(copy, self._emit)
            self._graphs[id(layer)].track_attributes(copy, self.replace)
        elif isinstance(layer, keras.Sequential):
            graph.list_layers_of_graph(copy)
        return copy

    def _stock_norm(self, fused: Any) -> Layer:
        if type(fused) not in (FusedBatchNormalization, twins.StandIn, twins.PlainOps):
            raise ValueError(
                f"{fused.name!r} is a {type(fused).__name__}, a subclass that may compute anything: "
                "replace it by hand."
            )
        if not fused.built:
            raise ValueError(
                f"{fused.name!r} is not built, so it has no variables to share: call the model in "
                "a way that reaches it first."
            )
        # An activity regularizer reads the layer's final result.
        stays_whole = id(fused) in self._unseen or fused.activity_regularizer is not None
        stays_whole &= type(fused) is not twins.StandIn
        plain = copies.shell(fused, twins.PlainOps if stays_whole else StockBatchNormalization)
        copies.adopt(plain, fused, self.replace)
        if not stays_whole:
            for name in EXTRAS:
                vars(plain).pop(name, None)
            copies.set_build_shape(plain, main_shape)
        plain.supports_jit = True
        return plain

    def _emit(self, call: Call, translate: Translate) -> Any:
        """As Graph.replay takes it."""
        old = call.operation
        if isinstance(old, _ABSORBED):  # It has been called with its norm.
            return translate(call.inputs[0])
        new = self.replace(old)
        if isinstance(old, FusedBatchNormalization) and not isinstance(new, twins.PlainOps):
            return self._in_three_layers(call, translate)
        if new is old and all(translate(symbol) is symbol for symbol in call.inputs):
            return call.outputs  # So that the layer's `output` is of both graphs.
        return new(*translate(call.args), **translate(call.kwargs))

    def _in_three_layers(self, call: Call, translate: Translate) -> Any:
        fused, kwargs = call.operation, dict(call.kwargs)
        inputs, *args = call.args or [kwargs.pop("inputs")]
        x, *sides = tf.nest.flatten(translate(inputs))
        if isinstance(kwargs.get("mask"), (list, tuple)):
            kwargs["mask"] = kwargs["mask"][0]
        stages = ["add"] if sides else []
        if fused.activation:
            stages.insert(0 if fused.add_after_activation else len(stages), fused.activation)
        g, norm = self._graph_of[call], self.replace(fused)
        absorbed = {layer.slot is not None: layer for layer in _absorbed_after(g, call)}
        names = [self._unique(f"{fused.name}_{stage}") for stage in stages]
        if stages and not absorbed and g.is_output(call.outputs[0]) and norm.name == fused.name:
            # Losses and signatures know an output by the name of its layer.
            copies.rename(norm, self._unique(f"{fused.name}_bn"))
            names[-1] = fused.name
        y = norm(x, *translate(args), **translate(kwargs))
        for stage, name in zip(stages, names, strict=True):
            settings = {"name": name, "dtype": fused.dtype_policy}
            if mark := absorbed.get(stage == "add"):
                y = self._as_before_fuse(mark, y, sides)
            elif stage == "add":
                y = keras.layers.Add(**settings)([y, *sides])
            else:
                y = operations.activation_layer(stage, fused.negative_slope, **settings)(y)
        return y

    def _as_before_fuse(self, absorbed: Any, y: Any, sides: list[Any]) -> Any:
        """In the same graph, Keras lists the weights in the same order."""
        original, recipe = self.replace(absorbed), json.loads(absorbed.original)
        if absorbed.slot is None:
            return original(y, *recipe.get("args", ()), **recipe.get("kwargs", {}))
        operands = [*sides, y] if absorbed.slot else [y, *sides]
        return original(operands) if isinstance(absorbed, twins.Absorbed) else original(*operands)

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name
