"""One row's model in each variant. They share a process, and so their convolution algorithms."""

import collections
import contextlib
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_fused_bn
from benchmarks import networks, rounds
from benchmarks.rounds import Result
from benchmarks.rows import Row
from tf_fused_bn._keras import loop
from tf_fused_bn._report import memory
from tf_fused_bn._trace import switch

keras = tf.keras
Step = Callable[[], tf.Tensor]
_WARM_UPS = 10  # Autoclustering compiles only what has run a few times.
_PEAKS = 5
_LOSS_TOLERANCE = 0.03  # After three steps from one seed.


def seconds(step: Step, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        result = step()
    result.numpy()
    return (time.perf_counter() - start) / count


@contextlib.contextmanager
def _tracing(variant: str) -> Iterator[None]:
    """Each "-name" is one of FUSED_BN_SKIP, and "stock+loop" is stock's step in our loop."""
    name, *skipped = variant.removesuffix("+loop").split("-")
    with mock.patch.dict(os.environ, FUSED_BN_SKIP=",".join(skipped)):
        with tf_fused_bn.enable(recompute=name == "recompute"):
            if name in ("stock", "autoclustered"):
                tf_fused_bn.disable()
            with _loop_alone() if variant.endswith("+loop") else contextlib.nullcontext():
                tf.config.optimizer.set_jit("autoclustering" if name == "autoclustered" else False)
                yield


@contextlib.contextmanager
def _loop_alone() -> Iterator[None]:
    switch.LOOP.switch(True)  # Leaving enable()'s block undoes it.
    with mock.patch.object(loop, "runs_our_op", lambda _: True):
        yield


def model_name(variant: str) -> str:
    """Variants that differ only in their loop share a model."""
    return variant.replace("+loop", "").replace("-loop", "")


def _compiled_model(row: Row) -> Any:
    keras.mixed_precision.set_global_policy(row.policy)
    keras.utils.set_random_seed(0)
    network = networks.build(row.network, row.side)
    for layer in network._flatten_layers(include_self=False):
        is_norm = isinstance(layer, keras.layers.BatchNormalization)
        if is_norm and row.work == "frozen" or row.work == "head" and layer != network.layers[-1]:
            layer.trainable = False
    pixels = keras.Input(network.input_shape[1:], dtype="uint8")
    model = keras.Model(pixels, network(keras.layers.Rescaling(1 / 128, -1)(pixels)))
    optimizer = keras.optimizers.SGD(1e-3, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=row.compiles)
    return model


class _Clock(tf.keras.callbacks.Callback):
    """It comes first, so the time is without what the other callbacks do once an epoch."""

    def on_epoch_begin(self, *_: Any) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, *_: Any) -> None:
        self.seconds = time.perf_counter() - self._start


def _usual_callbacks(folder: str) -> list[Any]:
    return [
        keras.callbacks.ModelCheckpoint(f"{folder}/model.weights.h5", save_weights_only=True),
        keras.callbacks.TensorBoard(folder),
        keras.callbacks.EarlyStopping("loss"),
    ]


class Training:
    """Traced and compiled. `loss` is that of its first steps."""

    def __init__(self, row: Row, variant: str, strategy: Any = None) -> None:
        with _tracing(variant), strategy.scope() if strategy else contextlib.nullcontext():
            self._model = model = _compiled_model(row)
        self.gradient_bytes = 4 * sum(w.shape.num_elements() for w in model.trainable_weights)
        rng = np.random.default_rng(0)
        images = rng.integers(0, 256, (row.batch, *model.input_shape[1:]), "uint8")
        *places, classes = model.output_shape[1:]
        labels = rng.integers(0, min(classes, 256), (row.batch, *places), "uint8")
        dataset = tf.data.Dataset.from_tensors((images, labels))
        if row.hides_batch:
            dataset = dataset.unbatch().batch(row.batch).cache()
        self._dataset = dataset.repeat().prefetch(2)
        batch = tf.identity(images), tf.identity(labels)
        self.fits = row.work != "inference"
        with _tracing(variant):
            if self.fits:
                self.loss = self._fit(3, [], verbose=0).history["loss"][0]
            if warm_ups := _WARM_UPS * (variant == "autoclustered"):
                self._fit(warm_ups, [], verbose=0)
            if strategy:  # Its step alone would need a batch for each replica.
                return
            self.step = self._step(row, batch)
            for _ in range(1 + warm_ups):
                first = self.step()
        if not self.fits:
            self.loss = float(
                tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, first))
            )

    def _step(self, row: Row, batch: Any) -> Step:
        model = self._model
        if self.fits and row.keras == "keras3":  # The function that `fit` has compiled.
            return lambda: model.train_function([batch])["loss"]

        @tf.function(jit_compile=row.compiles)
        def step(batch: Any) -> tf.Tensor:
            return model.train_step(batch)["loss"] if self.fits else model(batch[0], training=False)

        return lambda: step(batch)

    def ops(self) -> collections.Counter[str]:
        """How many of each type the step has."""
        traced = tf.function(lambda: self.step(), autograph=False).get_concrete_function()
        functions = traced.graph.as_graph_def().library.function
        return collections.Counter(node.op for function in functions for node in function.node_def)

    def _fit(self, count: int, callbacks: list[Any], verbose: int) -> Any:
        options = {"callbacks": callbacks, "shuffle": False, "verbose": verbose}
        return self._model.fit(self._dataset, steps_per_epoch=count, **options)

    def steps(self, variant: str, count: int) -> float:
        with _tracing(variant):
            return seconds(self.step, count)

    def peak_bytes(self, variant: str) -> int:
        """Without XLA, it varies with the order in which the ops happen to run."""
        step = functools.partial(self.steps, variant, 1)
        return statistics.median_low(memory.peak_bytes(step) for _ in range(_PEAKS))

    def fit(self, variant: str, count: int) -> float:
        """With the progress bar, and the callbacks that most users have."""
        with tempfile.TemporaryDirectory() as folder, open(f"{folder}/bar", "w") as bar:
            with _tracing(variant), contextlib.redirect_stdout(bar):
                self._fit(count, [clock := _Clock(), *_usual_callbacks(folder)], verbose=1)
        return clock.seconds / count


def prepare(row: Row, variants: list[str]) -> dict[str, Training]:
    """One after another, or XLA would tune each convolution in each variant."""
    names = dict.fromkeys(map(model_name, variants))
    trainings = {name: Training(row, name) for name in names}
    losses = {name: training.loss for name, training in trainings.items()}
    if not np.allclose([*losses.values()], next(iter(losses.values())), _LOSS_TOLERANCE):
        raise ValueError(f"The losses of {row} disagree: {losses}")
    for name, training in trainings.items():
        whole = name.partition("-")[0]
        if name != whole and whole in trainings and training.ops() == trainings[whole].ops():
            raise ValueError(f"In {row}, {name} has the ops of {whole}: it skips nothing there.")
    return trainings


def measure(trainings: dict[str, Training], variants: list[str], count: int) -> dict[str, Result]:
    """`count` is the number of rounds."""
    fits: dict[str, rounds.Timer] = {
        variant: functools.partial(training.fit, variant)
        for variant in variants
        if (training := trainings[model_name(variant)]).fits
    }
    steps: dict[str, rounds.Timer] = {
        name: functools.partial(training.steps, name) for name, training in trainings.items()
    }
    fit_times, step_times = (
        rounds.measure(fits, count) if fits else {},
        rounds.measure(steps, count),
    )
    peaks = {name: training.peak_bytes(name) for name, training in trainings.items()}
    return {v: Result(fit_times.get(v), step_times.get(v), peaks.get(v)) for v in variants}
