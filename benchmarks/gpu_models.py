"""Whole training steps under XLA, through JAX: `python -m benchmarks.gpu_models [NETWORK...]`.

Batch 128, float16 compute, float32 weights, SGD with momentum. Each step runs in a process of its own.
"""

import functools
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app

from benchmarks import jax_binding
from benchmarks.jax_binding import Array

_BATCH, _LOSS_SCALE = 128, 128.0
_NORMS: dict[str, Callable[..., Any]] = {
    "stock": jax_binding.stock,
    "one-pass": functools.partial(jax_binding.stock, one_pass=True),
    "ours": jax_binding.fused,
}


class Layers:
    """Takes weights in the order of use, or makes them if it has none."""

    def __init__(self, norm: Callable[..., Any], weights: Any = None, running: Any = None) -> None:
        self._norm, self._given, self._old = norm, weights, running
        self._random = np.random.default_rng(0)
        self.weights: list[Array] = []
        self.running: list[Any] = []

    def weight(self, shape: tuple[int, ...], value: float | None = None) -> Array:
        if self._given:
            self.weights.append(self._given[len(self.weights)])
        elif value is None:
            deviation = math.prod(shape[:-1]) ** -0.5
            self.weights.append(self._random.normal(0, deviation, shape).astype("float32"))
        else:
            self.weights.append(np.full(shape, value, "float32"))
        return self.weights[-1]

    def convolve(
        self,
        x: Array,
        width: int,
        size: int = 1,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
    ) -> Array:
        kernel = self.weight((size, size, x.shape[-1] // groups, width)).astype(x.dtype)
        y = jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups
        )
        return y + self.weight((width,), 0).astype(x.dtype) if bias else y

    def norm(self, x: Array, activation: str, side: Array = None) -> Array:
        shape = x.shape[-1:]
        old = self._old[len(self.running)] if self._old else (jnp.zeros(shape), jnp.ones(shape))
        y, new = self._norm(
            (activation, -1), x, side, self.weight(shape, 1), self.weight(shape, 0), old
        )
        self.running.append(new)
        return y


def resnet50(net: Layers, x: Array, bias: bool = False) -> Array:
    convolve = functools.partial(net.convolve, bias=bias)
    x = net.norm(convolve(x, 64, 7, 2), "relu")
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else net.norm(convolve(x, 4 * width, 1, stride), "none")
            x = net.norm(convolve(x, width), "relu")
            x = net.norm(convolve(x, width, 3, stride), "relu")
            x = net.norm(convolve(x, 4 * width), "relu", shortcut)
    return x


def mobile(net: Layers, x: Array, efficient: bool) -> Array:
    """MobileNetV2, or EfficientNet-B0 without its dropout."""
    activation = "silu" if efficient else "relu6"
    widths = (16, 24, 40, 80, 112, 192, 320) if efficient else (16, 24, 32, 64, 96, 160, 320)
    depths = (1, 2, 2, 3, 3, 4, 1) if efficient else (1, 2, 3, 4, 3, 3, 1)
    sizes = (3, 3, 5, 3, 5, 5, 3) if efficient else (3,) * 7
    x = net.norm(net.convolve(x, 32, 3, 2), activation)
    for width, depth, size, stride in zip(
        widths, depths, sizes, (1, 2, 2, 2, 1, 2, 1), strict=True
    ):
        for block in range(depth):
            y = x if width == 16 else net.norm(net.convolve(x, 6 * x.shape[-1]), activation)
            wide = y.shape[-1]
            y = net.norm(net.convolve(y, wide, size, 1 if block else stride, wide), activation)
            if efficient:
                squeezed = net.convolve(y.mean((1, 2), keepdims=True), x.shape[-1] // 4, bias=True)
                y *= jax.nn.sigmoid(net.convolve(jax.nn.silu(squeezed), wide, bias=True))
            x = net.norm(net.convolve(y, width), "none", x if block else None)
    return net.norm(net.convolve(x, 1280), activation)


NETWORKS: dict[str, Callable[[Layers, Array], Array]] = {
    "resnet50": resnet50,
    "resnet50_biases": functools.partial(resnet50, bias=True),
    "mobilenetv2": functools.partial(mobile, efficient=False),
    "efficientnetb0": functools.partial(mobile, efficient=True),
}


def _compile(network: str, norm: str) -> tuple[Any, Any]:
    def loss(net: Layers, images: Array) -> Array:
        features = NETWORKS[network](net, images).mean((1, 2), keepdims=True)
        logits = net.convolve(features, 1000, bias=True)[:, 0, 0].astype("float32")
        return -jnp.diagonal(jax.nn.log_softmax(logits)).mean()

    def step(state: Any, images: Array) -> Any:
        def scaled(weights: Any) -> Any:
            net = Layers(_NORMS[norm], weights, state[2])
            return loss(net, images) * _LOSS_SCALE, net.running

        (value, running), gradients = jax.value_and_grad(scaled, has_aux=True)(state[0])
        speeds = jax.tree.map(lambda v, g: 0.9 * v - 1e-3 / _LOSS_SCALE * g, state[1], gradients)
        return (jax.tree.map(jnp.add, state[0], speeds), speeds, running), value / _LOSS_SCALE

    images = jax.ShapeDtypeStruct((_BATCH, 224, 224, 3), "float16")
    fresh = Layers(jax_binding.stock)
    jax.eval_shape(functools.partial(loss, fresh), images)
    running = [tuple(np.ones(v.shape, "float32") for v in pair) for pair in fresh.running]
    state = fresh.weights, [0 * weight for weight in fresh.weights], running
    return jax.jit(step, donate_argnums=0).lower(state, images).compile(), state


def _measure(network: str, norm: str) -> tuple[float, str]:
    step, state = _compile(network, norm)
    images = jnp.asarray(np.random.default_rng(0).normal(size=(_BATCH, 224, 224, 3)), "float16")
    state, first = step(jax.device_put(state), images)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(10):
            state, value = step(state, images)
        value.block_until_ready()
        times.append((time.perf_counter() - start) * 100)
    memory = step.memory_analysis()
    peak = (memory.temp_size_in_bytes + memory.argument_size_in_bytes) / 1e6
    return statistics.median(
        times[1:]
    ), f"{peak:7.0f} MB  loss {first:.3f} to {value:.3f}  {jax.devices()[0].device_kind}"


def main(argv: Sequence[str]) -> None:
    if unknown := set(argv[1:]) - set(NETWORKS):
        raise app.UsageError(f"No network {min(unknown)}: use {', '.join(NETWORKS)}.")
    print(f"JAX {jax.__version__}")
    for network in argv[1:] or NETWORKS:
        times = {}
        for norm in _NORMS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                times[norm], details = process.submit(_measure, network, norm).result()
            ratio = f"{times['stock'] / times[norm]:5.2f}x stock"
            print(f"{network:16}{norm:9}{times[norm]:7.2f} ms {ratio} {details}", flush=True)


if __name__ == "__main__":
    app.run(main)
