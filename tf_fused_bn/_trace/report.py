"""What the logger says of a traced function."""

import collections
import functools
import logging
import re
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops import operands, tracing
from tf_fused_bn._trace import leftovers
from tf_fused_bn._trace.chain import Chain, label

LOG = logging.getLogger("tf_fused_bn")


def _kind(chain: Chain) -> str:
    """Such as "bias + norm + relu"."""
    before = [step.word for step in reversed(chain.steps) if step.x is not None]
    after = [step.word for step in chain.steps if step.result is not None]
    return " + ".join([*before, "group norm" if chain.is_grouped else "norm", *after])


def _layer(norm: tf.Operation) -> int:
    """The same for each call of one layer, which reads the same variable."""
    given = operands.inputs(norm)
    value = given["mean"] if operands.is_given(given["mean"]) else given["scale"]
    while value.op.type in ("Identity", "Cast", "Reshape", "StopGradient", "ReadVariableOp"):
        value = value.op.inputs[0]
    return id(value if value.dtype == tf.resource else norm)


def _is_first_replicas(op: tf.Operation) -> bool:
    """A strategy traces the model again for each further replica, in a scope of this name."""
    return not re.search(r"(^|/)replica_[1-9]\d*(_\d+)?/", op.name)


def _summary(name: str, chains: list[Chain], left_stock: int) -> str:
    kind_by_layer = {_layer(chain.norm): _kind(chain) for chain in reversed(chains)}
    kinds = collections.Counter(sorted(kind_by_layer.values()))
    counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    fused = f"{name}: fused {kinds.total()} of {kinds.total() + left_stock} norms"
    return f"{fused}: {counts}." if counts else f"{fused}."


def log(graph: Any, chains: list[Chain], accounted: Collection[tf.Operation]) -> None:
    """`accounted` are the ops that are fused, or belong to backward."""
    noted = tracing.notes(graph)
    noted.is_logged = True
    if calls := [call for call in leftovers.calls_out_of_reach(graph) if _is_first_replicas(call)]:
        LOG.warning(
            "%s: left the norms in %s stock: it is a function that was loaded from a SavedModel, or "
            "traced before enable(). Build or load the Keras model instead.",
            graph.name,
            calls[0].name,
        )
    if not LOG.isEnabledFor(logging.INFO):
        return
    chains = [chain for chain in chains if _is_first_replicas(chain.norm)] or chains
    lines = []
    if chains or noted.left_stock:
        lines.append(_summary(graph.name, chains, len(noted.left_stock)))
    elif noted.layer_norms:
        only = f"only {len(noted.layer_norms)} LayerNormalization, which stays stock"
        lines.append(f"{graph.name}: has {only}, so there is nothing to gain.")
    lines += [f"Left {norm} stock: {reason}." for norm, reason in noted.left_stock.items()]
    lines += [
        f"Left {refusal.neighbour.name} apart from {label(chain.norm)}: {refusal.reason}."
        for chain in chains
        for refusal in (*chain.refusals, *leftovers.neighbours(chain, accounted))
    ]
    if lines:
        LOG.info("%s", "\n".join(lines))


def log_recomputed(name: str, count: int, freed: int | None, is_to_fit: bool) -> None:
    amount = "an amount that depends on the images' size" if freed is None else f"{freed:,} bytes"
    tensors = "1 tensor" if count == 1 else f"{count} tensors"
    why = " to fit in memory" if is_to_fit else ""
    LOG.info("%s: recomputes %s%s, which frees %s per sample.", name, tensors, why, amount)


@functools.cache
def warn_of_no_savings(reason: str) -> None:
    """Once for each reason, which may come up in every step."""
    LOG.warning("recompute=True saves nothing here: %s.", reason)
