"""XLA's own fusions for one problem, through JAX."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchbn import timing
from benchbn.problems import Problem
from benchmarks import common, jax_binding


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
    last = problem.layout == "nhwc"
    tensor = jax.ShapeDtypeStruct(common.tensor_shape(problem), common.DTYPES[problem.dtype])
    vector = jax.ShapeDtypeStruct((problem.channels,), "float32")
    copies = timing.copies_to_defeat_cache(problem)
    shapes = [
        ((tensor, tensor if problem.add else None, vector, vector), (vector, vector), tensor)
    ] * copies

    def norm(inputs: Any, running: Any) -> Any:
        fusion = problem.activation, -1 if last else 1
        return jax_binding.stock(fusion, *inputs, running, training=problem.training)  # type: ignore

    def step(inputs: Any, running: Any, dy: Any) -> Any:
        if not problem.training:
            return norm(inputs, running)[0]
        y, pull, running = jax.vjp(lambda *given: norm(given, running), *inputs, has_aux=True)
        # In a network, other layers lie between the two directions.
        y, dy = jax.lax.optimization_barrier((y, dy))
        return y, running, pull(dy)

    compiled = jax.jit(lambda sets: [step(*one) for one in sets]).lower(shapes).compile()

    def measure() -> timing.Timing:
        sets = jax.tree.map(lambda like: jnp.ones(like.shape, like.dtype), shapes)
        return timing.Timing(_seconds(lambda: compiled(sets), copies), 0)

    return measure
