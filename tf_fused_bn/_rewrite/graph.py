"""One view of a functional model's graph, for Keras 3 and tf_keras.

With copies.py, this is all that relies on Keras' private attributes.
"""

import collections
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

    def depends_on(self, call: Call, symbol: Symbol) -> bool:
        waiting, seen = [call], set()
        while waiting:
            for read in waiting.pop().inputs:
                if read is symbol:
                    return True
                producer = self._producers.get(id(read))
                if producer and producer not in seen:
                    seen.add(producer)
                    waiting.append(producer)
        return False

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
    # Checkpoints go by this list too, and refuse one that was changed in place.
    tracked = vars(model)["_operations"] = tf.__internal__.tracking.wrap(ordered)
    model._track_trackable(tracked, "_operations", overwrite=True)
    in_graph = {id(layer) for layer in model.layers}
    model._layers[:] = model.layers + [o for o in model._layers if id(o) not in in_graph]
