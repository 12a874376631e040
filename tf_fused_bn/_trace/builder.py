"""Turns a chain into the ops that replace it. Only this module knows how steps combine."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import broadcasting, gating, layout, operands, plain
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.operands import Op
from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain, label

_CONVOLUTION_SETTINGS = ("strides", "padding", "explicit_paddings", "data_format", "dilations")


@dataclasses.dataclass(frozen=True, eq=False)
class Replacement:
    chain: Chain
    ops: list[tf.Operation]
    # Each old tensor, and the new one that takes its place.
    results: list[tuple[tf.Tensor, tf.Tensor]]
    running_statistics: list[tuple[tf.Tensor, tf.Tensor]]


def build(chain: Chain) -> Replacement:
    """Adds the replacement to the graph, beside the old ops. Nothing reads it yet."""
    graph = chain.norm.graph
    with _tensorflow.added_ops(graph) as ops:
        with _tensorflow.beside(chain.norm), graph.name_scope(f"{label(chain.norm)}/fused/"):
            y, mean, variance, *rest = _op(chain)(**_arguments(chain))
            results = [(chain.result, y), *((old, _like(old, rest[-1])) for old in chain.seconds)]
    for old, new in results:
        new.set_shape(old.shape)
    statistics = list(zip(chain.running_statistics, (mean, variance), strict=True))
    return Replacement(chain, ops, results, statistics)


def _like(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """The means come as [samples, channels], in the parameters' dtype."""
    if old.shape.rank != new.shape.rank:
        new = tf.reshape(new, [-1, *old.shape[1:]])
    return tf.cast(new, old.dtype)


def _arguments(chain: Chain) -> dict[str, Any]:
    """The norm's own, and those of the steps that the op does itself."""
    found = operands.inputs(chain.norm) | operands.attributes(chain.norm) | {"x": chain.x}
    if activation := chain.step(steps.Activation):
        found |= {"activation": activation.word, "add_after_activation": False}
        if activation.negative_slope is not None:
            found["negative_slope"] = activation.negative_slope
    if add := chain.step(steps.Add):
        found |= {"side_input": [add.side], "add_after_activation": add.is_after_activation}
    if before := chain.step(steps.InputActivation):
        found["input_activation"] = before.word
        if before.negative_slope is not None:
            found["input_negative_slope"] = before.negative_slope
        if bias := chain.step(steps.Bias):
            found["input_bias"] = _as_vector(bias.bias, found["mean"].dtype)
    if gate := chain.step(steps.Gate):
        flat = tf.reshape(gate.gate, [-1, chain.x.shape[chain.channel_axes[0]]])
        found["gate"] = tf.cast(flat, found["mean"].dtype)
    if pool := chain.step(steps.Pool):
        found |= {"pool_window": pool.window, "pool_padding": pool.zeros}
    return found | {"float64_bits": operands.float64_bits(found, chain.x.dtype)}


def _op(chain: Chain) -> Op:
    """Our op or plain ones, wrapped in the other steps from the inside out."""
    if chain.step(steps.PlainOps):
        op: Op = functools.partial(_in_plain_ops, chain.step(steps.Fold))
    else:
        op = _our_op(chain)
        if moved := chain.step(steps.Layout):
            op = layout.with_channels_at(moved.axis, op)
        if (add := chain.step(steps.Add)) and add.may_broadcast:
            op = broadcasting.broadcasting(op)
    if (bias := chain.step(steps.Bias)) and not chain.step(steps.InputActivation):
        op = _with_bias(bias.bias, op)
    if padding := chain.step(steps.Padding):
        op = _with_convolution(padding, op)
    return op


def _our_op(chain: Chain) -> Op:
    """Any second result comes last."""
    if chain.step(steps.Gate):
        return gating.forward
    if chain.seconds or chain.step(steps.InputActivation):
        return functools.partial(_block, num_skips=len(chain.seconds))
    op: Op = getattr(raw_ops, chain.norm.type)
    return op


def _block(**arguments: Any) -> Sequence[tf.Tensor]:
    *results, unpooled = raw_ops.fused_batch_norm_ex_block(**operands.with_input_bias(arguments))
    return *results, *unpooled


