"""Batch norm, residual add and activation in one TensorFlow op.

Importing this package registers the ops, their gradients and the Keras layer, and changes nothing
else. `enable()` has stock batch norms use them.
"""

from tf_fused_bn import _installed  # noqa: F401
from tf_fused_bn._keras.layer import FusedBatchNormalization
from tf_fused_bn._ops import fused_batch_norm, inv_variance_to_variance, variance_to_inv_variance
from tf_fused_bn._report import report
from tf_fused_bn._rewrite import fuse, unfuse
from tf_fused_bn._trace import disable, enable

__version__ = "0.4.0"

__all__ = [
    "FusedBatchNormalization",
    "disable",
    "enable",
    "fuse",
    "fused_batch_norm",
    "inv_variance_to_variance",
    "report",
    "unfuse",
    "variance_to_inv_variance",
]
