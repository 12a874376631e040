"""What `fuse` and `unfuse` share: copying just the containers that hold a changed layer."""

import abc
import warnings
from collections.abc import Callable
from typing import Any

from tf_fused_bn._keras import Layer, copies, graph, keras, require_tensorflow, traps
from tf_fused_bn._keras.graph import Call, Graph
from tf_fused_bn._rewrite import unseen

Translate = Callable[[Any], Any]


def check_model(model: Any) -> None:
    require_tensorflow()
    if not isinstance(model, Layer):
        raise TypeError(f"model is {model!r}: give a tf.keras model.")
    # A model with a train_step and no call, such as a GAN, never counts as built.
    has_weights = any(layer.built and layer.weights for layer in graph.descendants(model))
    if not model.built and not has_weights:
        raise ValueError(
            f"model {model.name!r} is not built, so it has no variables to share: call it on a "
            "batch first, or give it an Input."
        )


class Rewriter(abc.ABC):
    def __init__(self, graphs: dict[int, Graph]) -> None:
        self._graphs = graphs
        self._replacements: dict[int, Any] = {}

    @abc.abstractmethod
    def changes(self, operation: Any) -> bool:
        """Whether this layer or operation itself is replaced."""

    @abc.abstractmethod
    def make(self, operation: Any) -> Any:
        """Its replacement."""

    @abc.abstractmethod
    def emit(self, call: Call, translate: Translate) -> Any:
        """As Graph.replay takes it."""

    @abc.abstractmethod
    def copy_container(self, layer: Layer) -> Layer:
        """Its shell."""

    def finish_graph(self, copy: Any, original: Any) -> None:  # noqa: B027
        """After the copy has its new graph."""

    def run(self, model: Any) -> Any:
        self._warn_of_functions(model)
        with copies.scope_of(model):
            return self.replace(model) if self.changes(model) else self._copy(model)

    def replace(self, operation: Any) -> Any:
        key = id(operation)
        if key not in self._replacements:
            if self.changes(operation):
                self._replacements[key] = self.make(operation)
            elif isinstance(operation, Layer) and any(
                map(self.changes, graph.descendants(operation))
            ):
                self._copy(operation)
            else:
                self._replacements[key] = operation
        return self._replacements[key]

    def call_again(self, call: Call, translate: Translate) -> Any:
        operation = self.replace(call.operation)
        is_same = all(translate(symbol) is symbol for symbol in call.inputs)
        if is_same and operation is call.operation:
            return call.outputs  # So that the layer's `output` is of both graphs.
        return operation(*translate(call.args), **translate(call.kwargs))

    def _copy(self, layer: Layer) -> Any:
        copy = self._replacements[id(layer)] = self.copy_container(layer)
        copies.adopt(copy, layer, self.replace)
        if id(layer) in self._graphs:
            self._graphs[id(layer)].replay(copy, self.emit)
            self.finish_graph(copy, layer)
            self._graphs[id(layer)].track_attributes(copy, self.replace)
        elif isinstance(layer, keras.Sequential):
            graph.list_layers_of_graph(copy)
        return copy

    def _warn_of_functions(self, model: Any) -> None:
        for holder in graph.descendants(model):
            reached = unseen.layers_behind_functions(holder)
            if any(self.changes(inner) for layer in reached for inner in graph.descendants(layer)):
                warnings.warn(
                    f"{holder.name!r} holds a function, such as a lambda, that refers to layers of "
                    f"the original. Batch norms that it calls stay as they were. {traps.WAY_OUT}",
                    stacklevel=4,
                )
