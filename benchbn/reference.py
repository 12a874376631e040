"""Batch norm, group norm and their gradients in float64, on [outer, channels, inner] arrays."""

import math
from typing import Any

import numpy as np

from benchbn.memory import Array
from benchbn.problems import POOLS, Problem

NEGATIVE_SLOPE = 0.25
KINKS = {"relu": (0,), "leaky_relu": (0,), "relu6": (0, 6), "hard_silu": (-3, 3)}


def _sigmoid(xp: Any, v: Array) -> Array:
    return (1 + xp.tanh(v / 2)) / 2


def _erf(xp: Any, v: Array) -> Array:
    if xp is np:  # NumPy has none.
        return np.vectorize(math.erf, otypes=[float])(v)
    return xp.ElementwiseKernel("float64 v", "float64 y", "y = erf(v)")(v)


def _gate(xp: Any, name: str, v: Array) -> tuple[Array, Array]:
    """g and its slope, for the activations that are v * g(v)."""
    if name == "silu":
        gate = _sigmoid(xp, v)
        return gate, gate * (1 - gate)
    if name == "hard_silu":
        return xp.clip(v / 6 + 0.5, 0, 1), (abs(v) < 3) / 6
    if name == "gelu":
        return (1 + _erf(xp, v / math.sqrt(2))) / 2, xp.exp(-v * v / 2) / math.sqrt(2 * math.pi)
    if name == "gelu_tanh":
        rate = 2 * math.sqrt(2 / math.pi)
        gate = _sigmoid(xp, rate * (v + 0.044715 * v**3))
        return gate, gate * (1 - gate) * rate * (1 + 3 * 0.044715 * v * v)
    if name == "mish":
        gate = xp.tanh(xp.logaddexp(0, v))
        return gate, (1 - gate * gate) * _sigmoid(xp, v)
    raise NotImplementedError(f"The reference has no activation {name}.")


def activate(xp: Any, name: str, v: Array) -> tuple[Array, Array]:
    """The value and the slope."""
    if name == "none":
        return v, xp.ones_like(v)
    if name == "relu":
        return xp.maximum(v, 0), v > 0
    if name == "relu6":
        return xp.clip(v, 0, 6), (v > 0) & (v < 6)
    if name == "leaky_relu":
        slope = xp.where(v > 0, 1, NEGATIVE_SLOPE)
        return v * slope, slope
    if name == "elu":
        below = xp.minimum(v, 0)
        return xp.maximum(v, 0) + xp.expm1(below), xp.exp(below)
    gate, gate_slope = _gate(xp, name, v)
    return v * gate, gate + v * gate_slope


def _per_channel(vector: Array) -> Array:
    return vector[:, None]


class Pool:
    """The problem's max pool of `values`. Of equal values, the first wins."""

    def __init__(self, xp: Any, problem: Problem, values: Array) -> None:
        self._xp, self._problem = xp, problem
        (window, zeros), (height, width) = POOLS[problem.pool], problem.pooled_image
        top, left = problem.padding
        count = problem.batch * (problem.channels if problem.layout == "nchw" else 1)
        images = values.reshape(
            count, *problem.image, 1 if problem.layout == "nchw" else problem.channels
        )
        margins = (0, 0), (top, window), (left, window), (0, 0)
        self._padded = xp.pad(images, margins, constant_values=0 if zeros else -math.inf)
        self._taps = [
            np.s_[:, i : i + 2 * height : 2, j : j + 2 * width : 2]
            for i in range(window)
            for j in range(window)
        ]
        self._windows = xp.stack([self._padded[tap] for tap in self._taps])
        self.y = self._windows.max(0).reshape(problem.result_shape)

    def is_clear(self, margin: float) -> Array:
        """Whether each maximum would win however the values are rounded."""
        best = self._windows.max(0)
        gaps = best - self._windows
        is_close = (gaps > 0) & (gaps <= margin * (1 + abs(best)))
        return ~is_close.any(0).reshape(self.y.shape)

    def gradient(self, dy: Array) -> Array:
        winners, spread = self._windows.argmax(0), self._xp.zeros_like(self._padded)
        for number, tap in enumerate(self._taps):
            spread[tap] += (winners == number) * dy.reshape(winners.shape)
        (top, left), (height, width) = self._problem.padding, self._problem.image
        return spread[:, top : top + height, left : left + width].reshape(self._problem.shape)


