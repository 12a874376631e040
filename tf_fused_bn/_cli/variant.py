"""One copy of the user's model, with stock or under one setting of `enable`."""

import contextlib
import copy
import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn._cli import loading
from tf_fused_bn._keras import compute_dtypes, keras
from tf_fused_bn._trace import disable, enable, switch

STOCK, PLAIN, LEAN = "stock", "enable()", "recompute=True"
UNLOOPED = "fusing alone"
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
        # tf.data would stack a list of inputs, so they come as a tuple.
        self._packed = functools.partial(tf.nest.pack_sequence_as, batch)

    def call(self, inputs: Any, training: bool = False) -> tf.Tensor:
        outputs = _floats(self.model(self._packed(tf.nest.flatten(inputs)), training=training))
        return sum((tf.reduce_mean(y**2) for y in outputs), tf.zeros([1]))


class Variant:
    def __init__(self, name: str, request: loading.Request) -> None:
        self._name = name
        self._model, self._batch = loading.load(request)
        dtypes = compute_dtypes(self._model)
        self.policy = next(
            (f"mixed_{d}" for d in ("float16", "bfloat16") if d in dtypes), "float32"
        )
        self._trainer = _Trainer(self._model, self.policy, self._batch)
        # Keras decides on loss scaling as it would for the user, and on XLA unless the file does.
        saved = loading.saved_jit_compile(request.path)
        options = {} if saved is None else {"jit_compile": saved}
        optimizer = keras.optimizers.SGD(1e-9, momentum=0.9)
        self._trainer.compile(optimizer, lambda _, loss: loss, **options)
        self.compiles = bool(self._trainer.jit_compile)
        self._traced_step = tf.function(
            self.training_step, jit_compile=self.compiles, autograph=False
        )
        with tf.device("CPU"):
            batch = tuple(map(tf.identity, tf.nest.flatten(self._batch)))
            self._dataset = tf.data.Dataset.from_tensors((batch, [0.0])).repeat().prefetch(2)

    def in_keras_loop(self) -> "Variant":
        """The same model and step."""
        other = copy.copy(self)
        other._name = UNLOOPED
        return other

    @contextlib.contextmanager
    def _switched(self) -> Iterator[None]:
        with enable(recompute=self._name == LEAN):
            if self._name == STOCK:
                disable()
            elif self._name == UNLOOPED:
                switch.LOOP.switch(False)
            yield

    def training_step(self, batch: Any) -> Any:
        """Its outputs and gradients. The log goes by this name."""
        with tf.GradientTape() as tape:
            outputs = _floats(self._model(batch, training=True))
            # Small enough for float16, and unlike a plain sum not cancelled by a softmax.
            weighted = [y * tf.random.stateless_normal(tf.shape(y), [0, 0]) / 16 for y in outputs]
            loss = sum(map(tf.reduce_sum, weighted), tf.zeros(()))
        return outputs, tape.gradient(loss, self._model.trainable_weights)

    def results(self, nudge: float = 0, seed: int = 0) -> Results:
        """Of one training step, which changes nothing. `nudge` moves the weights by that share."""
        model, rng = self._model, np.random.default_rng(seed)
        before = [(variable, np.array(variable)) for variable in model.variables]
        for weight in model.trainable_weights if nudge else ():
            weight.assign(
                weight * rng.normal(1, nudge, weight.shape).astype(np.array(weight).dtype)
            )
        tf.random.set_seed(0)
        with self._switched(), _whole_float32():
            outputs, gradients = self._traced_step(self._batch)
        moving = [w for w in model.non_trainable_weights if tf.as_dtype(w.dtype).is_floating]
        results = {
            "outputs": _values((f"output {i}" for i in range(len(outputs))), outputs),
            "gradients": _values(_names(model.trainable_weights), gradients),
            "statistics": _values(_names(moving), moving),
        }
        for variable, value in before:
            variable.assign(value)
        return results

    def seconds_per_step(self, steps: int) -> float:
        """Of `fit`, without what it does once for each call."""
        times: list[float] = []
        clock = keras.callbacks.LambdaCallback(*[lambda *_: times.append(time.perf_counter())] * 2)
        with self._switched():
            self._trainer.fit(
                self._dataset, steps_per_epoch=steps, callbacks=[clock], shuffle=False, verbose=0
            )
        return (times[1] - times[0]) / steps
