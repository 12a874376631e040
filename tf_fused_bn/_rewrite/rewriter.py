"""What `fuse` and `unfuse` share: copying just the containers that hold a changed layer."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any

from tf_fused_bn._keras import IS_LEGACY, Layer, keras
from tf_fused_bn._rewrite import copies, graph
from tf_fused_bn._rewrite.graph import Call, Graph

Translate = Callable[[Any], Any]


def check_model(model: Any) -> None:
    if not isinstance(model, Layer):
        raise TypeError(f"model is {model!r}: give a tf.keras model.")
    if not model.built:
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
        strategy = getattr(
            model, "_distribution_strategy" if IS_LEGACY else "_distribute_strategy", None
        )
        with strategy.scope() if strategy else contextlib.nullcontext():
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
        return self.replace(call.operation)(*translate(call.args), **translate(call.kwargs))

    def _copy(self, layer: Layer) -> Any:
        copy = self._replacements[id(layer)] = self.copy_container(layer)
        copies.adopt(copy, layer, self.replace)
        if id(layer) in self._graphs:
            self._graphs[id(layer)].replay(copy, self.emit)
            self.finish_graph(copy, layer)
            if IS_LEGACY:
                self._track_attributes(copy, layer)
        elif isinstance(layer, keras.Sequential) and getattr(copy, "_functional", None):
            calls = Graph(copy._functional).calls
            called = [c.operation for c in calls if isinstance(c.operation, Layer)]
            vars(copy)["_layers"] = [copy._layers[0], *called]
        return copy

    def _track_attributes(self, copy: Any, original: Any) -> None:
        """A new graph makes tf_keras forget the layers and metrics that were set as attributes."""
        in_graph = {id(call.operation) for call in self._graphs[id(original)].calls}
        known = in_graph | set(map(id, copy._self_tracked_trackables))
        for tracked in original._self_tracked_trackables:
            if id(tracked) not in known:
                copy._self_tracked_trackables.append(self.replace(tracked))