class Reference:
    """`inputs` has x, scale, offset, mean, variance and maybe those of the neighbours."""

    def __init__(self, xp: Any, problem: Problem, inputs: dict[str, Array]) -> None:
        self._problem, self._inputs = problem, inputs
        x = (
            inputs["x"] + _per_channel(inputs["input_bias"])
            if "input_bias" in inputs
            else inputs["x"]
        )
        x, self._input_slope = activate(xp, problem.input_activation, x)
        self._unit = self._standardize(xp, x)
        normalized = self._unit * _per_channel(inputs["scale"]) + _per_channel(inputs["offset"])
        side = inputs.get("side_input", 0)
        self.before_activation = normalized if problem.adds_after else normalized + side
        activated, self._slope = activate(xp, problem.activation, self.before_activation)
        self.y = activated + side if problem.adds_after else activated
        self.unpooled = self.y
        if problem.gate:
            self.means = self._by_sample(self.y).sum((1, 3)) / math.prod(problem.image)
            self.y = self._times(self.y, inputs["gate"])
        self.pool = Pool(xp, problem, self.y) if problem.pool else None
        if self.pool:
            self.y = self.pool.y

    def _standardize(self, xp: Any, x: Array) -> Array:
        """It also sets the statistics."""
        problem, inputs = self._problem, self._inputs
        self.count = max(x.shape[0] * x.shape[2], 1)
        self.mean, self.variance = inputs["mean"], inputs["variance"]
        if problem.training:
            self.mean = x.sum((0, 2)) / self.count
            self.variance = ((x - _per_channel(self.mean)) ** 2).sum((0, 2)) / self.count
        self.inv_variance = 1 / xp.sqrt(self.variance + problem.epsilon)
        if problem.training and self.count == 1 and problem.epsilon == 0:
            self.inv_variance[...] = 0  # A lone value normalizes to 0, whatever epsilon is.
        self.gain = _per_channel(inputs["scale"] * self.inv_variance)
        return (x - _per_channel(self.mean)) * _per_channel(self.inv_variance)

    def _input_gradients(self, dz: Array, doffset: Array, dscale: Array) -> dict[str, Array]:
        pull = (_per_channel(doffset) + self._unit * _per_channel(dscale)) / self.count
        dx = self.gain * (dz - pull if self._problem.training else dz) * self._input_slope
        return {"dx": dx, "dbias": dx.sum((0, 2))}

    def _by_sample(self, values: Array) -> Array:
        outer, channels, inner = self._problem.shape
        return values.reshape(
            self._problem.batch, outer // max(self._problem.batch, 1), channels, inner
        )

    def _times(self, values: Array, factors: Array) -> Array:
        return (self._by_sample(values) * factors[:, None, :, None]).reshape(values.shape)

    def gradients(self, dy: Array, dunpooled: Array = 0) -> dict[str, Array]:
        found, arrived = {}, self.pool.gradient(dy) + dunpooled if self.pool else dy
        if self._problem.gate:
            found["dgate"] = self._by_sample(dy * self.unpooled).sum((1, 3))
            shares = self._inputs["dmeans"] / max(math.prod(self._problem.image), 1)
            arrived = self._times(dy, self._inputs["gate"]) + self._times(dy * 0 + 1, shares)
        dz = arrived * self._slope
        doffset = dz.sum((0, 2))
        dscale = (dz * self._unit).sum((0, 2))
        found |= self._input_gradients(dz, doffset, dscale)
        found |= {"dz": dy if self._problem.adds_after else dz}
        return found | {"dscale": dscale, "doffset": doffset}


class GroupReference(Reference):
    """Its statistics are [samples, channels], each mean less its shift."""

    def _group_means(self, values: Array) -> Array:
        """Of values like x, at each of their places."""
        samples, outer, channels, inner = (by_sample := self._by_sample(values)).shape
        width = channels // self._problem.groups
        groups = by_sample.reshape(samples, outer, self._problem.groups, width * inner)
        means = groups.sum((1, 3), keepdims=True) / max(outer * width * inner, 1)
        return (means + 0 * groups).reshape(values.shape)

    def _standardize(self, xp: Any, x: Array) -> Array:
        shift = (
            self._times(xp.ones_like(x), self._inputs["shift"]) if "shift" in self._inputs else 0
        )
        mean = self._group_means(x + shift) - shift
        variance = self._group_means((x - mean) ** 2)
        self._inverse = 1 / xp.sqrt(variance + self._problem.epsilon)
        self.mean, self.variance, self.inv_variance = (
            self._by_sample(values)[:, :1, :, :1].sum((1, 3))
            for values in (mean, variance, self._inverse)
        )
        self.gain = _per_channel(self._inputs["scale"]) * self._inverse
        return (x - mean) * self._inverse

    def _input_gradients(self, dz: Array, doffset: Array, dscale: Array) -> dict[str, Array]:
        g = self.gain * dz
        dx = g - self._group_means(g) - self._unit * self._group_means(g * self._unit)
        return {"dx": dx, "dshift": self._by_sample(dx).sum((1, 3))}
