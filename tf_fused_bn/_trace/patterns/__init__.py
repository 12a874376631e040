"""The patterns. Each is a function that extends a Chain where it matches, and says what replaces it."""

from collections.abc import Callable

from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.patterns import activation, add, bias, fold, padding, pool

# Each runs on all of a graph's chains before the next, so an earlier one has first pick.
PATTERNS: tuple[Callable[[Chain], None], ...] = (
    add.match_before_activation,
    activation.match,
    add.match_after_activation,
    pool.match,
    bias.match,
    fold.match,
    padding.match,
)
