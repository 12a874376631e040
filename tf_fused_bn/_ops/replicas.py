"""Synchronized training on tf.distribute: the phases, around one all-reduce each way."""

import contextvars
import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops.library import raw_ops

# Whether what is being traced ends before any all-reduce starts.
RUNS_ALONE = contextvars.ContextVar("runs_alone", default=False)


def count() -> int:
    """How many replicas run this code in step."""
    context = tf.distribute.get_replica_context()
    return int(context.num_replicas_in_sync) if context else 1


def uses_horovod() -> bool:
    """Each of its processes sees no strategy, and starts all-reduces during backward."""
    return "horovod.tensorflow" in sys.modules


def share_devices() -> bool:
    """Whether all-reduces may run beside our kernels."""
    has_others = tf.distribute.get_strategy().num_replicas_in_sync > 1
    return uses_horovod() or has_others and not RUNS_ALONE.get()


def require() -> None:
    if count() == 1:
        raise RuntimeError(
            "The gradient of a synchronized batch norm needs every replica: take it inside the "
            "function that strategy.run calls."
        )


def add_up(value: tf.Tensor) -> tf.Tensor:
    return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, value)


def gather(partial: tf.Tensor) -> tf.Tensor:
    """Stacks every replica's partial. Each adds zeros to the others' slots, so the sum is exact."""
    own = tf.distribute.get_replica_context().replica_id_in_sync_group
    is_own = tf.equal(tf.range(count()), tf.cast(own, tf.int32))
    slots = tf.where(is_own[:, None, None], partial, tf.zeros_like(partial))
    return add_up(slots)


def forward(**arguments: Any) -> Sequence[tf.Tensor]:
    """FusedBatchNormEx over all replicas' batches."""
    moments = gather(raw_ops.fused_batch_norm_ex_moments(**arguments))
    results: Sequence[tf.Tensor] = raw_ops.fused_batch_norm_ex_normalize(
        **arguments, replica_moments=moments
    )
    return results


def backward(**arguments: Any) -> Sequence[tf.Tensor]:
    """FusedBatchNormGradEx likewise. The parameter gradients are this replica's share."""
    sums, dscale, doffset = raw_ops.fused_batch_norm_ex_gradient_sums(**arguments)
    dx, dz = raw_ops.fused_batch_norm_ex_input_gradient(
        **arguments, replica_sums=gather(tf.stop_gradient(sums))
    )
    return dx, dz, dscale, doffset
