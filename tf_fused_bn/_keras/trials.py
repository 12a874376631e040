"""Trains a user's model for a trial, and leaves no trace of that."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn._keras import IS_LEGACY, copies, graph, keras


def compile_settings(model: Any) -> dict[str, Any]:
    """What the user gave to Keras' own `compile`, or nothing."""
    stored = vars(model).get("_compile_config")
    return dict(stored.config) if stored else {}


def _is_optimizer(thing: Any) -> bool:
    return hasattr(thing, "apply_gradients") and hasattr(thing, "get_config")


def _is_built(optimizer: Any) -> bool:
    return bool(vars(optimizer).get("_built" if IS_LEGACY else "built"))


def _like(optimizer: Any) -> Any:
    """A new one with the same settings."""
    if inner := getattr(optimizer, "inner_optimizer", None):
        return type(optimizer)(_like(inner))
    bare, own = optimizer, {}
    if callable(schedule := vars(optimizer).get("_learning_rate")):  # It may have no config.
        bare, own = object.__new__(type(optimizer)), {"learning_rate": schedule}
        vars(bare).update(vars(optimizer), _learning_rate=None)
    return type(optimizer).from_config(bare.get_config() | own)


@contextlib.contextmanager
def with_trial_optimizers(model: Any) -> Iterator[None]:
    """One that is built has variables to restore. Any other must stay unbuilt, so a copy stands in.

    A GAN has several, which may belong to the models inside it.
    """
    held = [
        (vars(layer), name, value)
        for layer in graph.descendants(model)
        for name, value in vars(layer).items()
        if not name.startswith("_self_") and any(map(_is_optimizer, _leaves(value)))
    ]
    optimizers = filter(_is_optimizer, _leaves([value for *_, value in held]))
    with copies.scope_of(model):
        swapped = {id(one): _like(one) for one in optimizers if not _is_built(one)}
    try:
        for state, name, value in held:
            state[name] = tf.nest.map_structure(lambda one: swapped.get(id(one), one), value)
        yield
    finally:
        for state, name, value in held:
            state[name] = value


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
