"""norm, activation, optional zero padding and max pool: the large activation is never written."""

import os

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._trace.chain import Chain, scalar
from tf_fused_bn._trace.patterns.padding import image_zeros

_WINDOWS = ([1, 2, 2, 1], [1, 3, 3, 1])
_MOST_ZEROS = 2


def match(chain: Chain) -> None:
    if chain.attributes["pool_window"]:
        return
    value, passed = chain.ahead()
    for reader in value.consumers():
        ops, constants, zeros = [*passed], [], None
        if reader.type in ("Pad", "PadV2") and reader.inputs[0] is value:
            padded, beyond = chain.ahead(reader.outputs[0])
            ops += [reader, *beyond]
            constants, zeros = list(reader.inputs[2:]), _zeros(reader)
            pools = [op for op in padded.consumers() if op.type == "MaxPool"]
        else:
            pools = [reader] if reader.type == "MaxPool" else []
        for pool in pools:
            obstacle = _why_not(chain, pool, zeros)
            if chain.take(pool, [*ops, pool], pool.outputs[0], constants, obstacle):
                is_same = pool.get_attr("padding") == b"SAME"
                chain.attributes["pool_window"] = pool.get_attr("ksize")[1]
                chain.attributes["pool_padding"] = zeros or ([] if is_same else [0] * 4)
                chain.words.append("pool")
                return


def _zeros(pad: tf.Operation) -> list[int]:
    """Empty if the op cannot pad so."""
    zeros = image_zeros(pad)
    is_zero = all(scalar(fill) == 0 for fill in pad.inputs[2:])
    return zeros if is_zero and max(zeros, default=0) <= _MOST_ZEROS else []


def _why_not(chain: Chain, pool: tf.Operation, zeros: list[int] | None) -> str | None:
    paddings = (b"SAME", b"VALID") if zeros is None else (b"VALID",)
    if pool.get_attr("ksize") not in _WINDOWS or pool.get_attr("strides") != [1, 2, 2, 1]:
        return "only windows of 2 and 3 with a stride of 2 are fused"
    if pool.get_attr("padding") not in paddings or zeros == []:
        return "its padding is not one that is fused"
    if pool.get_attr("data_format") != b"NHWC" or chain.channel_axes != [3]:
        return "it is not channels last"
    if chain.inputs["side_input"] or not chain.is_native:
        return "the op does not pool after an add, or on this back end"
    if os.environ.get("TF_ENABLE_MAXPOOL_NANPROP", "0").lower() not in ("0", "false"):
        return "TF_ENABLE_MAXPOOL_NANPROP is set"
    sides = chain.inputs["x"].shape[1:3]
    if 0 in sides.as_list():
        return "its images are empty"
    if _tensorflow.is_under_xla():
        if not chain.attributes["is_training"] and not _tensorflow.is_recorded([chain.result]):
            return "in inference, XLA fuses it itself"
        if not sides.is_fully_defined():
            return "XLA may pad images of unknown size"
    return None
