"""Seeded inputs for the checks, in float64."""

import math
from typing import Any

from benchbn.memory import Array
from benchbn.problems import Problem


def random_inputs(xp: Any, problem: Problem, seed: int) -> dict[str, Array]:
    rng = xp.random.default_rng(seed)
    channels = problem.shape[1]
    mean, deviation = 2 * rng.standard_normal(channels), 0.5 + rng.random(channels)
    inputs = {
        "x": rng.standard_normal(problem.shape) * deviation[:, None] + mean[:, None],
        "side_input": rng.standard_normal(problem.shape),
        "dy": rng.standard_normal(problem.result_shape) + 0.25,
        "scale": (1 + 2 * rng.random(channels)) * xp.sign(rng.random(channels) - 0.2),
        "offset": rng.standard_normal(channels),
        "mean": mean + 0.25,
        "variance": deviation**2,
    }
    if problem.input_activation != "none":
        inputs["input_bias"] = rng.standard_normal(channels) / 2 - mean
    if problem.skip:
        inputs["dunpooled"] = rng.standard_normal(problem.shape) + 0.25
    if problem.groups:
        inputs["shift"] = rng.standard_normal((problem.batch, channels))
    if problem.gate:
        inputs["gate"] = rng.random((problem.batch, channels))
        inputs["dmeans"] = rng.standard_normal((problem.batch, channels)) * math.prod(problem.image)
    return inputs


def exact_inputs(xp: Any, problem: Problem, seed: int) -> dict[str, Array]:
    """Inputs whose sums are exact in float32, in any order.

    Values come in pairs about a power-of-two mean, in steps of 1/4. Where that many would need
    more than 24 bits, the mean is 0 and zeros lie in between.
    """
    most_terms = 2**14
    rng = xp.random.default_rng(seed)
    outer, channels, inner = problem.shape
    count = outer * inner
    stride = max(-(-count // most_terms), 1)

    def quarters(*shape: int) -> Array:
        return rng.integers(-8, 9, shape) / 4

    def as_tensor(columns: Array) -> Array:
        return columns.reshape(outer, inner, channels).transpose(0, 2, 1)

    deviations, dy = xp.zeros((2, count, channels))
    spaced = deviations[::stride]
    pairs = len(spaced) // 2
    spaced[:pairs] = quarters(pairs, channels)
    spaced[len(spaced) - pairs :] = -spaced[:pairs]
    dy[::stride] = quarters(len(spaced), channels)
    mean = 2.0 ** rng.integers(-1, 4, channels) * (stride == 1)
    return {
        "x": as_tensor(deviations + mean),
        "side_input": quarters(*problem.shape),
        "dy": as_tensor(dy),
        "scale": 2.0 ** rng.integers(-2, 3, channels),
        "offset": quarters(channels) / 2,
        "mean": mean,
        "variance": xp.ones(channels),
    }
