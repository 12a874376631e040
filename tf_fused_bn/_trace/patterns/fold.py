"""A norm with given statistics under XLA: plain ops, which XLA fuses, backward too.

After a convolution, the gain goes into its kernel, anew in each step. cuDNN then takes what is left
as a bias. Without XLA our op is faster than TensorFlow's bias kernels.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import broadcasting, plain
from tf_fused_bn._trace.chain import Chain

_SETTINGS = ("strides", "padding", "explicit_paddings", "data_format", "dilations")


def match(chain: Chain) -> None:
    if chain.attributes["is_training"] or not _tensorflow.is_under_xla() or not chain.is_native:
        return
    if len(chain.channel_axes) != 1 or chain.attributes["pool_window"]:
        return
    if not chain.can_be_replaced():
        return
    if broadcasting.broadcasting in chain.wrappers:  # A plain add does that itself.
        chain.wrappers.remove(broadcasting.broadcasting)
    chain.op, chain.is_changed = functools.partial(_in_plain_ops, None), True
    x, passed = chain.behind(chain.inputs["x"])
    if x.op.type != "Conv2D":
        return
    axis = 1 if x.op.get_attr("data_format") == b"NCHW" else 3
    if chain.channel_axes == [axis] and chain.take(x.op, [*passed, x.op]):
        chain.op = functools.partial(_in_plain_ops, x.op)
        chain.words.insert(0, "convolution")


def _in_plain_ops(convolution: tf.Operation | None, **given: Any) -> Sequence[tf.Tensor]:
    x = given["x"]
    gain, shift = plain.gain_and_shift(given, given)
    if convolution is None:
        after = [1] * (x.shape.rank - 1 - given["axis"][0] % x.shape.rank)
        gain, shift = (tf.reshape(vector, [-1, *after]) for vector in (gain, shift))
        v = tf.cast(tf.cast(x, gain.dtype) * gain + shift, x.dtype)
    else:
        images, kernel = convolution.inputs
        settings = {name: convolution.get_attr(name) for name in _SETTINGS}
        folded = tf.cast(tf.cast(kernel, gain.dtype) * gain, x.dtype)
        v = tf.raw_ops.Conv2D(input=images, filter=folded, **settings)
        v = tf.nn.bias_add(v, tf.cast(shift, x.dtype), settings["data_format"].decode())
    return plain.finish(v, given["side_input"], given), given["mean"], given["variance"]
