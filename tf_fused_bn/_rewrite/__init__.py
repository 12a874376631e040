"""`fuse` and `unfuse`: copies of a model that share its variables and its layers."""

from tf_fused_bn._rewrite.fusing import fuse
from tf_fused_bn._rewrite.unfusing import unfuse

__all__ = ["fuse", "unfuse"]
