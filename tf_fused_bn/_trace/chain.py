"""One of our ops in a graph, the neighbours that patterns have matched, and what replaces them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import library, operands
from tf_fused_bn._ops.broadcasting import Op
from tf_fused_bn._ops.library import raw_ops

FORWARD_OPS: dict[str, Op] = {
    "FusedBatchNormEx": raw_ops.fused_batch_norm_ex,
    "FusedBatchNormExNormalize": raw_ops.fused_batch_norm_ex_normalize,
}
_HARMLESS_ATTRIBUTES = {"_output_shapes"}


def label(op: tf.Operation) -> str:
    """Its scope, which is a layer's name, or else its own name."""
    return str(op.name.rpartition("/")[0] or op.name)


def scalar(value: tf.Tensor) -> float | None:
    known = tf.get_static_value(value) if value.shape.rank == 0 else None
    return None if known is None else float(known)


def _passes_on(op: tf.Operation, value: tf.Tensor) -> bool:
    """Whether the op gives `value` as it is, as Dropout does in inference."""
    if len(op.outputs) != 1 or op.outputs[0].dtype != value.dtype:
        return False
    if op.type == "Reshape":
        is_same = value.shape.is_fully_defined() and value.shape == op.outputs[0].shape
        return bool(is_same) and op.inputs[0] is value
    return op.type in ("Identity", "Cast")


class Claims:
    """What the chains of one graph must respect."""

    def __init__(self) -> None:
        self.taken: set[tf.Operation] = set()
        self.protected: dict[int, tf.Tensor] = {}  # Their gradients may be asked for. By id.
        self.returned: set[int] = set()


class Chain:
    def __init__(self, norm: tf.Operation, claims: Claims) -> None:
        self.norm, self._claims = norm, claims
        self.inputs, self.attributes = operands.inputs(norm), operands.attributes(norm)
        self.results = operands.by_output(norm, norm.outputs)
        self.result: tf.Tensor = self.results["y"]  # The last value that the chain computes.
        self.ops = [norm]
        # The replacement has no counterpart of these, so no gradient would reach them.
        self.hidden: list[tf.Tensor] = []
        # Patterns change `inputs` and `attributes`, and may replace or wrap the op.
        self.op: Op = FORWARD_OPS[norm.type]
        self.wrappers: list[Callable[[Op], Op]] = []
        self.words = ["norm"]
        self.left_apart: list[tuple[tf.Operation, str]] = []
        self.replacement: dict[str, tf.Tensor] = {}
        self.new_ops: list[tf.Operation] = []
        self.is_changed = False
        self.linked_tapes: set[Any] = set()  # Those whose gradient goes through the replacement.

    @property
    def is_synchronized(self) -> bool:
        return bool(self.norm.type != "FusedBatchNormEx")

    @property
    def is_native(self) -> bool:
        return bool(library.traits(self.attributes["backend"]).is_native)

    @property
    def channel_axes(self) -> list[int]:
        rank = self.inputs["x"].shape.rank
        return [axis % rank for axis in self.attributes["axis"]]

    def readers(self, value: tf.Tensor) -> list[tf.Operation]:
        """But for the unused Identity that tf.custom_gradient leaves on each argument."""
        return [
            op
            for op in value.consumers()
            if op.type != "Identity"
            or op.outputs[0].consumers()
            or id(op.outputs[0]) in self._claims.returned
        ]

    def ahead(self, start: tf.Tensor | None = None) -> tuple[tf.Tensor, list[tf.Operation]]:
        """The result, past the ops that only pass it on, and those ops."""
        value, passed = self.result if start is None else start, []
        while len(readers := self.readers(value)) == 1 and _passes_on(readers[0], value):
            passed.append(readers[0])
            value = readers[0].outputs[0]
        return value, passed

    def behind(self, value: tf.Tensor) -> tuple[tf.Tensor, list[tf.Operation]]:
        """Likewise, where a value came from."""
        passed = []
        while value.op.inputs and _passes_on(value.op, value.op.inputs[0]):
            passed.append(value.op)
            value = value.op.inputs[0]
        return value, passed

    def take(
        self,
        neighbour: tf.Operation,
        ops: Sequence[tf.Operation],
        result: tf.Tensor | None = None,
        constants: Iterable[tf.Tensor] = (),
        obstacle: str | None = None,
        overridden: Sequence[tf.Operation] = (),
    ) -> bool:
        """Makes `ops` part of the chain if that is safe, and else notes why `neighbour` stays apart.

        Args:
            result: The chain's new last value, if the ops come after it.
            constants: What they read besides, and the replacement does not.
            obstacle: A reason of the pattern's own to leave them.
            overridden: Those of them whose custom gradient the pattern has checked.
        """
        if not self._claims.taken.isdisjoint(ops):
            return False
        inner = [value for op in ops for value in op.outputs if value is not result]
        if result is not None:
            inner.append(self.result)
        members = {*self.ops, *ops}
        obstacle = obstacle or self._why_needed(inner, constants, members)
        for op in (self.norm, *ops):
            obstacle = obstacle or self._why_special(op, op in overridden)
        if obstacle:
            self.left_apart.append((neighbour, obstacle))
            return False
        self._claims.taken.update(ops)
        self.ops += ops
        self.hidden += [*inner, *constants]
        self.result = self.result if result is None else result
        self.is_changed = True
        return True

    def _why_needed(
        self, inner: list[tf.Tensor], constants: Iterable[tf.Tensor], members: set[tf.Operation]
    ) -> str | None:
        if any(id(value) in self._claims.protected for value in (*inner, *constants)):
            return "a tape watches a value in between, or is asked for its gradient"
        for value in inner:
            if id(value) in self._claims.returned:
                return "something else reads the value: the function returns it"
            for reader in self.readers(value):
                if reader not in members:
                    return f"something else reads the value: {reader.name}"
        return None

    def _why_special(self, op: tf.Operation, may_override: bool) -> str | None:
        if op.control_inputs or _tensorflow.control_readers(op):
            return f"{op.name} has control dependencies"
        if op.device != self.norm.device:
            return f"{op.name} is on another device"
        private = {name for name in op.node_def.attr if name.startswith("_")} - _HARMLESS_ATTRIBUTES
        if "_gradient_op_type" in private or _tensorflow.has_gradient_function(op):
            if not may_override:
                return f"{op.name} has a gradient of its own"
            private.discard("_gradient_op_type")
        return f"{op.name} has the attribute {min(private)}" if private else None

    def can_be_replaced(self) -> bool:
        """For a pattern that changes the op alone."""
        return self._why_special(self.norm, False) is None

    def build(self) -> None:
        """Adds the replacement to the graph, beside the old ops. Nothing reads it yet."""
        graph = self.norm.graph
        op = functools.reduce(lambda inner, wrap: wrap(inner), self.wrappers, self.op)
        attributes: dict[str, Any] = self.attributes
        attributes["float64_bits"] = operands.float64_bits(attributes, self.inputs["x"].dtype)
        with (
            _tensorflow.unrecorded(),
            graph.control_dependencies(None),
            graph.device(None),
            graph.device(self.norm.device or None),
            graph.name_scope(f"{label(self.norm)}/fused/"),
        ):
            y, mean, variance, *_ = op(**self.inputs, **attributes)
        y.set_shape(self.result.shape)
        self.replacement = {"y": y, "running_mean": mean, "running_variance": variance}
