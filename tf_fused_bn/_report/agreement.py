"""Whether a variant's results are stock's within rounding.

A deep network can turn one rounding into a large change of its gradients. So the allowance comes from
how far stock's own results move when its weights are nudged by about as much as it errs. Each weight is
judged by itself, since a bias is too small to show among all gradients.
"""

import dataclasses
from typing import Any

import numpy as np

from tf_fused_bn._report.variant import Results, Values, Variant

# Each is tried only if the one before explains too little. Stock's float32 sums over a plain
# background err by as much as the first, and then take values across a ReLU's kink that it leaves.
_NUDGES = {"float32": (4e-6, 3e-5), "mixed_float16": (2.0**-11,), "mixed_bfloat16": (2.0**-8,)}
_MARGIN = 4
_MOST_TELLING = 0.5  # With a larger allowance, nearly any result would pass.
# Of the largest of its kind. A smaller tensor may be all rounding noise, as a cancelled bias' gradient is.
_LEAST_SIZE = 0.01
Floats = np.ndarray[Any, Any]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Of the tensor that is furthest from stock's, for its allowance."""

    what: str
    distance: float
    allowed: float
    where: str = ""
    obstacle: str = ""  # Why agreeing means nothing.

    @property
    def agrees(self) -> bool:
        return self.distance <= self.allowed

    def __str__(self) -> str:
        if not self.agrees:
            explained = f"where rounding explains {self.allowed:.0e}"
            return f"{self.what} DIFFER by {self.distance:.0e} in {self.where}, {explained}"
        if self.obstacle:
            return f"{self.what} cannot be compared, since {self.obstacle}"
        return f"{self.what} agree ({self.distance:.0e})"


def _sizes(values: Values) -> Floats:
    return np.array([np.linalg.norm(value[np.isfinite(value)]) for _, value in values])


def _error(found: Floats, wanted: Floats) -> float:
    """In the 2-norm, where stock's values are finite."""
    is_finite = np.isfinite(wanted)
    if found.shape != wanted.shape or not np.isfinite(found[is_finite]).all():
        return float("inf")
    return float(np.linalg.norm(found[is_finite] - wanted[is_finite]))


def _distances(found: Values, wanted: Values) -> Floats:
    errors = [_error(a, b) for (_, a), (_, b) in zip(found, wanted, strict=True)]
    sizes = _sizes(wanted)
    return np.array(errors / np.maximum(sizes, _LEAST_SIZE * sizes.max() + 1e-30))


class Yardstick:
    def __init__(self, stock: Variant) -> None:
        self._stock, self._wanted = stock, stock.results()
        self._nudged: dict[float, list[Results]] = {}

    def judge(self, found: Results) -> list[Verdict]:
        return [self._verdict(what, found[what]) for what in self._wanted]

    def _verdict(self, what: str, found: Values) -> Verdict:
        for nudge in _NUDGES[self._stock.policy]:
            if nudge not in self._nudged:
                self._nudged[nudge] = [self._stock.results(nudge, seed) for seed in range(2)]
            if (verdict := self._verdict_at(nudge, what, found)).agrees:
                break
        return verdict

    def _verdict_at(self, nudge: float, what: str, found: Values) -> Verdict:
        if not (wanted := self._wanted[what]):
            return Verdict(what, 0, 0, obstacle="there are none")
        moved = np.max([_distances(other[what], wanted) for other in self._nudged[nudge]], axis=0)
        # A weight of few values may have moved little by chance.
        allowed = _MARGIN * np.maximum(moved, max(nudge, np.quantile(moved, 0.75, method="lower")))
        distances = _distances(found, wanted)
        worst, obstacle = np.argmax(distances / np.minimum(allowed, 1e30)), ""
        if not _sizes(wanted).any():
            obstacle = "stock's are all 0 or not finite"
        elif np.median(allowed) > _MOST_TELLING:
            obstacle = "rounding alone, or chance, changes stock's too much"
        return Verdict(what, distances[worst], allowed[worst], wanted[worst][0], obstacle)
