"""Trains a user's model for a trial, and leaves no trace of that."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn._keras import IS_LEGACY, graph, keras


def compile_settings(model: Any) -> dict[str, Any]:
    """What the user gave to Keras' own `compile`, or nothing."""
    stored = vars(model).get("_compile_config")
    return dict(stored.config) if stored else {}


def _is_optimizer(thing: Any) -> bool:
    return hasattr(thing, "apply_gradients") and hasattr(thing, "get_config")


def _is_built(optimizer: Any) -> bool:
    return bool(vars(optimizer).get("_built" if IS_LEGACY else "built"))


def for_trial(optimizer: Any) -> Any:
    """One that is built has variables to restore. Any other must stay unbuilt, so it is copied."""
    if not _is_optimizer(optimizer) or _is_built(optimizer):
        return optimizer
    if inner := getattr(optimizer, "inner_optimizer", None):
        return type(optimizer)(for_trial(inner))
    bare, own = optimizer, {}
    if callable(schedule := vars(optimizer).get("_learning_rate")):  # It may have no config.
        bare, own = object.__new__(type(optimizer)), {"learning_rate": schedule}
        vars(bare).update(vars(optimizer), _learning_rate=None)
    return type(optimizer).from_config(bare.get_config() | own)


def compile_copy(copy: Any, settings: dict[str, Any]) -> None:
    """A model with a `compile` of its own, such as a GAN, may have further optimizers."""
    state = vars(copy)
    others = {name: v for name, v in state.items() if name != "optimizer" and _is_optimizer(v)}
    state.update({name: for_trial(optimizer) for name, optimizer in others.items()})
    keras.Model.compile(copy, **settings)


def _leaves(value: Any) -> list[Any]:
    """tf.nest would sort a dict's keys, and some of Keras' cannot be sorted."""
    if not isinstance(value, dict | list | tuple):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _leaves(item)]


def _variables(model: Any) -> list[Any]:
    attributes = _leaves([vars(layer) for layer in graph.descendants(model)])
    optimizers = [value for value in attributes if _is_optimizer(value) and _is_built(value)]
    given = _leaves(compile_settings(model))
    metrics = [value for value in (*attributes, *given) if isinstance(value, keras.metrics.Metric)]
    found = [v for owner in (model, *optimizers, *metrics) for v in owner.variables]
    found += [value for value in attributes if isinstance(value, tf.Variable)]
    return list({id(variable): variable for variable in found}.values())


class Snapshot:
    """The values of all that training changes. They are kept off the GPU."""

    def __init__(self, model: Any) -> None:
        self._values = [(variable, np.array(variable.numpy())) for variable in _variables(model)]

    def restore(self) -> None:
        for variable, value in self._values:
            variable.assign(value)


@contextlib.contextmanager
def repeatable_dropout(model: Any) -> Iterator[None]:
    """Keras 3 draws from variables, which a snapshot has. tf_keras does not, so there it pauses."""
    layers = graph.descendants(model) if IS_LEGACY else []
    rates = [(layer, layer.rate) for layer in layers if isinstance(layer, keras.layers.Dropout)]
    try:
        for layer, _ in rates:
            layer.rate = 0
        yield
    finally:
        for layer, rate in rates:
            layer.rate = rate
