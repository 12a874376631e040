"""Under XLA, zero padding between the norm and a convolution becomes that convolution's own.

XLA cannot fuse the slice that is the padding's gradient into our op, so it would copy the tensor.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops.broadcasting import Op
from tf_fused_bn._trace.chain import Chain

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")


def match(chain: Chain) -> None:
    if not chain.attributes["is_training"] or not _tensorflow.is_under_xla():
        return
    value, passed = chain.ahead()
    for pad in value.consumers():
        if pad.type != "Pad" or pad.inputs[0] is not value or not (zeros := image_zeros(pad)):
            continue
        padded, beyond = chain.ahead(pad.outputs[0])
        for reader in padded.consumers():
            ops = [*passed, pad, *beyond, reader]
            if _can_pad(reader, padded) and chain.take(reader, ops, reader.outputs[0]):
                chain.wrappers.append(functools.partial(_with_convolution, reader, zeros))
                chain.words.append("padding")
                return


def image_zeros(pad: tf.Operation) -> list[int]:
    """Top, bottom, left and right. Empty if it pads along any other axis."""
    counts = tf.get_static_value(pad.inputs[1])
    if counts is None or counts.shape != (4, 2) or counts[[0, 3]].any():
        return []
    return [int(count) for count in counts[1:3].ravel()]


def _can_pad(op: tf.Operation, images: tf.Tensor) -> bool:
    if op.type not in _CONVOLUTIONS or op.inputs[1] is images:
        return False
    return (op.get_attr("padding"), op.get_attr("data_format")) == (b"VALID", b"NHWC")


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
    if size is None or window is None or (size - window) % stride:
        return as_given  # A further window could read values that none reads now.
    skipped = max(math.ceil((after - before) / stride), 0)
    both = before + skipped * stride
    kept = slice(skipped, skipped + convolution.outputs[0].shape[axis])
    return ([both, both], kept) if both < window else as_given


def _with_convolution(convolution: tf.Operation, zeros: list[int], op: Op) -> Op:
    vertical, rows = _along(1, convolution, *zeros[:2])
    horizontal, columns = _along(2, convolution, *zeros[2:])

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
