"""norm, activation, optional zero padding and max pool: the large activation is never written."""

import os
from collections.abc import Iterator

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.scene import Route, Scene

_WINDOWS = ([1, 2, 2, 1], [1, 3, 3, 1])
_MOST_ZEROS = 2


class PoolBesideSkip(steps.Step):
    """The op also gives the value before the pool, and takes that value's gradient."""

    def as_further_result(self, given: tf.Tensor) -> tf.Tensor:
        # When Grappler fuses a stock norm with an add, it takes a node's first output for any other.
        apart = tf.identity(given)
        _tensorflow.hide_from_grappler(apart.op)
        return apart


def match(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    if chain.pools:
        return
    for route in scene.routes(chain.result):
        pool = route.reader
        if pool.type != "MaxPool":
            continue
        if reason := _why_op_cannot(chain, route) or _why_not_under_xla(chain, scene):
            yield steps.Refusal(pool, reason)
            continue
        # Top, bottom, left and right. None of them means SAME.
        zeros = route.zeros or ([] if pool.get_attr("padding") == b"SAME" else [0] * 4)
        yield steps.Step(
            word="pool",
            ops=route.ops,
            result=pool.outputs[0],
            constants=route.constants,
            arguments={"pool_window": pool.get_attr("ksize")[1], "pool_padding": zeros},
        )


def beside_skip(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    """Where other ops read the value too, as in a U-Net. The gain is in backward."""
    value, _ = scene.ahead(chain.result)
    if len(scene.readers(value)) + (id(value) in scene.returned) < 2:
        return
    if chain.why_not_private or not scene.may_differentiate(chain.norm):
        return
    for offer in match(chain, scene):
        if isinstance(offer, steps.Step):
            own = {"word": "pool beside a skip", "name": "skip", "further_result": value}
            yield PoolBesideSkip(**vars(offer) | own)


def _why_op_cannot(chain: Chain, route: Route) -> str | None:
    pool, zeros = route.reader, route.zeros or [0] * 4
    if chain.is_grouped:
        return "only a batch norm is fused with it"
    if pool.get_attr("ksize") not in _WINDOWS or pool.get_attr("strides") != [1, 2, 2, 1]:
        return "only windows of 2 and 3 with a stride of 2 are fused"
    paddings = (b"VALID",) if route.is_padded else (b"SAME", b"VALID")
    has_other_padding = route.is_padded and (route.zeros is None or max(zeros) > _MOST_ZEROS)
    if pool.get_attr("padding") not in paddings or has_other_padding:
        return "its padding is not one that is fused"
    if pool.get_attr("data_format") != b"NHWC" or chain.channel_axes != [3]:
        return "it is not channels last"
    if chain.adds or not chain.is_native:
        return "the op does not pool after an add, or on this back end"
    if os.environ.get("TF_ENABLE_MAXPOOL_NANPROP", "0").lower() not in ("0", "false"):
        return "TF_ENABLE_MAXPOOL_NANPROP is set"
    for size, padding in zip(chain.x.shape[1:3], (sum(zeros[:2]), sum(zeros[2:])), strict=True):
        if size == 0 or (size is None and padding >= pool.get_attr("ksize")[1]):
            return "its images may be empty"
    return None


def _why_not_under_xla(chain: Chain, scene: Scene) -> str | None:
    if not scene.target.is_xla:
        return None
    if not scene.may_differentiate(chain.norm):
        return "in inference, XLA fuses it itself"
    if not chain.x.shape[1:3].is_fully_defined():
        return "XLA may pad images of unknown size"
    return None
