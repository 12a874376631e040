"""The patterns. Each looks at a chain's neighbours, changes nothing, and returns its offers.

An offer is a step or a refusal, and the best comes first. The pass takes the first step that is safe.
A step says how the replacement does its work, so a neighbour's whole story is in its pattern's file.
"""

from collections.abc import Callable, Iterable

from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.patterns import (
    activation,
    add,
    bias,
    fold,
    gate,
    layout,
    padding,
    pool,
    shift,
)
from tf_fused_bn._trace.scene import Scene
from tf_fused_bn._trace.steps import Offer

Pattern = Callable[[Chain, Scene], Iterable[Offer]]

# Under their names in FUSED_BN_SKIP. Each runs on all of a graph's chains before the next, so an
# earlier one has first pick.
PATTERNS: tuple[tuple[str, Pattern], ...] = (
    ("add", add.before_activation),
    ("activation", activation.match),
    ("add", add.after_activation),
    ("pool", pool.match),
    ("skip", pool.beside_skip),
    ("gate", gate.match),
    ("input_activation", activation.before_norm),
    ("bias", bias.match),
    ("shift", shift.match),
    ("plain", fold.into_plain_ops),
    ("fold", fold.into_convolution),
    ("padding", padding.match),
    ("layout", layout.match),
)
