"""What the logger says of a traced function."""

import collections
import logging

from tf_fused_bn._trace.chain import Chain, label

_LOG = logging.getLogger("tf_fused_bn")


def log(name: str, chains: list[Chain], left_stock: dict[str, str]) -> None:
    if not (chains or left_stock) or not _LOG.isEnabledFor(logging.INFO):
        return
    kinds = collections.Counter(" + ".join(chain.words) for chain in chains)
    counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    total = len(chains) + len(left_stock)
    lines = [
        f"{name}: fused {len(chains)} of {total} batch norms" + (f": {counts}." if counts else ".")
    ]
    lines += [f"Left {norm} stock: {reason}." for norm, reason in left_stock.items()]
    lines += [
        f"Left {neighbour.name} apart from {label(chain.norm)}: {reason}."
        for chain in chains
        for neighbour, reason in chain.left_apart
    ]
    _LOG.info("%s", "\n".join(lines))
