"""`unfuse`."""

import json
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
from tf_fused_bn._rewrite import plan, spellings, twins, unseen
from tf_fused_bn._rewrite.rewriter import Rewriter, Translate, check_model


def unfuse(model: Any) -> Any:
    """Returns `model` in stock layers and ops, for runtimes that lack ours.

    The result shares its variables and its other layers with `model`.

    Args:
        model: A built tf.keras model that holds `FusedBatchNormalization` layers.

    Example:
        tf_fused_bn.unfuse(model).export("served/1")
    """
    check_model(model)
    return _Unfusion(model).run(model)


class _Unfusion(Rewriter):
    def __init__(self, model: Any) -> None:
        layers = graph.descendants(model)
        graphs = plan.find_graphs(layers)
        super().__init__(graphs)
        self._held = unseen.held_layers(layers)
        self._graph_of = {call: g for g in graphs.values() for call in g.calls}
        self._in_graphs = {id(call.operation) for call in self._graph_of}
        self._has_identities = {
            id(call.operation)
            for call, g in self._graph_of.items()
            if self._identity_after(g, call)
        }
        self._names = {layer.name for layer in layers}
        # For an absorbed Add: its side input, and the fused layer if its activation is still due.
        self._pending: dict[Call, tuple[Any, Any]] = {}

    def changes(self, operation: Any) -> bool:
        return isinstance(operation, (FusedBatchNormalization, twins.Identity))

    def make(self, operation: Any) -> Any:
        if isinstance(operation, twins.Identity):
            return operations.deserialize(json.loads(operation.original)["operation"])
        if type(operation) not in (FusedBatchNormalization, twins.StandIn, twins.PlainOps):
            raise ValueError(
                f"{operation.name!r} is a {type(operation).__name__}, a subclass that may "
                "compute anything: replace it by hand."
            )
        # Unseen code may pass a side input to a layer that was written as a fused one.
        is_unseen = id(operation) in self._held or id(operation) not in self._in_graphs
        is_bare = type(operation) is twins.StandIn or id(operation) in self._has_identities
        # An activity regularizer reads the layer's final result.
        stays_whole = not is_bare and (is_unseen or operation.activity_regularizer is not None)
        if not operation.built and not is_bare:
            raise ValueError(
                f"{operation.name!r} is not built, so it has no variables to share: call the model "
                "in a way that reaches it first."
            )
        plain = copies.shell(operation, twins.PlainOps if stays_whole else StockBatchNormalization)
        copies.adopt(plain, operation, self.replace)
        if not stays_whole:
            for name in EXTRAS:
                vars(plain).pop(name, None)
            copies.set_build_shape(plain, main_shape)
        plain.supports_jit = True
        return plain

    def emit(self, call: Call, translate: Translate) -> Any:
        operation = call.operation
        if isinstance(operation, twins.Identity):
            return self._restore(call, translate(call.inputs[0]))
        if not self.changes(operation) or isinstance(self.replace(operation), twins.PlainOps):
            return self.call_again(call, translate)

        kwargs = dict(call.kwargs)
        inputs, *args = call.args or [kwargs.pop("inputs")]
        x, *sides = tf.nest.flatten(translate(inputs))
        if isinstance(kwargs.get("mask"), (list, tuple)):
            kwargs["mask"] = kwargs["mask"][0]
        g = self._graph_of[call]
        identity = self._identity_after(g, call)
        stages = ["add"] if sides else []
        if operation.activation:
            stages.insert(
                0 if operation.add_after_activation else len(stages), operation.activation
            )
        if identity and identity.operation.slot is not None:
            # A model may have been cut between the Add and the activation.
            is_cut = operation.activation and not self._identity_after(g, identity)
            self._pending[identity] = sides[0], operation if is_cut else None
            stages = []
        elif identity:
            stages.remove(operation.activation)

        names = [self._unique(f"{operation.name}_{stage}") for stage in stages]
        norm = self.replace(operation)
        if stages and g.is_output(call.outputs[0]) and norm.name == operation.name:
            # Losses and signatures know an output by the name of its layer.
            copies.rename(norm, self._unique(f"{operation.name}_bn"))
            names[-1] = operation.name
        y = norm(x, *translate(args), **translate(kwargs))
        for stage, name in zip(stages, names, strict=True):
            y = self._stage(operation, stage, name)([y, *sides] if stage == "add" else y)
        return y

    @staticmethod
    def _stage(fused: Any, stage: str, name: str) -> Layer:
        """A new layer for an add or an activation that no identity remembers."""
        settings = {"name": name, "dtype": fused.dtype_policy}
        if stage == "add":
            return keras.layers.Add(**settings)
        return operations.activation_layer(stage, fused.negative_slope, **settings)

    def _restore(self, call: Call, value: Any) -> Any:
        identity, original = call.operation, self.replace(call.operation)
        if call not in self._pending:
            if graph.producer(call.inputs[0]) is None:  # The model starts after the fused layer.
                return keras.layers.Identity(name=identity.name, dtype=value.dtype)(value)
            recipe = json.loads(identity.original)
            return original(value, *recipe.get("args", ()), **recipe.get("kwargs", {}))
        side, fused = self._pending[call]
        operands = [side, value] if identity.slot else [value, side]
        if fused is not None:
            copies.rename(original, self._unique(f"{identity.name}_sum"))
        y = original(*operands) if spellings.is_operation(original) else original(operands)
        return y if fused is None else self._stage(fused, fused.activation, identity.name)(y)

    @staticmethod
    def _identity_after(g: Graph, call: Call) -> Call | None:
        readers = g.readers(call.outputs[0])
        return next((r for r in readers if isinstance(r.operation, twins.Identity)), None)

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def copy_container(self, layer: Layer) -> Layer:
        return copies.shell(layer, Functional if type(layer) is twins.OrderedFunctional else None)
