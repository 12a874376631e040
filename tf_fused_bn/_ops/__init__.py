"""The ops as Python functions, with their gradients. Nothing here knows Keras' layers."""

from tf_fused_bn._ops import gating, gradients, higher_order, vectorizing  # noqa: F401
from tf_fused_bn._ops.functions import (
    fused_batch_norm,
    inv_variance_to_variance,
    variance_to_inv_variance,
)

__all__ = ["fused_batch_norm", "inv_variance_to_variance", "variance_to_inv_variance"]
