"""A replica's training step as two programs: up to the gradients, and the update.

Keras' optimizers clip each replica's gradients, and then add them up. The first program ends there.
The second is the optimizer's own code on this replica's variables, traced as if it were alone. Loss
scaling so sees the sum, and every replica skips a step in which any one overflows. A lone replica has
nothing to add up, so it runs both as one program.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._keras import graph
from tf_fused_bn._keras.replicas import programs
from tf_fused_bn._keras.replicas.programs import NotCompilable
from tf_fused_bn._ops import replicas

Pieces = dict[str, tf.Tensor]  # For each dtype, all gradients in one vector.


@contextlib.contextmanager
def _swapped(thing: Any, name: str, value: Any) -> Iterator[None]:
    """Past Keras' tracking. Replicas take turns only at an exchange, and none happens meanwhile."""
    state, earlier = vars(thing), vars(thing).get(name)
    state[name] = value
    try:
        yield
    finally:
        state.pop(name) if earlier is None else state.update({name: earlier})


def trace(step: Callable[[Any], Any], model: Any, data: Any) -> Callable[[Any], Any]:
    if any(
        getattr(layer, "synchronized", False) and layer.trainable
        for layer in graph.descendants(model)
    ):
        raise NotCompilable("it has a synchronized batch norm")
    optimizer, weights = model.optimizer, list[Any]()

    def up_to_gradients(data: Any) -> tuple[Any, list[tf.Tensor]]:
        pairs: list[tuple[Any, Any]] = []
        with _swapped(optimizer, "apply_gradients", pairs.extend):
            logs = step(data)
        gradients, weights[:] = _dense(optimizer, pairs)
        return logs, _clipped(optimizer, gradients)

    def update(gradients: list[tf.Tensor]) -> None:
        with _alone(optimizer, weights):
            optimizer.apply(gradients, weights)

    def whole(data: Any) -> Any:
        logs, gradients = up_to_gradients(data)
        update(gradients)
        return logs

    def up_to_pieces(data: Any) -> tuple[Any, Pieces]:
        logs, gradients = up_to_gradients(data)
        return logs, _joined(gradients)

    if replicas.count() == 1:
        program: Callable[[Any], Any] = programs.trace(whole, data)
        return program
    first = programs.trace(up_to_pieces, data)
    specs = {name: tf.TensorSpec.from_tensor(v) for name, v in first.structured_outputs[1].items()}
    second = programs.trace(lambda pieces: update(_split(pieces, weights)), specs)
    own = {id(_tensorflow.own_copy(variable.value)) for variable in _variables(optimizer, weights)}
    if others := [variable.name for variable in second.variables if id(variable) not in own]:
        raise NotCompilable(f"its optimizer uses {others[0]}, which is not a variable of Keras")

    def run(data: Any) -> Any:
        logs, pieces = first(data)
        second(replicas.add_up(pieces))
        return logs

    return run


def may_skip_updates(optimizer: Any) -> bool:
    """Its update is then a branch, and the all-reduce in that fails under XLA even on one replica."""
    accumulates = getattr(optimizer, "gradient_accumulation_steps", None)
    return bool(accumulates) or _inner(optimizer) is not optimizer


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _variables(optimizer: Any, weights: list[Any]) -> list[Any]:
    inner = _inner(optimizer)
    found = [*weights, *optimizer.variables, *inner.variables, *inner._trainable_variables]
    return list({id(variable): variable for variable in found}.values())


def _dense(optimizer: Any, pairs: list[tuple[Any, Any]]) -> tuple[list[tf.Tensor], list[Any]]:
    if not pairs or not optimizer.built:
        raise NotCompilable("it has no weights to train")
    gradients, weights = _inner(optimizer)._filter_empty_gradients(*zip(*pairs, strict=True))
    if any(isinstance(gradient, tf.IndexedSlices) for gradient in gradients):
        raise NotCompilable("it has sparse gradients, as from an Embedding")
    if any(getattr(weight, "overwrite_with_gradient", False) for weight in weights):
        raise NotCompilable("it has weights that their gradients overwrite")
    return gradients, weights


def _clips_each_replica(optimizer: Any) -> bool:
    """With accumulation, the update clips what has been accumulated."""
    inner = _inner(optimizer)
    clips = inner.clipnorm or inner.global_clipnorm or inner.clipvalue
    return bool(clips) and not inner.gradient_accumulation_steps


def _clipped(optimizer: Any, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    """Still times the loss scale. An overflow must stay one, which clipping would hide."""
    if not _clips_each_replica(optimizer):
        return gradients
    scale = optimizer.scale_loss(tf.ones(()))
    scales = [tf.cast(scale, gradient.dtype) for gradient in gradients]
    clipped = _inner(optimizer)._clip_gradients(
        [g / s for g, s in zip(gradients, scales, strict=True)]
    )
    found = [g * s for g, s in zip(clipped, scales, strict=True)]
    if _inner(optimizer) is optimizer:
        return found
    return [tf.where(tf.math.is_finite(g), new, g) for g, new in zip(gradients, found, strict=True)]


def _joined(gradients: list[tf.Tensor]) -> Pieces:
    groups = collections.defaultdict(list)
    for gradient in gradients:
        groups[gradient.dtype.name].append(tf.reshape(gradient, [-1]))
    return {name: tf.concat(group, 0) for name, group in groups.items()}


def _split(pieces: Pieces, weights: list[Any]) -> list[tf.Tensor]:
    parts = {
        name: iter(
            tf.split(piece, [w.value.shape.num_elements() for w in weights if w.dtype == name])
        )
        for name, piece in pieces.items()
    }
    return [tf.reshape(next(parts[weight.dtype]), weight.shape) for weight in weights]


@contextlib.contextmanager
def _alone(optimizer: Any, weights: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for variable in _variables(optimizer, weights):
            stack.enter_context(_swapped(variable, "_value", _tensorflow.own_copy(variable.value)))
        strategy = stack.enter_context(_tensorflow.without_strategy())
        for each in {optimizer, _inner(optimizer)}:
            stack.enter_context(_swapped(each, "_distribution_strategy", strategy))
        if _clips_each_replica(optimizer):
            stack.enter_context(_swapped(_inner(optimizer), "_clip_gradients", list))
        yield
