"""Keeps Grappler from putting transposes around our ops.

On a GPU without XLA, it moves float32 convolutions to channels first. It cannot move an op that it
does not know, and cuDNN transposes them back. So the ops next to ours are hidden from it.
"""

from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._trace.chain import FORWARD_OPS

OUR_OPS = {*FORWARD_OPS, "FusedBatchNormGradEx", "FusedBatchNormExInputGradient"}
_PASS_ON = ("Identity", "IdentityN", "Pad", "AddN", "AddV2", "ConcatV2")
_CHANNELS_LAST = (b"NHWC", b"NDHWC")


def _neighbours(op: tf.Operation) -> list[tf.Operation]:
    tensors = [value for value in op.inputs if (value.shape.rank or 0) >= 4]
    return [value.op for value in tensors] + list(op.outputs[0].consumers())


def keep_channels_last(graph: Any) -> None:
    if _tensorflow.is_under_xla() or not tf.config.list_logical_devices("GPU"):
        return
    # It leaves float16 as it is.
    waiting = [
        op
        for op in graph.get_operations()
        if op.type in OUR_OPS and op.outputs[0].dtype != tf.float16
    ]
    seen = set(waiting)
    while waiting:
        for op in _neighbours(waiting.pop()):
            if op in seen:
                continue
            seen.add(op)
            if op.type in _PASS_ON:
                waiting.append(op)
            elif "data_format" in (attributes := op.node_def.attr):
                if attributes["data_format"].s in _CHANNELS_LAST:
                    _tensorflow.hide_from_grappler(op)
