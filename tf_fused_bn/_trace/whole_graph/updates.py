"""Without XLA, lets each weight be updated as soon as its gradient is there.

Keras' optimizers pass all gradients through one IdentityN, which waits for the last of them.
Grappler removes that op unless one is a constant, as that of a bias before a norm is. All gradients
would then be alive at once. So the constants are hidden from Grappler.
"""

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._trace.whole_graph.traced import Traced


def release(traced: Traced) -> None:
    if _tensorflow.is_under_xla() or not traced.gradients:
        return
    constants = _constant_gradients(traced)
    for op in traced.ops("IdentityN"):
        for value in [value for value in op.inputs if value.op in constants]:
            with _tensorflow.beside(op):
                hidden = tf.identity(value)
            _tensorflow.hide_from_grappler(hidden.op)
            _tensorflow.replace_input(op, value, hidden)


def _constant_gradients(traced: Traced) -> set[tf.Operation]:
    """With what is made from them and from other constants, as by clipping."""
    given = {g.op for gradients in traced.gradients for g in gradients if tf.is_symbolic_tensor(g)}
    constants, found = set[tf.Operation](), set[tf.Operation]()
    for op in traced.graph.get_operations():
        sources = {value.op for value in op.inputs}
        if op.type == "Const" or (sources and sources <= constants):
            constants.add(op)
            if op in given or sources & found:
                found.add(op)
    return found
