"""What the report makes of its measurements."""

import numpy as np
import pytest

from tf_fused_bn._report import agreement, comparison
from tf_fused_bn._report.comparison import Measured
from tf_fused_bn._report.variant import LEAN, PLAIN, STOCK


class Given:
    """Stands for stock, whose results move by `noise` when it is nudged."""

    policy = "float32"

    def __init__(self, noise, **gradients):
        self.noise, self.gradients = noise, gradients

    def results(self, nudge=0, seed=0):
        factor = 1 + bool(nudge) * self.noise
        return {"gradients": [(k, np.array(v) * factor) for k, v in self.gradients.items()]}


@pytest.mark.parametrize(
    "stock, ours, wanted",
    [
        (Given(1e-3, w=[9.0] * 99, b=[0.2]), Given(0, w=[9.0] * 99, b=[0.2]), "agree"),
        (Given(1e-3, w=[9.0] * 99, b=[0.2]), Given(0, w=[9.0] * 99, b=[0.0]), "in b, where"),
        (Given(1e-6, w=[9.0], cancelled=[1e-7]), Given(0, w=[9.0], cancelled=[-1e-7]), "agree"),
        (Given(0, w=[9.0]), Given(0, w=[np.nan]), "DIFFER"),
        (Given(1, w=[9.0]), Given(0, w=[8.0]), "rounding alone"),
        (Given(0, w=[0.0]), Given(0, w=[0.0]), "are all 0"),
        (Given(0), Given(0), "there are none"),
    ],
)
def test_each_weight_is_judged_by_itself(stock, ours, wanted):
    (verdict,) = agreement.Yardstick(stock).judge(ours.results())
    assert wanted in str(verdict)


@pytest.mark.parametrize("ours, agrees", [(1.002, True), (1.1, False)])
def test_a_kink_that_only_the_larger_nudge_crosses(ours, agrees):
    class Kinked(Given):
        def results(self, nudge=0, seed=0):
            return super().results(nudge > 1e-5)

    (verdict,) = agreement.Yardstick(Kinked(1e-3, w=[1.0])).judge(Given(0, w=[ours]).results())
    assert verdict.agrees == agrees


def test_noise_is_called_noise():
    results = {
        STOCK: Measured([1, 1.2], 9),
        PLAIN: Measured([0.9, 1.1], 9),
        LEAN: Measured([0.8, 0.9], 5),
    }
    assert ["within noise" in line for line in comparison.table(results)[1:4]] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    "seconds, peaks, policy, wanted",
    [
        (0.1, {LEAN: 5}, "float32", "does not fit"),
        (0.005, {PLAIN: 9, LEAN: 5}, "float32", "a larger batch"),
        (0.1, {PLAIN: 9, LEAN: 5}, "float32", "mixed precision"),
        (0.1, {PLAIN: 10, LEAN: 5}, "mixed_float16", "takes 50%"),
        (0.1, {STOCK: 9, PLAIN: 9, LEAN: 9}, "mixed_float16", "none of our settings"),
    ],
)
def test_the_advice(seconds, peaks, policy, wanted):
    results = {name: Measured([seconds], peak) for name, peak in peaks.items()}
    assert wanted in comparison.advice(results, policy, is_on_gpu=True)
