"""Batch norm and its gradients in float64, on [outer, channels, inner] arrays."""

from typing import Any

from benchbn.memory import Array
from benchbn.problems import Problem

NEGATIVE_SLOPE = 0.25
KINKS = {"relu": (0,), "leaky_relu": (0,), "relu6": (0, 6), "hard_silu": (-3, 3)}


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
    if name == "silu":
        gate = (1 + xp.tanh(v / 2)) / 2
        return v * gate, gate + v * gate * (1 - gate)
    gate = xp.clip(v / 6 + 0.5, 0, 1)
    return v * gate, gate + (abs(v) < 3) * v / 6


def _per_channel(vector: Array) -> Array:
    return vector[:, None]


class Reference:
    """`inputs` has x, scale, offset, mean, variance and maybe side_input."""

    def __init__(self, xp: Any, problem: Problem, inputs: dict[str, Array]) -> None:
        x = inputs["x"]
        self._training = problem.training
        self.count = max(x.shape[0] * x.shape[2], 1)
        self.mean, self.variance = inputs["mean"], inputs["variance"]
        if problem.training:
            self.mean = x.sum((0, 2)) / self.count
            self.variance = ((x - _per_channel(self.mean)) ** 2).sum((0, 2)) / self.count
        self.inv_variance = 1 / xp.sqrt(self.variance + problem.epsilon)
        self.gain = _per_channel(inputs["scale"] * self.inv_variance)
        self._unit = (x - _per_channel(self.mean)) * _per_channel(self.inv_variance)
        self.before_activation = (
            self._unit * _per_channel(inputs["scale"])
            + _per_channel(inputs["offset"])
            + inputs.get("side_input", 0)
        )
        self.y, self._slope = activate(xp, problem.activation, self.before_activation)

    def gradients(self, dy: Array) -> dict[str, Array]:
        dz = dy * self._slope
        doffset = dz.sum((0, 2))
        dscale = (dz * self._unit).sum((0, 2))
        pull = (_per_channel(doffset) + self._unit * _per_channel(dscale)) / self.count
        dx = self.gain * (dz - pull if self._training else dz)
        return {"dx": dx, "dz": dz, "dscale": dscale, "doffset": doffset}
