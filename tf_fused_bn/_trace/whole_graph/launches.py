"""Under XLA, holds the small work on gradients back until backward is over.

XLA launches a run of five or more small kernels as one. It would put each loss-scale check and each
update right behind its operand, where our op leaves runs that are shorter than that. A CPU that
launches each alone then falls behind the GPU.
"""

from collections.abc import Iterator

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import names, operands
from tf_fused_bn._ops.target import Target
from tf_fused_bn._trace.edits import Edit, Replace
from tf_fused_bn._trace.whole_graph.traced import Traced, ancestors

_BRANCHES = ("If", "StatelessIf")
_MOST_BYTES = 2**20  # A larger update takes about as long as its launch.


def gather(traced: Traced) -> Iterator[Edit]:
    target = traced.target
    if not target.is_xla:
        return
    norms = [op for op in traced.ops(*names.BATCH_NORMS) if operands.gives_y(op)]
    # Backward frees a norm's input for each layer's gradients that it keeps.
    inputs = [op.inputs[0] for op in norms if op.get_attr("is_training")]
    limit = min([_MOST_BYTES, *(_bytes(x, target) for x in inputs)])
    for gradients in traced.gradients:
        small = [g for g in gradients if tf.is_symbolic_tensor(g) and _may_wait(g, limit, target)]
        yield from _hold_back([value for value in map(_origin, small) if value.op.type != "Const"])


def _bytes(value: tf.Tensor, target: Target) -> int:
    return int(value.dtype.size * target.elements(value.shape))


def _may_wait(gradient: tf.Tensor, limit: int, target: Target) -> bool:
    """What a branch takes, as loss scaling's does, is kept until then anyway."""
    is_kept = any(op.type in _BRANCHES for op in gradient.consumers())
    is_small = _bytes(gradient, target) <= limit
    return bool(gradient.shape.is_fully_defined()) and (is_kept or is_small)


def _origin(gradient: tf.Tensor) -> tf.Tensor:
    """A cast would be one more kernel."""
    while gradient.op.type in ("Cast", "Reshape") and gradient.op.inputs[0].dtype.is_floating:
        gradient = gradient.op.inputs[0]
    return gradient


def _hold_back(values: list[tf.Tensor]) -> Iterator[Edit]:
    if len(values) < 2:
        return
    early = ancestors([value.op for value in values])  # These cannot wait for what they lead to.
    readers = [[op for op in value.consumers() if op not in early] for value in values]
    with _tensorflow.beside(values[0].op):
        together = _tensorflow.xla_barrier(values)
    for old, new, ops in zip(values, together, readers, strict=True):
        for op in ops:
            yield Replace(op, old, new)
