"""What the pass knows of a graph beyond its ops, and how it walks from op to op."""

import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from tf_fused_bn._ops.target import Target


def scalar(value: tf.Tensor) -> float | None:
    known = tf.get_static_value(value) if value.shape.rank == 0 else None
    return None if known is None else float(known)


def is_same_shape(a: tf.Tensor, b: tf.Tensor) -> bool:
    """As far as the graph knows. set_shape may have told it more of one than of the other."""
    return None not in (a.shape.rank, b.shape.rank) and a.shape.as_list() == b.shape.as_list()


def _passes_on(op: tf.Operation, value: tf.Tensor) -> bool:
    """Whether the op gives `value` as it is, as Dropout does in inference."""
    if len(op.outputs) != 1 or op.outputs[0].dtype != value.dtype:
        return False
    if op.type == "Reshape":
        is_same = value.shape.is_fully_defined() and value.shape == op.outputs[0].shape
        return bool(is_same) and op.inputs[0] is value
    return op.type in ("Identity", "Cast")


def _image_zeros(pad: tf.Operation) -> list[int] | None:
    counts = tf.get_static_value(pad.inputs[1])
    if counts is None or counts.shape != (4, 2) or counts[[0, 3]].any():
        return None
    if any(scalar(fill) != 0 for fill in pad.inputs[2:]):
        return None
    return [int(count) for count in counts[1:3].ravel()]


@dataclasses.dataclass(frozen=True)
class Route:
    """From a value to an op that reads it, perhaps through a Pad."""

    ops: tuple[tf.Operation, ...]  # On the way, and then the reader.
    value: tf.Tensor  # What the reader gets.
    is_padded: bool = False
    # Top, bottom, left and right. None if there is no Pad, or it does more than put zeros there.
    zeros: list[int] | None = None
    constants: tuple[tf.Tensor, ...] = ()

    @property
    def reader(self) -> tf.Operation:
        return self.ops[-1]


@dataclasses.dataclass(frozen=True)
class Scene:
    """Each set holds the ids of tensors.

    Attributes:
        protected: A tape watches them, or has been asked for their gradient.
        recorded: They are on the tape that is being asked for a gradient.
        returned: The function returns them. That is known only once it is complete.
    """

    target: Target
    protected: frozenset[int] = frozenset()
    recorded: frozenset[int] = frozenset()
    returned: frozenset[int] = frozenset()

    def may_differentiate(self, norm: tf.Operation) -> bool:
        return bool(norm.get_attr("is_training")) or id(norm.outputs[0]) in self.recorded

    def readers(self, value: tf.Tensor) -> list[tf.Operation]:
        """But for the unused Identity that tf.custom_gradient leaves on each argument."""
        return [
            op
            for op in value.consumers()
            if op.type != "Identity"
            or op.outputs[0].consumers()
            or id(op.outputs[0]) in self.returned
        ]

    def ahead(self, value: tf.Tensor) -> tuple[tf.Tensor, tuple[tf.Operation, ...]]:
        """The value past the ops that only pass it on, and those ops."""
        passed = []
        while len(readers := self.readers(value)) == 1 and _passes_on(readers[0], value):
            passed.append(readers[0])
            value = readers[0].outputs[0]
        return value, tuple(passed)

    def behind(self, value: tf.Tensor) -> tuple[tf.Tensor, tuple[tf.Operation, ...]]:
        """Likewise, where a value came from."""
        passed = []
        while (inputs := value.op.inputs) and _passes_on(value.op, inputs[0]):
            if not is_same_shape(value, inputs[0]):
                break
            passed.append(value.op)
            value = inputs[0]
        return value, tuple(passed)

    def unrounded(self, weights: tf.Tensor) -> tuple[tf.Tensor, tuple[tf.Operation, ...]]:
        """The float32 values behind 16-bit ones, if there are any, and the ops in between."""
        value, passed = self.behind(weights)
        cast = value.op
        if weights.dtype.size == 2 and cast.type == "Cast" and cast.inputs[0].dtype == tf.float32:
            return cast.inputs[0], (*passed, cast)
        return weights, ()

    def routes(self, start: tf.Tensor) -> Iterator[Route]:
        """To each op that reads the value, and to each that reads it padded."""
        value, passed = self.ahead(start)
        for op in value.consumers():
            if op.type not in ("Pad", "PadV2") or op.inputs[0] is not value:
                yield Route((*passed, op), value)
                continue
            padded, beyond = self.ahead(op.outputs[0])
            for reader in padded.consumers():
                ops = *passed, op, *beyond, reader
                yield Route(ops, padded, True, _image_zeros(op), tuple(op.inputs[2:]))
