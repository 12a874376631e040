"""Keeps Grappler from putting transposes around our ops.

On a GPU without XLA, it moves float32 convolutions to channels first. It cannot move an op that it
does not know, and cuDNN transposes them back. So the ops next to ours are hidden from it.
"""

from collections.abc import Iterator

import tensorflow as tf

from tf_fused_bn._ops import names, operands
from tf_fused_bn._trace.edits import Edit, HideFromGrappler
from tf_fused_bn._trace.whole_graph.traced import Traced

_PASS_ON = ("Identity", "IdentityN", "Pad", "AddN", "AddV2", "ConcatV2")
_CHANNELS_LAST = (b"NHWC", b"NDHWC")


def _is_image(value: tf.Tensor) -> bool:
    return (value.shape.rank or 0) >= 4


def _neighbours(op: tf.Operation) -> list[tf.Operation]:
    readers = [reader for value in op.outputs if _is_image(value) for reader in value.consumers()]
    return [value.op for value in op.inputs if _is_image(value)] + readers


def keep_channels_last(traced: Traced) -> Iterator[Edit]:
    if traced.target.is_xla or not traced.target.has_gpu:
        return
    if traced.target.mixes_precision:
        return  # It must see the convolutions to make them float16, which it then leaves in place.
    ours = [
        op for op in traced.ops(*names.BATCH_NORMS) if operands.gives_y(op) or operands.gives_dx(op)
    ]
    waiting = [op for op in ours if op.outputs[0].dtype != tf.float16]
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
                    yield HideFromGrappler(op)
