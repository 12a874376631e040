"""Steps over a complete graph, whose replacements and gradients are in place.

Each yields edits, and changes no op itself.
"""

from collections.abc import Callable, Iterator

from tf_fused_bn._trace.edits import Edit
from tf_fused_bn._trace.whole_graph import frozen, grappler, launches, recomputing, sharing
from tf_fused_bn._trace.whole_graph.traced import Traced

__all__ = ["STEPS", "Traced"]

# In order, under their names in FUSED_BN_SKIP.
STEPS: tuple[tuple[str, Callable[[Traced], Iterator[Edit]]], ...] = (
    ("frozen", frozen.slope_from_y),
    ("frozen", frozen.sum_from_y),
    ("memory", recomputing.save_memory),
    ("grappler", grappler.keep_channels_last),
    ("launches", launches.gather),
    ("sharing", sharing.free_devices),
)
