"""A norm with given statistics under XLA: plain ops, which XLA fuses, backward too.

Without XLA our op is faster than TensorFlow's bias kernels.
"""

from collections.abc import Iterator

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import layout
from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.scene import Scene


def suits_plain_ops(chain: Chain) -> bool:
    return _tensorflow.is_under_xla() and chain.is_native and not (chain.is_training or chain.pools)


def into_plain_ops(chain: Chain, _: Scene) -> Iterator[steps.Offer]:
    if suits_plain_ops(chain):
        yield steps.PlainOps()


def into_convolution(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    """The norm's scale goes into the weights, anew in each step. cuDNN takes the rest as a bias."""
    x, passed = scene.behind(chain.x)
    if not chain.step(steps.PlainOps) or x.op.type != "Conv2D":
        return
    if chain.channel_axes != [1 if x.op.get_attr("data_format") == b"NCHW" else 3]:
        return
    # In these two cases XLA still makes a pass over the result, and folding only adds to that.
    activation = chain.step(steps.Activation)
    if activation and activation.word != "relu":
        return
    if layout.axis_in_memory(x, chain.channel_axes) == 1:
        return
    weights = _unrounded(x.op.inputs[1], scene)
    is_differentiated = id(x) in scene.recorded or _tensorflow.is_any_tape_recording()
    if x.dtype == tf.float16:
        yield steps.Refusal(x.op, "the scaled weights could overflow float16")
    elif x.dtype == tf.bfloat16 and (is_differentiated or weights.dtype == x.dtype):
        yield steps.Refusal(
            x.op, "in bfloat16, the scaled weights or their gradient would lose digits"
        )
    else:
        yield steps.Fold(ops=(*passed, x.op), x=x.op.inputs[0], convolution=x.op, weights=weights)


def _unrounded(weights: tf.Tensor, scene: Scene) -> tf.Tensor:
    """The float32 weights behind bfloat16 ones. Rounding twice would double the error."""
    cast = scene.behind(weights)[0].op
    is_rounded = weights.dtype == tf.bfloat16 and cast.type == "Cast"
    return cast.inputs[0] if is_rounded and cast.inputs[0].dtype == tf.float32 else weights
