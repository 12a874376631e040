"""Batch norm, residual add and activation in one TensorFlow op.

Importing this package registers the ops, their gradients and the Keras layer.
"""

from tf_fused_bn import _gradients  # noqa: F401
from tf_fused_bn._layer import FusedBatchNormalization
from tf_fused_bn._ops import fused_batch_norm, inv_variance_to_variance, variance_to_inv_variance
from tf_fused_bn._rewrite import fuse, unfuse

__version__ = "0.1.0"

__all__ = [
    "FusedBatchNormalization",
    "fuse",
    "fused_batch_norm",
    "inv_variance_to_variance",
    "unfuse",
    "variance_to_inv_variance",
]
