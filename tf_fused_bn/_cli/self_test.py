"""What `python -m tf_fused_bn` prints and checks."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import tf_fused_bn
from tf_fused_bn._installed import ADAPTERS, BUILD_INFO
from tf_fused_bn._keras import Layer, keras
from tf_fused_bn._ops import library

_TOLERANCE = {"float32": 1e-5, "float16": 2.0**-11}


def _backend(name: str) -> str:
    is_available, text = library.describe(name)
    return text if is_available else f"not available: {text}"


def describe() -> None:
    archs = ", ".join(f"{arch / 10}" for arch in BUILD_INFO["cuda_archs"])
    gpus = [gpu.name for gpu in tf.config.list_physical_devices("GPU")]  # Also loads cuDNN.
    facts = {
        "tf_fused_bn": tf_fused_bn.__version__,
        "build": f"for GPUs of compute capability {archs}, plus PTX" if archs else "CPU-only",
        "TensorFlow": f"{tf.__version__} found, built against {', '.join(ADAPTERS)}",
        "tf.keras": Layer.__module__.partition(".")[0],
        "GPUs": ", ".join(gpus) or "TensorFlow sees none",
        **{name: _backend(name) for name in library.BACKENDS[1:]},
    }
    for name, fact in facts.items():
        print(f"{name:12}{fact}")


def _step(
    function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], x: tf.Tensor, side: tf.Tensor
) -> tf.Tensor:
    with tf.GradientTape() as tape:
        tape.watch([x, side])
        y = function(x, side)
    return tf.cast([y, *tape.gradient(y, [x, side], x)], tf.float64)


def _in_plain_ops(x: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
    mean, variance = tf.nn.moments(x, [0, 1, 2])
    return tf.nn.relu((x - mean) / tf.sqrt(variance + 1e-3) + side)


def _fault(device: str, backend: str, dtype: str, compiles: bool) -> str | None:
    x, side = np.random.default_rng(0).normal(size=(2, 4, 9, 9, 24))
    # Large enough to keep every value away from ReLU's kink.
    inputs = x.astype(dtype), np.copysign(abs(side) + 6, side).astype(dtype)
    wanted = _step(_in_plain_ops, *(tf.constant(v, tf.float64) for v in inputs))

    def ours(x: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
        return tf_fused_bn.fused_batch_norm(
            x, None, None, side_input=side, activation="relu", backend=backend
        )[0]

    step = tf.function(_step, jit_compile=True, autograph=False) if compiles else _step
    try:
        with tf.device(device):
            found = step(ours, *map(tf.constant, inputs))
    except tf.errors.OpError as failure:
        return str(failure.message)
    error = max(
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, wanted, strict=True)
    )
    return None if error <= _TOLERANCE[dtype] else f"errs by {error:.2g}"


def _trained_weights(variant: str, compiles: bool) -> list[Any]:
    keras.utils.set_random_seed(0)
    layers = keras.layers
    norm = [layers.BatchNormalization(), layers.ReLU()]
    if variant == "the layer":
        norm = [tf_fused_bn.FusedBatchNormalization(activation="relu")]
    model = keras.Sequential([keras.Input((8,)), *norm])
    model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=compiles)
    x = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")
    with tf_fused_bn.enable() if variant == "enable()" else contextlib.nullcontext():
        model.fit(x, abs(x), 16, shuffle=False, verbose=0)
    return list(model.get_weights())


def _training_fault(variant: str, compiles: bool) -> str | None:
    try:
        found = _trained_weights(variant, compiles)
    except Exception as failure:  # Whatever this Keras raises.
        return f"{type(failure).__name__}: {failure}"
    error = np.abs(np.subtract(found, _trained_weights("stock", compiles))).max()
    return None if error <= _TOLERANCE["float32"] else f"the weights differ by {error:.2g}"


def _report(name: str, fault: str | None) -> bool:
    print(f"{name}: {f'FAILED: {fault}' if fault else 'ok'}")
    return fault is None


def run() -> bool:
    """Returns whether all passed."""
    cases = [("CPU:0", "auto", compiles) for compiles in (False, True)]
    for gpu in tf.config.list_logical_devices("GPU") if BUILD_INFO["cuda_archs"] else ():
        cases += [(gpu.name, "auto", False), (gpu.name, "auto", True)]
        if library.describe("cudnn")[0]:
            cases.append((gpu.name, "cudnn", False))
    passed = True
    for (device, backend, compiles), dtype in itertools.product(cases, _TOLERANCE):
        name = f"{device} {backend} {dtype} {'XLA' if compiles else 'eager'}"
        passed &= _report(name, _fault(device, backend, dtype, compiles))
    for variant, compiles in itertools.product(("the layer", "enable()"), (False, True)):
        name = f"model.fit with {variant}{', XLA' if compiles else ''}"
        passed &= _report(name, _training_fault(variant, compiles))
    return passed
