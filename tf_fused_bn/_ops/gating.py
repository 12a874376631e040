"""Squeeze-excite on a norm's result, `a`, which is never written.

Squeeze gives the mean of `a` over each image, the model makes a gate of that, and Excite gives
`a * gate`. Backward has two ops as well, around the gate's own. Excite's gives the gate's gradient.
Squeeze's then does the norm's whole backward pass at once, for both the means and the product.

So Excite must hand its part over. It reads two of Squeeze's outputs for that alone, and returns dy
and its sums in the place of their gradients. Both are linear in dy, so they add up as gradients do.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops import gradients, names, operands, private
from tf_fused_bn._ops.gradients import Gradients


def forward(steps: Sequence[str], gate: tf.Tensor, **arguments: Any) -> Sequence[tf.Tensor]:
    """As private.forward, with the means last. They and the gate are [samples, channels]."""
    steps = ["squeeze", *steps[1:]]
    results = private.forward(steps, **arguments)
    squeezed = dict(zip(operands.listed(steps, "gives"), results, strict=True))
    for name in operands.listed(steps, "reads"):
        del arguments[name]
    if arguments["is_training"]:
        arguments |= {"mean": squeezed["saved_mean"], "variance": squeezed["saved_inv_variance"]}
    arguments |= {name: squeezed[name] for name in ("reserve", "x_again", "mean_sums")}
    (y,) = private.forward(["excite"], **arguments, gate=gate)
    return y, squeezed["running_mean"], squeezed["running_variance"], squeezed["means"]


@tf.RegisterGradient(names.STEPS)
def _gradient(op: tf.Operation, *incoming: tf.Tensor) -> Gradients:
    steps = operands.steps(op)
    arrived = {f"d{name}": value for name, value in operands.by_output(op, incoming).items()}
    if "excite" in steps:
        reads, attributes = gradients.backward_arguments(op, arrived["dy"])
        dgate, sums = private.backward(steps, **reads, **attributes)
        return gradients.in_order(op, {"gate": dgate, "x_again": reads["dy"], "mean_sums": sums})
    if "squeeze" in steps:
        arrived |= {"dy": arrived["dx_again"], "gate_sums": arrived["dmean_sums"]}
        arrived["gate"] = _gate_after(op)
    return gradients.of_steps(op, steps, arrived)


def _gate_after(squeeze: tf.Operation) -> tf.Tensor:
    results = operands.outputs(squeeze)
    for reader in results["x_again"].consumers():
        if "excite" in operands.steps(reader):
            return operands.inputs(reader)["gate"]
    # Stock ops have taken Excite's place. They have their own gradient, and dy is zero.
    return tf.zeros_like(results["means"])
