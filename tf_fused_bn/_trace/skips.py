"""FUSED_BN_SKIP names the parts of `enable` to leave out."""

import os
import re

from tf_fused_bn._trace import patterns, whole_graph


def skipped() -> set[str]:
    given = os.environ.get("FUSED_BN_SKIP", "")
    names = set(re.findall(r"[^\s,]+", given.lower()))
    known = dict((*patterns.PATTERNS, *whole_graph.STEPS, ("loop", None)))
    if unknown := names - known.keys():
        raise ValueError(
            f"FUSED_BN_SKIP is {given!r}, but there is no {min(unknown)!r}: give some of "
            f"{', '.join(known)}, with commas between them."
        )
    return names
