"""One view of a functional model's graph, for Keras 3 and tf_keras."""

import collections
import dataclasses
import functools
import inspect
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


def producer(value: Any) -> Any:
    """The operation that gave a symbolic tensor. None for an Input, or for a real tensor."""
    history = getattr(value, "_keras_history", None)
    is_input = history is None or isinstance(history[0], keras.layers.InputLayer)
    return None if history is None or is_input else history[0]


def mask_of(symbol: Symbol) -> Any:
    return getattr(symbol, "_keras_mask", None)


def is_latest_call_unread(layer: Layer) -> bool:
    """Whether no layer reads what the layer's last symbolic call gave."""
    if tf.executing_eagerly() or not is_inferring_shapes():
        outputs = tf.nest.flatten(layer._inbound_nodes[-1].output_tensors)
        reads = (tf.nest.flatten(node.input_tensors) for node in layer._outbound_nodes)
        return not any(read is outputs[0] for inputs in reads for read in inputs)
    return False


def is_inferring_shapes() -> bool:
    """Whether Keras runs a `call` on placeholders, as it does for a symbolic call."""
    return "scratch_graph" in getattr(tf.compat.v1.get_default_graph(), "name", "")


def forced_training(call: Call) -> Any:
    """What the call may leave as `training` for all later ones, as Keras 3 lets it. Or None."""
    if IS_LEGACY:
        return None
    if call.kwargs.get("training") is not None:
        return call.kwargs["training"]
    if not isinstance(call.operation, Layer) or not children(call.operation):
        return None
    inner = inner_graph(call.operation)
    if inner is not None and all(forced_training(c) is None for c in _calls(inner)):
        return None
    return call  # Code that we cannot see, or several values: unlike any other.


def state_of(layer: Layer) -> list[Any]:
    """The variables that its calls may change: statistics, and seeds."""
    return list(layer.non_trainable_variables) if layer.trainable or not layer.weights else []


def takes_training(call: Call) -> bool:
    layer = call.operation
    return isinstance(layer, Layer) and (
        "training" in inspect.signature(layer.call).parameters or bool(children(layer))
    )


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
        self._producers = {id(out): call for call in self.calls for out in call.outputs}
        self._readers = collections.defaultdict(list)
        for call in self.calls:
            for symbol in call.inputs:
                self._readers[id(symbol)].append(call)

    def is_output(self, symbol: Symbol) -> bool:
        return any(symbol is output for output in self.model.outputs)

    def readers(self, symbol: Symbol) -> list[Call]:
        return self._readers[id(symbol)]

    @functools.cached_property
    def ancestors(self) -> dict[Call, set[Call]]:
        found: dict[Call, set[Call]] = {}
        for call in self.calls:
            parents = [self._producers[id(s)] for s in call.inputs if id(s) in self._producers]
            found[call] = set(parents).union(*(found[parent] for parent in parents))
        return found

    def are_parallel(self, a: Call, b: Call) -> bool:
        """Whether either may run first."""
        return a is not b and a not in self.ancestors[b] and b not in self.ancestors[a]

    def keeps_order_if_read(self, call: Call, symbol: Symbol) -> bool:
        """Whether Keras would still run all calls in the same order, if `call` read `symbol` too."""
        source = self._producers.get(id(symbol))
        earlier = self.ancestors[call]
        return source is None or (
            source in earlier and not any(self.are_parallel(source, other) for other in earlier)
        )

    def depends_on(self, call: Call, symbol: Symbol) -> bool:
        readers = self.readers(symbol)
        return call in readers or not self.ancestors[call].isdisjoint(readers)

    def replay(self, copy: Any, emit: Callable[[Call, Callable[[Any], Any]], Any]) -> None:
        """Gives `copy` a new graph on the same inputs.

        emit(call, translate) returns the call's new outputs, or None to leave them for later.
        """
        new = {id(symbol): symbol for symbol in self.model.inputs}
        mapper = tf.nest if IS_LEGACY else keras.tree

        def translate(structure: Any) -> Any:
            return mapper.map_structure(lambda value: new.get(id(value), value), structure)

        extras = []
        for call in self.calls:
            if IS_LEGACY and type(call.operation).__name__ in ("AddLoss", "AddMetric"):
                extras.append(call)
            elif (outputs := emit(call, translate)) is not None:
                new.update(zip(map(id, call.outputs), mapper.flatten(outputs), strict=True))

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

    Keras orders them by depth in the graph, which fusing changes. `layers[:100]`, `get_weights`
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
