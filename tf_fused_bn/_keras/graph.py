"""One view of a functional model's graph, for Keras 3 and tf_keras."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_fused_bn._keras import IS_LEGACY, Layer, keras

Symbol = Any  # A KerasTensor.

_GRAPH_ATTRIBUTES = (
    "_outputs_struct",
    "_outputs",
    "_nodes",
    "_nodes_by_depth",
    "_operations",
    "_operations_by_depth",
)


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a layer, or of a Keras 3 operation."""

    operation: Any
    args: Any
    kwargs: dict[str, Any]
    inputs: list[Symbol]
    outputs: list[Symbol]


def has_graph(layer: Any) -> bool:
    """Keras 3's Sequential has none of its own: it holds a functional model."""
    if IS_LEGACY:
        return bool(getattr(layer, "_is_graph_network", False))
    return isinstance(layer, keras.Function)


def children(layer: Layer) -> list[Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def descendants(layer: Layer) -> list[Layer]:
    """The layer itself comes first."""
    return list(layer._flatten_layers())


def operations(model: Any) -> list[Any]:
    return list(model.layers if IS_LEGACY else model.operations)


def inner_graph(layer: Layer) -> Any:
    """The model whose graph the layer's stock `call` runs: itself, a Sequential's own, or None."""
    if isinstance(layer, keras.Sequential) and not IS_LEGACY:
        layer = layer._functional
    return layer if has_graph(layer) else None


def _calls(model: Any) -> Iterator[Call]:
    for depth in sorted(model._nodes_by_depth, reverse=True):
        for node in model._nodes_by_depth[depth]:
            if node.is_input:
                continue
            if IS_LEGACY:
                yield Call(
                    node.layer,
                    node.call_args,
                    node.call_kwargs,
                    list(node.keras_inputs),
                    tf.nest.flatten(node.outputs),
                )
            else:
                given = node.arguments
                yield Call(
                    node.operation, given.args, given.kwargs, given.keras_tensors, node.outputs
                )


class Graph:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.calls = list(_calls(model))  # Each after those that it reads.

    def is_output(self, symbol: Symbol) -> bool:
        return any(symbol is output for output in self.model.outputs)

    def readers(self, symbol: Symbol) -> list[Call]:
        return [call for call in self.calls if any(symbol is read for read in call.inputs)]

    def replay(self, copy: Any, emit: Callable[[Call, Callable[[Any], Any]], Any]) -> None:
        """Gives `copy` a new graph on the same inputs.

        emit(call, translate) returns the call's new outputs.
        """
        new = {id(symbol): symbol for symbol in self.model.inputs}
        mapper = tf.nest if IS_LEGACY else keras.tree

        def translate(structure: Any) -> Any:
            return mapper.map_structure(lambda value: new.get(id(value), value), structure)

        extras = []
        for call in self.calls:
            if IS_LEGACY and type(call.operation).__name__ in ("AddLoss", "AddMetric"):
                extras.append(call)
            else:
                outputs = mapper.flatten(emit(call, translate))
                new.update(zip(map(id, call.outputs), outputs, strict=True))

        if not IS_LEGACY:
            function = keras.Function(
                self.model._inputs_struct, translate(self.model._outputs_struct)
            )
            vars(copy).update({name: vars(function)[name] for name in _GRAPH_ATTRIBUTES})
            put_in_order(copy, [])
            return
        copy._init_graph_network(self.model._nested_inputs, translate(self.model._nested_outputs))
        for call in extras:
            layer, value = call.operation, translate(call.inputs[0])
            if type(layer).__name__ == "AddLoss":
                copy.add_loss(value)
            else:
                copy.add_metric(value, aggregation=layer.aggregation, name=layer.metric_name)

    def track_attributes(self, copy: Any, replace: Callable[[Any], Any]) -> None:
        """A new graph makes tf_keras forget the layers and metrics that were set as attributes."""
        if not IS_LEGACY:
            return
        known = {id(call.operation) for call in self.calls}
        known |= set(map(id, copy._self_tracked_trackables))
        for tracked in self.model._self_tracked_trackables:
            if id(tracked) not in known:
                copy._self_tracked_trackables.append(replace(tracked))


def list_layers_of_graph(sequential: Any) -> None:
    """Keras 3's Sequential lists its layers apart from the graph that calls them."""
    if not IS_LEGACY and (inner := inner_graph(sequential)) is not None:
        called = [c.operation for c in _calls(inner) if isinstance(c.operation, Layer)]
        vars(sequential)["_layers"] = [sequential._layers[0], *called]


def put_in_order(model: Any, names: list[str]) -> None:
    """Lists the layers as `names` does, and any others after the layer that they follow now.

    Keras orders them by depth in the graph, which a rewrite can change. `layers[:100]`, `get_weights`
    and weight files all go by that order.
    """
    place = {name: index for index, name in enumerate(names)}
    listed = model._self_tracked_trackables if IS_LEGACY else model._operations
    last, keys = -1, {}
    for operation in listed:
        last = place.get(getattr(operation, "name", ""), last)
        keys[id(operation)] = last
    ordered = sorted(listed, key=lambda operation: keys[id(operation)])
    if IS_LEGACY:
        listed[:] = ordered
        return
    _set_list(model, "_operations", ordered)
    in_graph = {id(layer) for layer in model.layers}
    layers = model.layers + [other for other in model._layers if id(other) not in in_graph]
    if isinstance(model._layers, tf.__internal__.tracking.Trackable):
        _set_list(model, "_layers", layers)
    else:
        model._layers[:] = layers  # Keras' tracker holds this very list.


def _set_list(model: Any, name: str, items: list[Any]) -> None:
    """Checkpoints go by such a list too, and refuse one that was changed in place."""
    tracked = vars(model)[name] = tf.__internal__.tracking.wrap(items)
    model._track_trackable(tracked, name, overwrite=True)
