"""What `python -m tf_fused_bn model.keras` prints."""

import multiprocessing
import statistics
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_fused_bn._keras import keras
from tf_fused_bn._rewrite.fusing import Fusion


class Failure(Exception):
    """Its message is for the user."""


def _load(path: str) -> Any:
    try:
        return keras.models.load_model(path, compile=False)
    except (OSError, TypeError, ValueError, KeyError) as error:
        reason = str(error).partition("\n")[0][:300]
        raise Failure(
            f"{path} cannot be loaded: {reason}\nGive a .keras file of stock or tf_fused_bn layers."
        ) from None


def _batch_for(model: Any, size: int) -> Any:
    def make(symbol: Any) -> tf.Tensor:
        shape, dtype = [size, *symbol.shape[1:]], tf.as_dtype(symbol.dtype)
        if None in shape:
            raise Failure(
                f"The input {symbol.name} has the shape {tuple(symbol.shape)}: to measure it, "
                "save the model with all sizes but the batch's fixed."
            )
        return (
            tf.cast(tf.random.normal(shape), dtype) if dtype.is_floating else tf.ones(shape, dtype)
        )

    inputs = getattr(model, "_inputs_struct", getattr(model, "inputs", None))
    if inputs is None:
        raise Failure(
            f"{model.name} has no Input to make a batch from: to measure it, wrap it in a "
            "functional model."
        )
    return tf.nest.map_structure(make, inputs)


def _host_peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def _measure(path: str, fused: bool, batch_size: int, steps: int) -> tuple[str, float, int]:
    """Where it ran, seconds per step, and peak bytes."""
    model, on_gpu = _load(path), bool(tf.config.list_physical_devices("GPU"))
    if fused:
        fusion = Fusion(model, [])
        model = fusion.run(model)
        print(fusion.report(), flush=True)
    batch = _batch_for(model, batch_size)

    @tf.function(jit_compile=on_gpu)  # As model.fit does.
    def step(inputs: Any) -> tf.Tensor:
        with tf.GradientTape() as tape:
            outputs = tf.nest.flatten(model(inputs, training=True))
            loss = sum(tf.reduce_mean(tf.cast(output, tf.float32) ** 2) for output in outputs)
        weights = model.trainable_weights
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            if gradient is not None:
                weight.assign_sub(1e-6 * tf.convert_to_tensor(gradient))
        return loss

    times = []
    for _ in range(steps + 1):
        start = time.perf_counter()
        step(batch).numpy()
        times.append(time.perf_counter() - start)
    peak = tf.config.experimental.get_memory_info("GPU:0")["peak"] if on_gpu else _host_peak_bytes()
    where = "the GPU under XLA" if on_gpu else "the CPU; memory is the process's"
    return where, statistics.median(times[1:]), peak


def report(path: str, batch_size: int, steps: int) -> None:
    if not Path(path).is_file():
        raise Failure(f"{path} is not a file: give the path of a .keras model.")
    results = []
    for fused in (True, False):
        # A process each, so that neither inherits the other's peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                results.append(process.submit(_measure, path, fused, batch_size, steps).result())
            except (BrokenExecutor, tf.errors.ResourceExhaustedError):
                raise Failure(
                    f"--batch_size is {batch_size}, and the step ran out of memory or was "
                    "killed: lower it."
                ) from None
    (_, fast, small), (where, slow, large) = results
    print(f"Measured on {where}. Batch {batch_size}.")
    print(f"{'':8}{'step, ms':>10}{'peak, MB':>10}")
    print(f"{'before':8}{slow * 1e3:10.1f}{large / 1e6:10.0f}")
    print(f"{'after':8}{fast * 1e3:10.1f}{small / 1e6:10.0f}")
    print(f"{slow / fast:.2f}x the speed in {small / large:.2f}x the memory.")
