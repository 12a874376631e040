"""Under XLA, runs the op in the layout that XLA gives the convolution before it.

XLA picks that itself, whatever the model says, and would transpose each tensor on its way into our
op and out. So the op is called between transposes of our own, which XLA cancels against its own.
"""

import collections
import os
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops.operands import Op
from tf_fused_bn._ops.target import Capability, Target

_AMPERE, _HOPPER = (8, 0), (9, 0)
_CONVOLUTIONS = (
    *("Conv2D", "Conv2DBackpropInput", "DepthwiseConv2dNative"),
    *("Conv3D", "Conv3DBackpropInputV2"),
)
_HAVE_OWN_LAYOUT = ("Reshape", "Transpose", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
_MOST_STEPS = 64


def _flag(name: str) -> bool:
    values = re.findall(rf"--{name}(?:=(\w+))?(?!\w)", os.environ.get("XLA_FLAGS", ""))
    return bool(values) and values[-1].lower() not in ("false", "0")


def is_channels_first(dtype: tf.DType, dimensions: int, gpu: Capability | None) -> bool:
    """The rule of XLA's HeuristicLayoutAssignment. `dimensions` counts the spatial ones."""
    if gpu is None:
        return False
    if _flag("xla_gpu_force_conv_nchw"):
        return True
    if _flag("xla_gpu_force_conv_nhwc"):
        return False
    if dtype == tf.float64 or dimensions > 2:
        return True
    return bool(dtype == tf.float32 and gpu < _HOPPER or dtype == tf.bfloat16 and gpu < _AMPERE)


def _convolution_before(x: tf.Tensor) -> tf.Operation | None:
    """The nearest, through ops that take on its layout."""
    waiting = collections.deque([x])
    for _ in range(_MOST_STEPS):
        if not waiting:
            break
        op = waiting.popleft().op
        if op.type in _CONVOLUTIONS:
            return op
        if op.type not in _HAVE_OWN_LAYOUT:
            waiting += [value for value in op.inputs if (value.shape.rank or 0) >= x.shape.rank]
    return None


def axis_in_memory(x: tf.Tensor, axes: Sequence[int], target: Target) -> int | None:
    """Where XLA keeps x's channels, if a convolution decides that."""
    rank = x.shape.rank
    if not target.is_xla or rank not in (3, 4, 5):
        return None
    convolution = _convolution_before(x)
    if convolution is None:
        return None
    own = 1 if convolution.get_attr("data_format").startswith(b"NC") else rank - 1
    if [axis % rank for axis in axes] != [own]:
        return None
    is_first = is_channels_first(convolution.outputs[0].dtype, rank - 2, target.gpu_of(convolution))
    return 1 if is_first else int(rank) - 1


def better_axis(x: tf.Tensor, axes: Sequence[int], target: Target) -> int | None:
    """Likewise, but only if that is not where x has them."""
    axis = axis_in_memory(x, axes, target)
    return None if axis is None or axis == axes[0] % x.shape.rank else axis


def with_channels_at(better: int, op: Op) -> Op:
    def call(
        x: tf.Tensor, side_input: list[tf.Tensor], axis: Sequence[int], **arguments: Any
    ) -> Sequence[tf.Tensor]:
        order = list(range(x.shape.rank))
        order.insert(better, order.pop(axis[0]))
        x, *sides = (tf.transpose(value, order) for value in (x, *side_input))
        results = op(x=x, side_input=sides, axis=[better], **arguments)
        back = [order.index(i) for i in range(len(order))]
        return [tf.transpose(v, back) if v.shape.rank == len(order) else v for v in results]

    return call
