"""Squeeze-excite on a norm's result, `a`, which is never written.

Squeeze gives the mean of `a` over each image, the model makes a gate of that, and Excite gives
`a * gate`. Backward has two ops as well, around the gate's own. ExciteGrad gives the gate's gradient.
SqueezeGrad then does the norm's whole backward pass at once, for both the means and the product.

So Excite must hand its part over. It reads two of Squeeze's outputs for that alone, and returns dy
and its sums in the place of their gradients. Both are linear in dy, so they add up as gradients do.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops import gradients, names, operands
from tf_fused_bn._ops.gradients import Gradients
from tf_fused_bn._ops.library import raw_ops


def forward(gate: tf.Tensor, **arguments: Any) -> Sequence[tf.Tensor]:
    """As FusedBatchNormEx, and then the means. They and the gate are [samples, channels]."""
    squeezed = raw_ops.fused_batch_norm_ex_squeeze(**arguments)
    if arguments["is_training"]:
        arguments |= {"mean": squeezed.saved_mean, "variance": squeezed.saved_inv_variance}
    y = raw_ops.fused_batch_norm_ex_excite(
        **arguments,
        reserve=squeezed.reserve,
        gate=gate,
        x_again=squeezed.x_again,
        mean_sums=squeezed.mean_sums,
    )
    return y, squeezed.running_mean, squeezed.running_variance, squeezed.saved_mean, squeezed.means


@tf.RegisterGradient(names.EXCITE)
def _excite_gradient(op: tf.Operation, dy: tf.Tensor) -> Gradients:
    reads, attributes = gradients.backward_arguments(op, dy)
    dgate, sums = raw_ops.fused_batch_norm_ex_excite_grad(**reads, **attributes)
    return gradients.in_order(op, {"gate": dgate, "x_again": reads["dy"], "mean_sums": sums})


@tf.RegisterGradient(names.SQUEEZE)
def _squeeze_gradient(op: tf.Operation, *incoming: tf.Tensor) -> Gradients:
    arrived, results = operands.by_output(op, incoming), operands.by_output(op, op.outputs)
    # Where stock ops have taken Excite's place, they have their own gradient, and dy is zero.
    readers = [reader for reader in results["x_again"].consumers() if reader.type == names.EXCITE]
    backward = functools.partial(
        raw_ops.fused_batch_norm_ex_squeeze_grad,
        gate=operands.inputs(readers[0])["gate"] if readers else tf.zeros_like(results["means"]),
        dmeans=tf.convert_to_tensor(arrived["means"]),
        gate_sums=arrived["mean_sums"],
        mean_sums=results["mean_sums"],
    )
    return gradients.in_one_op(op, arrived["x_again"], backward)