def _in_plain_ops(fold: steps.Fold | None, **given: Any) -> Sequence[tf.Tensor]:
    v = plain.normalize_as_stock(given, given) if fold is None else _folded(fold, given)
    return plain.finish(v, given["side_input"], given), given["mean"], given["variance"]


def _folded(fold: steps.Fold, given: dict[str, Any]) -> tf.Tensor:
    x, (gain, shift) = given["x"], plain.gain_and_shift(given, given)
    settings = {name: fold.convolution.get_attr(name) for name in _CONVOLUTION_SETTINGS}
    v = tf.raw_ops.Conv2D(input=x, filter=tf.cast(fold.weights * gain, x.dtype), **settings)
    v = tf.nn.bias_add(v, tf.cast(shift, x.dtype), settings["data_format"].decode())
    if x.dtype == gain.dtype:
        return v
    # The function may be differentiated later after all. Unless it is, XLA drops the unfolded ops.
    unfolded = plain.normalize_as_stock(given | {"x": fold.convolution.outputs[0]}, given)
    return _with_gradient_of(unfolded, v)


@tf.custom_gradient
def _with_gradient_of(other: tf.Tensor, value: tf.Tensor) -> tuple[tf.Tensor, Any]:
    return tf.identity(value), lambda dy: (dy, None)


def _as_vector(bias: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(bias if bias.shape.rank == 1 else tf.reshape(bias, [-1]), dtype)


def _with_bias(bias: tf.Tensor, op: Op) -> Op:
    """The bias moves into the mean."""

    def call(x: tf.Tensor, mean: tf.Tensor, **arguments: Any) -> Sequence[tf.Tensor]:
        shift = _as_vector(bias, mean.dtype)
        if not arguments["is_training"]:
            y, _, variance, *rest = op(x=x, mean=mean - shift, **arguments)
            return y, mean, variance, *rest
        # The norm cancels the bias. Through this its gradient is zero, and not None, at no cost.
        x, _ = tf.identity_n([x, bias])
        y, new_mean, variance, batch_mean, *rest = op(x=x, mean=mean, **arguments)
        # For a bad batch, the op gives a NaN batch mean and leaves the running one alone.
        moved = new_mean + arguments["exponential_avg_factor"] * tf.stop_gradient(shift)
        return y, tf.where(tf.math.is_nan(batch_mean), new_mean, moved), variance, *rest

    return call


def _along(
    axis: int, convolution: tf.Operation, before: int, after: int
) -> tuple[list[int], slice]:
    """The padding to ask for, and the part of the result to keep.

    cuDNN pads both sides alike, so XLA copies the images for any other padding. With a stride, it is
    cheaper to pad more, and to cut the smaller result.
    """
    as_given = [before, after], slice(None)
    stride, dilation = (convolution.get_attr(name)[axis] for name in ("strides", "dilations"))
    if convolution.type != "DepthwiseConv2dNative" or before == after or stride < 2 or dilation > 1:
        return as_given
    size, window = convolution.inputs[0].shape[axis], convolution.inputs[1].shape[axis - 1]
    if window is None or (size - window) % stride:
        return as_given  # A further window could read values that none reads now.
    skipped = max(math.ceil((after - before) / stride), 0)
    both = before + skipped * stride
    kept = slice(skipped, skipped + convolution.outputs[0].shape[axis])
    return ([both, both], kept) if both < window else as_given


def _with_convolution(padding: steps.Padding, op: Op) -> Op:
    convolution = padding.convolution
    vertical, rows = _along(1, convolution, *padding.zeros[:2])
    horizontal, columns = _along(2, convolution, *padding.zeros[2:])

    def call(**arguments: Any) -> Sequence[tf.Tensor]:
        y, *statistics = op(**arguments)
        result = getattr(tf.raw_ops, convolution.type)(
            input=y,
            filter=convolution.inputs[1],
            strides=convolution.get_attr("strides"),
            dilations=convolution.get_attr("dilations"),
            padding="EXPLICIT",
            explicit_paddings=[0, 0, *vertical, *horizontal, 0, 0],
        )
        return result[:, rows, columns], *statistics

    return call
