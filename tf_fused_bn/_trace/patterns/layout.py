"""Under XLA, the op runs in the layout of the convolution before it."""

import dataclasses
from collections.abc import Iterator

from tf_fused_bn._ops import layout
from tf_fused_bn._ops.operands import Op
from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.patterns import fold
from tf_fused_bn._trace.scene import Scene


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Layout(steps.Step):
    depth = steps.Depth.LAYOUT

    axis: int

    def around(self, op: Op) -> Op:
        return layout.with_channels_at(self.axis, op)


def match(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    if chain.step(fold.PlainOps):
        return
    if axis := layout.better_axis(chain.x, chain.channel_axes, scene.target):
        yield Layout(axis=axis)
