"""One row's Keras step in each variant. They share a process, and so their convolution algorithms."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

import tf_fused_bn
from benchmarks import networks
from benchmarks.rows import Row

keras = tf.keras
Step = Callable[[], tf.Tensor]
_GPU_ROUNDS = 5
_CPU_ROUNDS = 15  # Its times vary far more.
_ROUND_SECONDS = 0.2


def prepare(row: Row, variant: str) -> Step:
    """Traced, but not yet compiled."""
    keras.mixed_precision.set_global_policy(row.policy)
    keras.utils.set_random_seed(0)
    model = networks.build(row.network, row.side)
    for layer in model._flatten_layers():
        if row.work == "frozen" and isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False
    if variant == "fuse":
        model = tf_fused_bn.fuse(model)
    model.compile(keras.optimizers.SGD(1e-3, momentum=0.9), "sparse_categorical_crossentropy")
    if row.work != "inference":
        model.optimizer.build(model.trainable_weights)

    shape = row.batch, *model.input_shape[1:]
    images = tf.cast(
        np.random.default_rng(0).standard_normal(shape, "float32"), model.compute_dtype
    )
    batch = tf.identity(images), tf.identity(np.arange(row.batch) % model.output_shape[-1])

    @tf.function(jit_compile=row.compiles)
    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        if row.work == "inference":
            return model(images, training=False)
        return model.train_step((images, labels))["loss"]

    with tf_fused_bn.enable() if variant == "enable" else contextlib.nullcontext():
        step.get_concrete_function(*batch)
    return lambda: step(*batch)


def seconds(step: Step, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        result = step()
    result.numpy()
    return (time.perf_counter() - start) / count


def peak_bytes(step: Step) -> int | None:
    """On the GPU, beyond the weights and the batch."""
    if not tf.config.list_logical_devices("GPU"):
        return None
    tf.config.experimental.reset_memory_stats("GPU:0")
    before = tf.config.experimental.get_memory_info("GPU:0")["current"]
    step().numpy()
    return int(tf.config.experimental.get_memory_info("GPU:0")["peak"] - before)


def measure(steps: dict[str, Step]) -> dict[str, tuple[float, int | None]]:
    """The median seconds of rounds in which the variants take turns, and the peak memory."""
    counts = {name: math.ceil(_ROUND_SECONDS / seconds(step, 1)) for name, step in steps.items()}
    round_count = _GPU_ROUNDS if tf.config.list_logical_devices("GPU") else _CPU_ROUNDS
    rounds = [
        {name: seconds(step, counts[name] + 1) for name, step in steps.items()}
        for _ in range(round_count)
    ]
    return {
        name: (statistics.median(one[name] for one in rounds), peak_bytes(step))
        for name, step in steps.items()
    }
