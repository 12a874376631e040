"""What a pattern returns: a step that the op could take over, or a refusal."""

import dataclasses

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Refusal:
    neighbour: tf.Operation
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """Some of the graph's ops, and what they do.

    Attributes:
        word: What the log calls it, if anything.
        ops: All that it covers. The log names the last if the step is refused.
        x: What they read, if they come before the norm.
        result: What they give, if they come after it.
        second: A value on the way to that, which other ops read too.
        constants: What they read besides, and the replacement does not.
        overridden: Those of them whose custom gradient the pattern has checked.
    """

    word: str = ""
    ops: tuple[tf.Operation, ...] = ()
    x: tf.Tensor | None = None
    result: tf.Tensor | None = None
    second: tf.Tensor | None = None
    constants: tuple[tf.Tensor, ...] = ()
    overridden: tuple[tf.Operation, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Bias(Step):
    bias: tf.Tensor
    word: str = "bias"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Add(Step):
    side: tf.Tensor
    is_after_activation: bool
    may_broadcast: bool
    word: str = "add"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Activation(Step):
    """Its `word` is the op's name for it."""

    negative_slope: float | None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class InputActivation(Step):
    """The same, before the norm."""

    negative_slope: float | None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Gate(Step):
    """Squeeze-excite. Its `second` is the mean over each image."""

    gate: tf.Tensor
    word: str = "squeeze-excite"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Pool(Step):
    """Its `second` is the value before the pool, if a skip reads that."""

    window: int
    zeros: list[int]  # Top, bottom, left and right. None of them means SAME.
    word: str = "pool"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PlainOps(Step):
    """Stock ops take the op's place."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Fold(Step):
    convolution: tf.Operation
    weights: tf.Tensor  # The convolution's, before any rounding to 16 bits.
    word: str = "convolution"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Padding(Step):
    convolution: tf.Operation
    zeros: list[int]
    word: str = "padding"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Layout(Step):
    axis: int


Offer = Step | Refusal
