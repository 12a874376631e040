"""Turns a chain into the ops that replace it. Each step says what it adds, and this their order."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import operands, private
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.operands import Op
from tf_fused_bn._trace.chain import Chain, label


@dataclasses.dataclass(frozen=True, eq=False)
class Replacement:
    chain: Chain
    ops: list[tf.Operation]
    # Each old tensor, and the new one that takes its place.
    results: list[tuple[tf.Tensor, tf.Tensor]]
    running_statistics: list[tuple[tf.Tensor, tf.Tensor]]


def build(chain: Chain) -> Replacement:
    """Adds the replacement to the graph, beside the old ops. Nothing reads it yet."""
    graph = chain.norm.graph
    with _tensorflow.added_ops(graph) as ops:
        with _tensorflow.beside(chain.norm), graph.name_scope(f"{label(chain.norm)}/fused/"):
            y, mean, variance, *rest = _op(chain)(**_arguments(chain))
            results = [(chain.result, y)] + [
                (step.further_result, step.as_further_result(rest[-1]))
                for step in chain.steps
                if step.further_result is not None
            ]
    for old, new in results:
        new.set_shape(old.shape)
    statistics = list(zip(chain.running_statistics, (mean, variance), strict=True))
    return Replacement(chain, ops, results, statistics)


def _arguments(chain: Chain) -> dict[str, Any]:
    found = operands.inputs(chain.norm) | operands.attributes(chain.norm) | {"x": chain.x}
    for step in chain.steps:
        found |= step.arguments
    own = operands.steps(chain.norm) or ["norm"]
    found["steps"] = [*own, *(step.name for step in chain.steps if step.name)]
    return found | {"float64_bits": operands.float64_bits(found, chain.x.dtype)}


def _op(chain: Chain) -> Op:
    def ours(steps: Sequence[str], **arguments: Any) -> Sequence[tf.Tensor]:
        if len(steps) > 1:
            return private.forward(steps, **arguments)
        released: Op = getattr(raw_ops, chain.norm.type)
        return released(**arguments)

    op: Op = ours
    for step in sorted(chain.steps, key=lambda step: step.depth):
        op = step.around(op)
    return op
