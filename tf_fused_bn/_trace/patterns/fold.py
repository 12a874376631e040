"""A norm with given statistics under XLA: plain ops, which XLA fuses, backward too.

Without XLA our op is faster than TensorFlow's bias kernels.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import layout, plain
from tf_fused_bn._ops.operands import Op, Operands
from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.scene import Scene

_CONVOLUTION_SETTINGS = ("strides", "padding", "explicit_paddings", "data_format", "dilations")


class PlainOps(steps.Step):
    depth = steps.Depth.INSTEAD

    def around(self, op: Op) -> Op:
        def call(**given: Any) -> Sequence[tf.Tensor]:
            y = plain.finish(self.normalized(given), given["side_input"], given)
            return y, given["mean"], given["variance"]

        return call

    def normalized(self, given: Operands) -> tf.Tensor:
        return plain.normalize_as_stock(given, given)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Fold(PlainOps):
    convolution: tf.Operation
    weights: tf.Tensor  # The convolution's, before any rounding to 16 bits.
    word: str = "convolution"

    def normalized(self, given: Operands) -> tf.Tensor:
        x, (gain, shift) = given["x"], plain.gain_and_shift(given, given)
        settings = {name: self.convolution.get_attr(name) for name in _CONVOLUTION_SETTINGS}
        v = tf.raw_ops.Conv2D(input=x, filter=tf.cast(self.weights * gain, x.dtype), **settings)
        v = tf.nn.bias_add(v, tf.cast(shift, x.dtype), settings["data_format"].decode())
        if x.dtype == gain.dtype:
            return v
        # The function may be differentiated later after all. If not, XLA drops the unfolded ops.
        return _with_gradient_of(super().normalized(given | {"x": self.convolution.outputs[0]}), v)


@tf.custom_gradient
def _with_gradient_of(other: tf.Tensor, value: tf.Tensor) -> tuple[tf.Tensor, Any]:
    return tf.identity(value), lambda dy: (dy, None)


def suits_plain_ops(chain: Chain, scene: Scene) -> bool:
    return scene.target.is_xla and chain.is_native and not (chain.is_training or chain.pools)


def into_plain_ops(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    if suits_plain_ops(chain, scene):
        yield PlainOps()


def into_convolution(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    """The norm's scale goes into the weights, anew in each step. cuDNN takes the rest as a bias."""
    x, passed = scene.behind(chain.x)
    if not chain.step(PlainOps) or x.op.type != "Conv2D":
        return
    if chain.channel_axes != [1 if x.op.get_attr("data_format") == b"NCHW" else 3]:
        return
    # In these two cases XLA still makes a pass over the result, and folding only adds to that.
    if chain.argument("activation") not in ("none", "relu"):
        return
    if layout.axis_in_memory(x, chain.channel_axes, scene.target) == 1:
        return
    weights, _ = scene.unrounded(x.op.inputs[1])  # Rounding twice would double the error.
    is_differentiated = id(x) in scene.recorded or _tensorflow.is_any_tape_recording()
    if x.dtype == tf.float16:
        yield steps.Refusal(x.op, "the scaled weights could overflow float16")
    elif x.dtype == tf.bfloat16 and (is_differentiated or weights.dtype == x.dtype):
        yield steps.Refusal(
            x.op, "in bfloat16, the scaled weights or their gradient would lose digits"
        )
    else:
        yield Fold(ops=(*passed, x.op), x=x.op.inputs[0], convolution=x.op, weights=weights)
