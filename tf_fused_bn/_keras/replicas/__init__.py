"""`compile(jit_compile=True)` under a strategy, where Keras 3 has no XLA.

Each replica's step becomes XLA programs, with TensorFlow's own all-reduce between them. They are traced
from Keras' own step, and whatever cannot be compiled runs as it does without this.
"""

import functools
import inspect
import logging
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn._keras import graph
from tf_fused_bn._keras.replicas import programs, training

_LOG = logging.getLogger("tf_fused_bn")
_STRATEGIES = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)
_STEPS = ("train_step", "test_step", "predict_step")
# Of a model: a closure, which Keras does not track, that gives the steps still to be compiled.
_COMPILED_STEPS = "_tf_fused_bn_compiled_steps"


def _compile(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    vars(model).pop(_COMPILED_STEPS, None)
    strategy = getattr(model, "distribute_strategy", None)  # Other back ends have none.
    if not isinstance(strategy, _STRATEGIES):
        return original(model, *args, **kwargs)
    given = inspect.signature(original).bind(model, *args, **kwargs)
    asked = given.arguments.get("jit_compile", "auto")
    if asked == "auto":
        _LOG.info("Keras turns XLA off under a strategy. compile(jit_compile=True) turns it on.")
    supports_jit = all(layer.supports_jit for layer in graph.descendants(model))
    if asked is not True or not supports_jit or given.arguments.get("run_eagerly"):
        return original(model, *args, **kwargs)
    given.arguments["jit_compile"] = False
    original(*given.args, **given.kwargs)
    model._compile_config.config["jit_compile"] = True  # For a model that is saved and loaded.
    if strategy.num_replicas_in_sync == 1 and not training.may_skip_updates(model.optimizer):
        model.jit_compile = True  # Keras can compile that step whole.
        return None
    steps = set(_STEPS)
    vars(model)[_COMPILED_STEPS] = lambda: steps
    for name in _STEPS:
        if not getattr(model.__class__, name).__module__.startswith("keras."):
            _leave_uncompiled(model, name, "it is the model's own")
    return None


def _leave_uncompiled(model: Any, name: str, reason: object) -> None:
    vars(model)[_COMPILED_STEPS]().discard(name)
    warnings.warn(
        f"The {name} of {model.name!r} runs without XLA, in spite of jit_compile=True: {reason}.",
        stacklevel=1,
    )


def _step(name: str, original: Callable[..., Any], model: Any, /, data: Any) -> Any:
    results = _run_step(name, original, model, data)
    if name == "predict_step" or not _spans_workers(model):
        return results
    # Between workers, Keras takes the logs' mean along an axis, which a scalar lacks.
    return tf.nest.map_structure(lambda value: tf.expand_dims(value, 0), results)


def _spans_workers(model: Any) -> bool:
    is_ours = _COMPILED_STEPS in vars(model)
    return is_ours and isinstance(
        model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy
    )


def _build(
    original: Callable[..., Any], model: Any, /, iterator: Any = None, data_batch: Any = None
) -> Any:
    """Keras builds the model on the replicas' mean batch, which it cannot take between workers."""
    if iterator is None or not _spans_workers(model):
        return original(model, iterator, data_batch)
    *_, batches = next(iter(iterator))
    return original(
        model, None, model.distribute_strategy.experimental_local_results(next(batches))[0]
    )


def _run_step(name: str, original: Callable[..., Any], model: Any, data: Any) -> Any:
    steps = vars(model).get(_COMPILED_STEPS, set)()
    context = tf.distribute.get_replica_context()
    if (
        name not in steps
        or not tf.inside_function()
        or not context
        or context.strategy is not model.distribute_strategy
    ):
        return original(model, data)
    step = functools.partial(original, model)
    try:  # Tracing adds nothing to the caller's graph, and fails alike on every replica.
        run = (
            training.trace(step, model, data)
            if name == "train_step"
            else programs.trace(step, data)
        )
    except Exception as error:
        _leave_uncompiled(model, name, programs.cause_of(error))
        return step(data)
    return run(data)


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "keras:Model.compile": _compile,
    "keras:Model._maybe_symbolic_build": _build,
    **{f"keras:Model.{name}": functools.partial(_step, name) for name in _STEPS},
}
