"""Whether a variant's results are stock's within rounding.

A deep network can turn one rounding into a large change of its gradients. So the allowance comes from
how far stock's own results move when its weights are nudged by about one rounding.
"""

import dataclasses
from typing import Any

import numpy as np

from tf_fused_bn._cli.variant import Results, Variant

# In float32 it is many roundings, so that it moves values across a ReLU's kink before we would.
_NUDGES = {"float32": 4e-6, "mixed_float16": 2.0**-11, "mixed_bfloat16": 2.0**-8}
_MARGIN = 4
_MOST_TELLING = 0.5  # With a larger allowance, nearly any result would pass.


@dataclasses.dataclass(frozen=True)
class Verdict:
    what: str
    distance: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.distance <= self.allowed

    def __str__(self) -> str:
        if not self.agrees:
            return f"{self.what} DIFFER by {self.distance:.0e}, where rounding explains {self.allowed:.0e}"
        if self.allowed > _MOST_TELLING:
            return f"{self.what} cannot be compared, since rounding alone changes stock's too much"
        return f"{self.what} agree ({self.distance:.0e})"


def _distance(found: np.ndarray[Any, Any], wanted: np.ndarray[Any, Any]) -> float:
    """Relative, in the 2-norm, where stock's values are finite."""
    if (
        found.shape != wanted.shape
        or not np.isfinite(found[is_finite := np.isfinite(wanted)]).all()
    ):
        return float("inf")
    error = np.linalg.norm(found[is_finite] - wanted[is_finite])
    return float(error / max(float(np.linalg.norm(wanted[is_finite])), 1e-30))


class Yardstick:
    def __init__(self, stock: Variant) -> None:
        nudge = _NUDGES[stock.policy]
        self._wanted = stock.results()
        nudged = [stock.results(nudge, seed) for seed in range(2)]
        self._allowed = {
            name: _MARGIN * max(nudge, *(_distance(other[name], wanted) for other in nudged))
            for name, wanted in self._wanted.items()
        }

    def judge(self, found: Results) -> list[Verdict]:
        return [
            Verdict(name, _distance(found[name], wanted), self._allowed[name])
            for name, wanted in self._wanted.items()
        ]
