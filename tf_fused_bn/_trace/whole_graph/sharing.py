"""With several replicas, gives a call the whole GPU where no all-reduce can run beside it.

Our fastest kernels need all of it, and would wait for an all-reduce to end. But in most steps each
all-reduce waits for the call, as that of the gradients does, or the call waits for it.
"""

import collections
import graphlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import names, replicas
from tf_fused_bn._trace.edits import ClearFlag, Edit
from tf_fused_bn._trace.whole_graph.traced import Traced, ancestors

_COLLECTIVES = ("Nccl", "Collective")


def free_devices(traced: Traced) -> Iterator[Edit]:
    ours = [op for op in traced.ops(*names.BATCH_NORMS) if op.get_attr("shares_device")]
    # One replica's own function does not show what its caller runs beside it.
    if not ours or replicas.count() > 1 or replicas.uses_horovod():
        return
    ops = traced.graph.get_operations()
    bits = {op: 1 << i for i, op in enumerate(filter(_communicates, ops))}
    ordered_with = _ordered_with(ops, bits)
    for op in ours:
        beside = (other for other, bit in bits.items() if not ordered_with[op] & bit)
        if not any(_may_share_device(op, other) for other in beside):
            yield ClearFlag(op, "shares_device")


def _ordered_with(
    ops: list[tf.Operation], bits: dict[tf.Operation, int]
) -> dict[tf.Operation, int]:
    """For each op, the bits of those that it waits for, and of those that wait for it."""
    earlier = ancestors(ops)
    order = list(graphlib.TopologicalSorter(earlier).static_order())
    before, after = collections.defaultdict(int, bits), collections.defaultdict(int, bits)
    for op in order:
        for source in earlier[op]:
            before[op] |= before[source]
    for op in reversed(order):
        for source in earlier[op]:
            after[source] |= after[op]
    return {op: before[op] | after[op] for op in ops}


def _communicates(op: tf.Operation) -> bool:
    return op.type.startswith(_COLLECTIVES) or any(
        _communicates(inner) for graph in _called_graphs(op) for inner in graph.get_operations()
    )


def _called_graphs(op: tf.Operation) -> Iterator[Any]:
    for attribute in op.op_def.attr:
        if attribute.type in ("func", "list(func)"):
            for function in tf.nest.flatten(op.get_attr(attribute.name)):
                yield _tensorflow.graph_of_function(op.graph, function.name)


def _may_share_device(op: tf.Operation, other: tf.Operation) -> bool:
    """A function may run its ops anywhere."""
    own, others = map(tf.DeviceSpec.from_string, (op.device, other.device))
    is_known = other.type.startswith(_COLLECTIVES) and None not in (
        own.device_index,
        others.device_index,
    )
    return not is_known or (own.device_type, own.device_index) == (
        others.device_type,
        others.device_index,
    )
