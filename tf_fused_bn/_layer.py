"""Pickles and .keras files of release 0.1 name this module."""

from tf_fused_bn._keras.layer import FusedBatchNormalization

__all__ = ["FusedBatchNormalization"]
