"""`enable()`: stock batch norms run our op, and a pass over each traced graph fuses its neighbours."""

from tf_fused_bn._trace.switch import disable, enable

__all__ = ["disable", "enable"]
