"""The user's model, with stock or under one setting of `enable`.

Each variant shares its layers and variables, and has traces, metrics and a history of its own.
"""

import contextlib
import copy
import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn._keras import compute_dtypes, copies, keras, trials
from tf_fused_bn._ops import tracing
from tf_fused_bn._report.data import Batch
from tf_fused_bn._rewrite import fuse
from tf_fused_bn._trace import disable, enable, switch

STOCK, PLAIN, LEAN = "stock", "enable()", "recompute=True"
UNLOOPED = "fusing alone"
_FOR_LABELS = ("loss", "metrics", "weighted_metrics")  # The starts of arguments of `compile`.
_TAGS = itertools.count(-1, -1)  # No layer has such an id.
Values = list[tuple[str, np.ndarray[Any, Any]]]  # Each tensor, after its name.
Results = dict[str, Values]


def _floats(outputs: Any) -> list[tf.Tensor]:
    return [tf.cast(y, tf.float32) for y in tf.nest.flatten(outputs) if y.dtype.is_floating]


def _values(names: Iterable[str], tensors: Iterable[Any]) -> Values:
    return [
        (name, np.ravel([] if t is None else tf.cast(tf.convert_to_tensor(t), tf.float64)))
        for name, t in zip(names, tensors, strict=True)
    ]


def _names(weights: list[Any]) -> list[str]:
    return [getattr(weight, "path", weight.name) for weight in weights]


def _with_tuples(data: Any) -> Any:
    """tf.data would stack a list."""
    if isinstance(data, dict):
        return {name: _with_tuples(value) for name, value in data.items()}
    return tuple(map(_with_tuples, data)) if isinstance(data, list | tuple) else data


@contextlib.contextmanager
def _whole_float32() -> Iterator[None]:
    """By default, a GPU's float32 convolutions keep about as few digits as float16."""
    earlier = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(earlier)


class _Trainer(keras.Model):
    """Gives a loss for any model, so that `fit` needs no labels."""

    def __init__(self, model: Any, policy: str, batch: Any) -> None:
        super().__init__(name="trainer", dtype=policy, autocast=False)
        self.model = model
        self._packed = functools.partial(tf.nest.pack_sequence_as, batch)

    def call(self, inputs: Any, training: bool = False) -> tf.Tensor:
        outputs = _floats(self.model(self._packed(tf.nest.flatten(inputs)), training=training))
        return sum((tf.reduce_mean(y**2) for y in outputs), tf.zeros([1]))


def has_own_loss(model: Any, batch: Batch) -> bool:
    return batch.whole is not None and bool(trials.compile_settings(model))


class Variant:
    """Whatever it runs, it then restores the `snapshot`."""

    def __init__(
        self,
        name: str,
        model: Any,
        batch: Batch,
        jit_compile: bool | None,
        snapshot: trials.Snapshot,
    ) -> None:
        self._name, self._inputs, self._snapshot = name, batch.inputs, snapshot
        # Under a scope of its own, the tf.functions inside the model are traced anew, and apart.
        self._scope = tracing.Scope(name != STOCK, frozenset([next(_TAGS)]))
        dtypes = compute_dtypes(model)
        self.policy = next(
            (f"mixed_{d}" for d in ("float16", "bfloat16") if d in dtypes), "float32"
        )
        with self._switched(), copies.scope_of(model):
            self._model = self._trainer = fuse(model, keep=[model.name] * (name == STOCK))
            settings, data = self._settings(model, jit_compile), batch.whole
            if not has_own_loss(model, batch):
                self._trainer = _Trainer(self._model, self.policy, batch.inputs)
                settings = {k: v for k, v in settings.items() if not k.startswith(_FOR_LABELS)}
                settings["loss"] = lambda _, loss: loss
                data = tf.nest.flatten(batch.inputs), np.zeros(batch.size, "float32")
            keras.Model.compile(self._trainer, **settings)  # Not a `compile` of the user's own.
        self._at_once = settings.get("steps_per_execution") or 1
        self.compiles = bool(self._trainer.jit_compile or settings.get("jit_compile"))
        self._traced_step = tf.function(
            self._training_step, jit_compile=bool(self._trainer.jit_compile), autograph=False
        )
        with tf.device("CPU"):
            self._dataset = tf.data.Dataset.from_tensors(_with_tuples(data)).repeat().prefetch(2)

    def _settings(self, model: Any, jit_compile: bool | None) -> dict[str, Any]:
        """Keras decides on loss scaling as it would for the user, and on XLA unless they did."""
        settings = trials.compile_settings(model)
        # Under a strategy, only enable() has XLA, and the model's attribute does not show it.
        if settings and (self._name == STOCK or not tf.distribute.has_strategy()):
            settings["jit_compile"] = model.jit_compile
        if jit_compile is not None:
            settings["jit_compile"] = jit_compile
        own = getattr(model, "optimizer", None)
        return settings | {"optimizer": own or keras.optimizers.SGD(1e-9, momentum=0.9)}

    def in_keras_loop(self) -> "Variant":
        """The same model and step."""
        other = copy.copy(self)
        other._name = UNLOOPED
        return other

    @contextlib.contextmanager
    def _switched(self) -> Iterator[None]:
        with enable(recompute=self._name == LEAN), tracing.setting(tracing.SCOPE, self._scope):
            if self._name == STOCK:
                disable()
            elif self._name == UNLOOPED:
                switch.LOOP.switch(False)
            yield

    def _training_step(self, batch: Any) -> Any:
        """Its outputs and gradients."""
        with tf.GradientTape() as tape:
            outputs = _floats(self._model(batch, training=True))
            # Small enough for float16, and unlike a plain sum not cancelled by a softmax.
            weighted = [y * tf.random.stateless_normal(tf.shape(y), [0, 0]) / 16 for y in outputs]
            loss = sum(map(tf.reduce_sum, weighted), tf.zeros(()))
        return outputs, tape.gradient(loss, self._model.trainable_weights)

    def results(self, nudge: float = 0, seed: int = 0) -> Results:
        """Of one training step. `nudge` moves the weights by that share."""
        model, rng = self._model, np.random.default_rng(seed)
        moving = [w for w in model.non_trainable_weights if tf.as_dtype(w.dtype).is_floating]
        try:
            for weight in model.trainable_weights if nudge else ():
                value = weight.numpy()
                weight.assign(value * rng.normal(1, nudge, value.shape).astype(value.dtype))
            with self._switched(), _whole_float32(), trials.repeatable_dropout(model):
                outputs, gradients = self._traced_step(self._inputs)
            return {
                "outputs": _values((f"output {i}" for i in range(len(outputs))), outputs),
                "gradients": _values(_names(model.trainable_weights), gradients),
                "statistics": _values(_names(moving), moving),
            }
        finally:
            self._snapshot.restore()

    def seconds_per_step(self, steps: int) -> float:
        """Of `fit`, without what it does once for each call."""
        times: list[float] = []
        clock = keras.callbacks.LambdaCallback(*[lambda *_: times.append(time.perf_counter())] * 2)
        steps = math.ceil(steps / self._at_once) * self._at_once
        try:
            with self._switched():
                self._trainer.fit(
                    self._dataset,
                    steps_per_epoch=steps,
                    callbacks=[clock],
                    shuffle=False,
                    verbose=0,
                )
        finally:
            self._trainer.reset_metrics()  # Those that were built just now are in no snapshot.
            self._snapshot.restore()
        return (times[1] - times[0]) / steps
