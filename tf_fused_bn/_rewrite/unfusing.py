"""`unfuse`."""

import json
from typing import Any

import tensorflow as tf

from tf_fused_bn._keras import IS_LEGACY, Layer, StockBatchNormalization, keras
from tf_fused_bn._layer import FusedBatchNormalization, main_shape
from tf_fused_bn._rewrite import copies, graph, plan, spellings, twins
from tf_fused_bn._rewrite.graph import Call, Graph
from tf_fused_bn._rewrite.rewriter import Rewriter, Translate, check_model

_IDENTITIES = (twins.Absorbed, twins.AbsorbedOperation)
_FUSED_STATE = ("activation", "negative_slope", "bessel", "backend", "_original")


def unfuse(model: Any) -> Any:
    """Returns `model` in stock layers and ops, for runtimes that lack ours.

    The result shares its variables and its other layers with `model`.
    """
    check_model(model)
    return _Unfusion(model).run(model)


class _Unfusion(Rewriter):
    def __init__(self, model: Any) -> None:
        self._plan = plan.Plan(model, ())
        super().__init__(self._plan.graphs)
        self._graph_of = {call: g for g in self._plan.graphs.values() for call in g.calls}
        self._in_graphs = {id(call.operation) for call in self._graph_of}
        self._names = {layer.name for layer in graph.descendants(model)}
        self._side_inputs: dict[Call, Any] = {}

    def changes(self, operation: Any) -> bool:
        return isinstance(operation, (FusedBatchNormalization, *_IDENTITIES))

    def make(self, operation: Any) -> Any:
        if isinstance(operation, _IDENTITIES):
            deserialize = (
                keras.layers.deserialize if IS_LEGACY else keras.utils.deserialize_keras_object
            )
            return deserialize(json.loads(operation.original)["operation"])
        if type(operation) not in (FusedBatchNormalization, twins.StandIn, twins.PlainOps):
            raise ValueError(
                f"{operation.name!r} is a {type(operation).__name__}, a subclass that may "
                "compute anything: replace it by hand."
            )
        # Unseen code may pass a side input to a layer that was written as a fused one.
        unseen = id(operation) in self._plan.held or id(operation) not in self._in_graphs
        stays_whole = unseen and type(operation) is not twins.StandIn
        plain = copies.shell(operation, twins.PlainOps if stays_whole else StockBatchNormalization)
        copies.adopt(plain, operation, self.replace)
        state = vars(plain)
        state["_trainable"] = operation.trainable
        if not stays_whole:
            for name in _FUSED_STATE:
                state.pop(name, None)
            copies.set_build_shape(plain, main_shape)
        plain.supports_jit = True
        return plain

    def emit(self, call: Call, translate: Translate) -> Any:
        operation = call.operation
        if isinstance(operation, _IDENTITIES):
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
        activated = identity and identity.operation.slot is None
        stages = []
        if sides and identity and not activated:
            self._side_inputs[identity] = sides.pop()
            activated = self._identity_after(g, identity)
        if sides:
            stages.append("add")
        if operation.activation and not activated:
            stages.append(operation.activation)
        return self._expand(call, stages, x, sides, translate(args), translate(kwargs))

    def _expand(
        self, call: Call, stages: list[str], x: Any, sides: list[Any], args: Any, kwargs: Any
    ) -> Any:
        """Calls the batch norm, then new layers for the stages that no identity remembers."""
        fused, norm = call.operation, self.replace(call.operation)
        names = [self._unique(f"{fused.name}_{stage}") for stage in stages]
        if stages and self._graph_of[call].is_output(call.outputs[0]) and norm.name == fused.name:
            # Losses and signatures know an output by the name of its layer.
            vars(norm)["_name" if IS_LEGACY else "name"] = self._unique(f"{fused.name}_bn")
            names[-1] = fused.name
        y = norm(x, *args, **kwargs)
        for stage, name in zip(stages, names, strict=True):
            settings = {"name": name, "dtype": fused.dtype_policy}
            if stage == "add":
                y = keras.layers.Add(**settings)([y, *sides])
            else:
                y = spellings.make_layer(stage, fused.negative_slope, **settings)(y)
        return y

    def _restore(self, call: Call, value: Any) -> Any:
        identity, original = call.operation, self.replace(call.operation)
        if identity.slot is None:
            recipe = json.loads(identity.original)
            return original(value, *recipe.get("args", ()), **recipe.get("kwargs", {}))
        operands = [value, self._side_inputs[call]][:: -1 if identity.slot else 1]
        return original(*operands) if spellings.is_operation(original) else original(operands)

    @staticmethod
    def _identity_after(g: Graph, call: Call) -> Call | None:
        readers = g.readers(call.outputs[0])
        return next((r for r in readers if isinstance(r.operation, _IDENTITIES)), None)

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def copy_container(self, layer: Layer) -> Layer:
        copy = copies.shell(
            layer, twins.Functional if type(layer) is twins.OrderedFunctional else None
        )
        vars(copy)["_trainable"] = layer.trainable
        vars(copy).pop("_original", None)
        return copy
