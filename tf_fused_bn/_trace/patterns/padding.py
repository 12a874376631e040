"""Under XLA, zero padding between the norm and a convolution becomes that convolution's own.

XLA cannot fuse the slice that is the padding's gradient into our op, so it would copy the tensor.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops.operands import Op
from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.scene import Route, Scene


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Padding(steps.Step):
    depth = steps.Depth.AFTER

    convolution: tf.Operation
    zeros: list[int]
    word: str = "padding"

    def around(self, op: Op) -> Op:
        convolution = self.convolution
        vertical, rows = _along(1, convolution, *self.zeros[:2])
        horizontal, columns = _along(2, convolution, *self.zeros[2:])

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


def match(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    if not chain.is_training or not scene.target.is_xla:
        return
    for route in scene.routes(chain.result):
        if route.zeros is None or not _can_pad(route):
            continue
        if not chain.result.shape[1:3].is_fully_defined():
            yield steps.Refusal(route.reader, "XLA may pad images of unknown size")
            continue
        yield Padding(
            ops=route.ops,
            result=route.reader.outputs[0],
            constants=route.constants,
            convolution=route.reader,
            zeros=route.zeros,
        )


def _can_pad(route: Route) -> bool:
    op = route.reader
    if op.type not in ("Conv2D", "DepthwiseConv2dNative") or op.inputs[1] is route.value:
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
    if window is None or (size - window) % stride:
        return as_given  # A further window could read values that none reads now.
    skipped = max(math.ceil((after - before) / stride), 0)
    both = before + skipped * stride
    kept = slice(skipped, skipped + convolution.outputs[0].shape[axis])
    return ([both, both], kept) if both < window else as_given
