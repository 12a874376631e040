"""The variants' times and memory as a table, and what follows from them."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable

from tf_fused_bn._report import memory
from tf_fused_bn._report.variant import LEAN, PLAIN, STOCK, UNLOOPED, Variant

_ROUNDS = 5
_ROUND_SECONDS = 0.5  # At least.
_SHORT_STEP_SECONDS = 0.015  # The CPU takes nearly as long to start a deep network's step.
_WORTHWHILE_MEMORY = 0.8


@dataclasses.dataclass(frozen=True)
class Measured:
    rounds: list[float]  # Seconds per step.
    peak: int  # Bytes, or 0 if they were not counted.

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def is_clear_of(self, other: "Measured") -> bool:
        return max(self.rounds) < min(other.rounds) or min(self.rounds) > max(other.rounds)


@dataclasses.dataclass(frozen=True)
class Figures:
    """What `report` returns. Whatever could not be measured is None, or is left out.

    Attributes:
        agrees: Whether our results are stock's within rounding.
        seconds: Of a step of `fit`, under each name in the report's table.
        peak_bytes: Of a step, beyond the weights, likewise.
        speedup: How many times as fast `fit` is with `enable()`.
        fusion_speedup: And without our loop.
        loop_speedup: What the loop adds to that. The first is the product of these two.
    """

    agrees: bool | None = None
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    peak_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    speedup: float | None = None
    fusion_speedup: float | None = None
    loop_speedup: float | None = None


def figures(results: dict[str, Measured], agrees: bool | None) -> Figures:
    seconds = {name: own.seconds for name, own in results.items()}
    peaks = {name: own.peak for name, own in results.items() if own.peak}
    if not {STOCK, PLAIN} <= seconds.keys():
        return Figures(agrees, seconds, peaks)
    stock, plain, unlooped = seconds[STOCK], seconds[PLAIN], seconds.get(UNLOOPED, seconds[PLAIN])
    return Figures(agrees, seconds, peaks, stock / plain, stock / unlooped, unlooped / plain)


def measure(
    variants: dict[str, Variant], least_steps: int, say: Callable[[str], None]
) -> dict[str, Measured]:
    """They take turns in rotating order, so that a drifting machine treats all alike."""
    fastest = min(variant.seconds_per_step(2) for variant in variants.values())
    steps = max(least_steps, math.ceil(_ROUND_SECONDS / fastest))
    names, rounds = list(variants), {name: list[float]() for name in variants}
    for number in range(_ROUNDS):
        say(f"Timing round {number + 1} of {_ROUNDS}...")
        for name in names:
            rounds[name].append(variants[name].seconds_per_step(steps))
        names.append(names.pop(0))
    return {
        name: Measured(rounds[name], memory.peak_bytes(functools.partial(own.seconds_per_step, 1)))
        for name, own in variants.items()
    }


def table(results: dict[str, Measured]) -> list[str]:
    """Ratios are to the first."""
    first, base = next(iter(results.items()))
    lines = [f"{'':16}{'fit, ms':>9}{'spread':>8}{'speed':>8}{'peak, MB':>10}{'memory':>8}"]
    for name, own in results.items():
        spread = (max(own.rounds) - min(own.rounds)) / 2 / own.seconds
        line = f"{name:16}{own.seconds * 1e3:9.1f}{f'±{spread:.0%}':>8}{base.seconds / own.seconds:8.2f}"
        line += (
            f"{own.peak / 1e6:10.0f}{own.peak / base.peak:8.2f}"
            if base.peak
            else f"{'-':>10}{'-':>8}"
        )
        is_noise = name != first and not own.is_clear_of(base)
        lines.append(line + "  (the difference in speed is within noise)" * is_noise)
    lines.append(f"Speed and memory are ratios to {first}. Memory is a step's, beyond the weights.")
    if (gain := figures(results, None)).speedup and UNLOOPED in results:
        lines.append(
            f"Fusing alone gives {gain.fusion_speedup:.2f} times the speed, and our loop, which "
            f"overlaps steps, {gain.loop_speedup:.2f} times that."
        )
    elif gain.speedup:
        lines.append("All of the difference is from fusing: our loop needs Keras 3 and a GPU.")
    if not base.peak:
        lines.append("On this CPU, TensorFlow counts memory only with TF_ENABLE_ONEDNN_OPTS=1.")
    return lines


def advice(results: dict[str, Measured], policy: str, is_on_gpu: bool) -> str:
    """What would help most."""
    if PLAIN not in results:
        return (
            "enable(recompute=True), since the step does not fit in memory otherwise."
            if LEAN in results
            else "a smaller batch."
        )
    plain, lean = results[PLAIN], results.get(LEAN)
    if is_on_gpu and plain.seconds < _SHORT_STEP_SECONDS:
        return "a larger batch. Steps this short spend much of their time waiting for the CPU."
    if is_on_gpu and policy == "float32":
        return "mixed precision. Run this again under the policy mixed_float16 to see how much."
    if lean and 0 < lean.peak < _WORTHWHILE_MEMORY * plain.peak:
        share = lean.peak / plain.peak
        return (
            f"if memory limits your batch, enable(recompute=True), which takes {share:.0%} of it."
        )
    stock = results.get(STOCK)
    if stock and not (plain.seconds < stock.seconds and plain.is_clear_of(stock)):
        return "none of our settings. The log above says what stayed apart."
    return "enable() alone. Its other settings would add little here."
