"""What a pattern returns: a step that the op could take over, or a refusal."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, ClassVar

import tensorflow as tf

from tf_fused_bn._ops.operands import Op


@dataclasses.dataclass(frozen=True)
class Refusal:
    neighbour: tf.Operation
    reason: str


class Depth(enum.IntEnum):
    """The order in which steps wrap the op, from the inside out."""

    INSTEAD = enum.auto()  # Other ops take its place.
    LAYOUT = enum.auto()  # Inside this, tensors lie as XLA wants them.
    OPERANDS = enum.auto()
    BEFORE = enum.auto()  # Work on the way to those operands.
    AFTER = enum.auto()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """Some of the graph's ops, and how the replacement does their work.

    Attributes:
        word: What the log calls it, if anything.
        ops: All that it covers. The log names the last if the step is refused.
        x: What they read, if they come before the norm.
        result: What they give, if they come after it.
        further_result: A value on the way to that, which other ops read too. The op gives it last.
        constants: What they read besides, and the replacement does not.
        overridden: Those of them whose custom gradient the pattern has checked.
        name: Its row of cc/tf/steps.h, if it needs the private op.
        arguments: What it sets in the op's call.
    """

    depth: ClassVar[Depth] = Depth.OPERANDS

    word: str = ""
    ops: tuple[tf.Operation, ...] = ()
    x: tf.Tensor | None = None
    result: tf.Tensor | None = None
    further_result: tf.Tensor | None = None
    constants: tuple[tf.Tensor, ...] = ()
    overridden: tuple[tf.Operation, ...] = ()
    name: str | None = None
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def around(self, op: Op) -> Op:
        """For a step that needs new ops beside ours. They are added only when this is called."""
        return op

    def as_further_result(self, given: tf.Tensor) -> tf.Tensor:
        """From the op's last output."""
        return given


Offer = Step | Refusal
