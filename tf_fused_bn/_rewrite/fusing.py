"""`fuse`: a copy of a model whose calls are traced as under `enable`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from tf_fused_bn._keras import Layer, copies, graph, keras, require_tensorflow
from tf_fused_bn._ops import tracing
from tf_fused_bn._rewrite import twins
from tf_fused_bn._trace import switch

_KEPT = "_kept_layers"
_TRACED_METHODS = ("__call__", "call", "train_step", "test_step", "predict_step")


def fuse(model: Any, keep: Iterable[str] = ()) -> Any:
    """Returns a copy of `model` that runs as under `enable()`. No other model is affected.

    The copy shares its layers, variables and optimizer with `model`, and saves as a stock model.

    Args:
        model: A built tf.keras model.
        keep: Names of layers to leave stock, with all that is inside them.

    Example:
        fast = tf_fused_bn.fuse(model, keep=["conv1_bn"])
        fast.fit(images, labels)
    """
    check_model(model)
    names, layers = {keep} if isinstance(keep, str) else set(keep or ()), graph.descendants(model)
    if unknown := names - {layer.name for layer in layers}:
        raise ValueError(
            f"keep has {sorted(unknown, key=str)}, but {model.name!r} has no such layer: give names "
            "that its summary shows."
        )
    kept = [inner for layer in layers if layer.name in names for inner in graph.descendants(layer)]
    with copies.scope_of(model):
        fast = copies.shell(model, _fused_class(model.__class__))
        copies.share_frozen_state(fast, model)
        copies.adopt(fast, model, lambda layer: layer)
    vars(fast)[_KEPT] = tracing.Scope(model.name not in names, frozenset(map(id, kept)))
    switch.hold_for(fast, keeps_layers=bool(kept))
    return fast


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


class Fused(copies.SharesFrozenState):
    """What `fuse` returns."""

    def __reduce__(self) -> Any:
        return copies.shell(self).__reduce__()


@functools.cache
def _fused_class(cls: type) -> type:
    """Keras writes a model's files by its `__class__`, so they name the original's."""
    members: dict[str, Any] = {"__module__": cls.__module__, "__class__": property(lambda _: cls)}
    members |= {name: _in_scope(cls, name) for name in _TRACED_METHODS if hasattr(cls, name)}
    if issubclass(cls, keras.Model):
        members["load_weights"] = twins.load_weights
    return type(cls.__name__, (Fused, cls), members)


def _in_scope(cls: type, name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer, own = tracing.SCOPE.get() or tracing.Scope(True), vars(self)[_KEPT]
        fuses = own.fuses and outer.fuses and id(self) not in outer.kept
        with tracing.setting(tracing.SCOPE, tracing.Scope(fuses, own.kept | outer.kept)):
            return getattr(super(Fused, self), name)(*args, **kwargs)

    # Keras reads the arguments of `call`.
    return functools.update_wrapper(method, getattr(cls, name), ("__name__", "__doc__"), ())
