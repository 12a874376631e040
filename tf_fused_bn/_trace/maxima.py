"""A max pool's gradient reads the pool's input and its result, and may compare the two.

On a CPU the second order finds each winner that way, and on a GPU cuDNN is given both. If the pass
changes only one of the two, even by a rounding, the gradient can be silently lost.
"""

import tensorflow as tf

_POOLS = ("MaxPool", "MaxPoolV2", "MaxPool3D")
_GRADIENTS = (
    *("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad", "FractionalMaxPoolGrad"),
    *("MaxPoolGradGrad", "MaxPoolGradGradV2", "MaxPool3DGradGrad"),
)


def pooled_by(op: tf.Operation) -> tf.Tensor | None:
    """The pool's result, if the op is such a gradient."""
    return op.inputs[1] if op.type in _GRADIENTS else None


def can_pool_again(gradient: tf.Operation) -> bool:
    """A fractional pool draws its windows at random."""
    given, pooled = gradient.inputs[:2]
    return pooled.op.type in _POOLS and pooled.op.inputs[0] is given
