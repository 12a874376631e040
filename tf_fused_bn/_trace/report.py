"""What the logger says of a traced function."""

import collections
import logging
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops import operands
from tf_fused_bn._trace import leftovers, notes
from tf_fused_bn._trace.chain import Chain, label

LOG = logging.getLogger("tf_fused_bn")


def _kind(chain: Chain) -> str:
    """Such as "bias + norm + relu"."""
    before = [step.word for step in reversed(chain.steps) if step.x is not None]
    after = [step.word for step in chain.steps if step.result is not None]
    return " + ".join([*before, "norm", *after])


def _layer(norm: tf.Operation) -> int:
    """The same for each call of one layer, which reads the same variable."""
    given = operands.inputs(norm)
    value = given["mean"] if operands.is_given(given["mean"]) else given["scale"]
    while value.op.type in ("Identity", "Cast", "Reshape", "StopGradient", "ReadVariableOp"):
        value = value.op.inputs[0]
    return id(value if value.dtype == tf.resource else norm)


def log(graph: Any, chains: list[Chain], accounted: Collection[tf.Operation]) -> None:
    """`accounted` are the ops that are fused, or belong to backward."""
    noted = notes.of(graph)
    noted.is_logged = True
    if not LOG.isEnabledFor(logging.INFO):
        return
    kinds = collections.Counter({_layer(c.norm): _kind(c) for c in reversed(chains)}.values())
    counts = ", ".join(
        f"{n} {kind}" for kind, n in sorted(kinds.items(), key=lambda pair: (-pair[1], pair[0]))
    )
    fused, total = kinds.total(), kinds.total() + len(noted.left_stock)
    summary = f"{graph.name}: fused {fused} of {total} batch norms" + (
        f": {counts}." if counts else "."
    )
    lines = [summary] if total else []
    lines += [f"Left {norm} stock: {reason}." for norm, reason in noted.left_stock.items()]
    lines += [
        f"{graph.name}: left the norms in {call.name} stock: it is a function that was loaded from "
        "a SavedModel, or traced before enable(). Build or load the Keras model instead."
        for call in leftovers.calls_out_of_reach(graph)
    ]
    lines += [
        f"Left {refusal.neighbour.name} apart from {label(chain.norm)}: {refusal.reason}."
        for chain in chains
        for refusal in (*chain.refusals, *leftovers.neighbours(chain, accounted))
    ]
    if lines:
        LOG.info("%s", "\n".join(lines))


def log_recomputed(name: str, count: int, freed: int | None) -> None:
    amount = "an amount that depends on the images' size" if freed is None else f"{freed:,} bytes"
    tensors = "1 tensor" if count == 1 else f"{count} tensors"
    LOG.info("%s: recomputes %s, which frees %s per sample.", name, tensors, amount)
