"""Under XLA, holds the small work on gradients and statistics back until backward is over.

XLA launches a run of five or more small kernels as one. It would put each loss-scale check and each
update right behind its operand, where our op leaves runs that are shorter than that. A CPU that
launches each alone then falls behind the GPU.
"""

import math

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import names, operands
from tf_fused_bn._trace.whole_graph.traced import Traced, ancestors

_BRANCHES = ("If", "StatelessIf")
_MOST_BYTES = 2**20  # A larger update takes about as long as its launch.
_TYPICAL_SIZE = 32  # Of an unknown batch, height or width.


def gather(traced: Traced) -> None:
    if not _tensorflow.is_under_xla() or not traced.gradients:
        return
    norms = [op for op in traced.ops(*names.NORMS, names.BLOCK) if op.get_attr("is_training")]
    # Backward frees a norm's input for each layer's gradients that it keeps.
    limit = min([_MOST_BYTES, *(_bytes(op.inputs[0]) for op in norms)])
    groups = [
        [_origin(g) for g in gradients if tf.is_symbolic_tensor(g) and _may_wait(g, limit)]
        for gradients in traced.gradients
    ]
    groups[-1] += _means_that_get_a_bias(norms)
    for values in groups:
        _hold_back([value for value in values if value.op.type != "Const"])


def _bytes(value: tf.Tensor) -> int:
    sizes = value.shape.as_list() if value.shape.rank else []
    return int(value.dtype.size * math.prod(size or _TYPICAL_SIZE for size in sizes))


def _may_wait(gradient: tf.Tensor, limit: int) -> bool:
    """What a branch takes, as loss scaling's does, is kept until then anyway."""
    is_kept = any(op.type in _BRANCHES for op in gradient.consumers())
    return bool(gradient.shape.is_fully_defined()) and (is_kept or _bytes(gradient) <= limit)


def _origin(gradient: tf.Tensor) -> tf.Tensor:
    """A cast would be one more kernel."""
    while gradient.op.type in ("Cast", "Reshape") and gradient.op.inputs[0].dtype.is_floating:
        gradient = gradient.op.inputs[0]
    return gradient


def _means_that_get_a_bias(norms: list[tf.Operation]) -> list[tf.Tensor]:
    means = (operands.by_output(op, op.outputs)["running_mean"] for op in norms)
    return [mean for mean in means if any(op.type == "AddV2" for op in mean.consumers())]


def _hold_back(values: list[tf.Tensor]) -> None:
    if len(values) < 2:
        return
    early = ancestors([value.op for value in values])  # These cannot wait for what they lead to.
    readers = [[op for op in value.consumers() if op not in early] for value in values]
    with _tensorflow.beside(values[0].op):
        together = _tensorflow.xla_barrier(values)
    for old, new, ops in zip(values, together, readers, strict=True):
        for op in ops:
            _tensorflow.replace_input(op, old, new)
