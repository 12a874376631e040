"""XLA's own fusions for one problem, through JAX."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchbn import timing
from benchbn.problems import Problem
from benchmarks import common

Array = Any
_MOMENTUM = 0.9

_ACTIVATIONS = {
    "none": lambda v: v,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": lambda v: jax.nn.leaky_relu(v, 0.25),
    "silu": jax.nn.silu,
    "hard_silu": jax.nn.hard_silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "mish": jax.nn.mish,
    "elu": jax.nn.elu,
}


def _stock(
    problem: Problem, x: Array, side: Array, scale: Array, offset: Array, running: Any
) -> Any:
    """y and the running statistics, by the arithmetic of Keras' layers."""
    axis = x.ndim - 1 if problem.layout == "nhwc" else 1
    others = tuple(a for a in range(x.ndim) if a != axis)
    spread = functools.partial(jnp.expand_dims, axis=others)
    wide = x.astype(scale.dtype)
    mean, variance = running
    if problem.training:
        mean = wide.mean(others)
        variance = jnp.square(wide - spread(jax.lax.stop_gradient(mean))).mean(others)
    gain = jax.lax.rsqrt(variance + problem.epsilon) * scale
    y = (wide * spread(gain) + spread(offset - mean * gain)).astype(x.dtype)
    batch = jax.lax.stop_gradient((mean, variance))
    running = tuple(
        _MOMENTUM * a + (1 - _MOMENTUM) * b for a, b in zip(running, batch, strict=True)
    )
    return common.finish(problem, y, side, _ACTIVATIONS[problem.activation]), running


def _stock_groups(
    problem: Problem, x: Array, side: Array, scale: Array, offset: Array, shift: Array
) -> Array:
    """Likewise y of GroupNormalization, after a shift for each sample and channel."""
    axis = x.ndim - 1 if problem.layout == "nhwc" else 1
    image = tuple(a for a in range(1, x.ndim) if a != axis)
    wide = (x + jnp.expand_dims(shift, image).astype(x.dtype)).astype(scale.dtype)
    grouped = wide.reshape(*x.shape[:axis], problem.groups, -1, *x.shape[axis + 1 :])
    others = tuple(a for a in range(1, grouped.ndim) if a != axis)
    mean = grouped.mean(others, keepdims=True)
    variance = jnp.square(grouped - jax.lax.stop_gradient(mean)).mean(others, keepdims=True)
    sizes = [size if a in (axis, axis + 1) else 1 for a, size in enumerate(grouped.shape)]
    gain = jax.lax.rsqrt(variance + problem.epsilon) * scale.reshape(sizes)
    y = (grouped * gain + (offset.reshape(sizes) - mean * gain)).reshape(x.shape).astype(x.dtype)
    return common.finish(problem, y, side, _ACTIVATIONS[problem.activation])


def _seconds(function: Callable[[], Any], calls: int) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(10):
            result = function()
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / 10 / calls)
    return statistics.median(times[1:])


def prepare(problem: Problem) -> Callable[[], timing.Timing]:
    """Compiles, which threads can do side by side. Returns what measures."""
    tensor = jax.ShapeDtypeStruct(common.tensor_shape(problem), common.DTYPES[problem.dtype])
    vector = jax.ShapeDtypeStruct((problem.channels,), "float32")
    shift = jax.ShapeDtypeStruct((problem.batch, problem.channels), "float32")
    learning = (
        tensor,
        tensor if problem.add else None,
        vector,
        vector,
        shift if problem.groups else None,
    )
    copies = timing.copies_to_defeat_cache(problem)
    shapes = [(learning, () if problem.groups else (vector, vector), tensor)] * copies

    def norm(inputs: Any, running: Any) -> Any:
        if problem.groups:
            return _stock_groups(problem, *inputs), running
        x, side, scale, offset, _ = inputs
        return _stock(problem, x, side, scale, offset, running)

    def step(inputs: Any, running: Any, dy: Any) -> Any:
        if not problem.training:
            return norm(inputs, running)[0]
        y, pull, running = jax.vjp(lambda *given: norm(given, running), *inputs, has_aux=True)
        # In a network, other layers lie between the two directions.
        y, dy = jax.lax.optimization_barrier((y, dy))
        dx, dz, *vectors = pull(dy)
        return y, running, dx, vectors, None if problem.adds_after else dz  # That would copy dy.

    compiled = jax.jit(lambda sets: [step(*one) for one in sets]).lower(shapes).compile()

    def measure() -> timing.Timing:
        sets = jax.tree.map(lambda like: jnp.ones(like.shape, like.dtype), shapes)
        return timing.Timing(_seconds(lambda: compiled(sets), copies), 0)

    return measure
