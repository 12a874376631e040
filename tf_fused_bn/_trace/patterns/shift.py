"""x + a bias + a value for each sample and channel, then a group norm. No sum is written.

The second is how a diffusion model adds its time embedding. Neither cancels within a group, so the
op takes their total as one small tensor, and gives that its true gradient.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops import broadcasting, plain
from tf_fused_bn._ops.operands import Op
from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.patterns import bias
from tf_fused_bn._trace.scene import Scene, is_same_shape


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Shift(steps.Step):
    depth = steps.Depth.BEFORE

    terms: tuple[tf.Tensor, ...]
    may_repeat_x: bool  # Whether x may be one sample, and a term several.
    name: str = "shift"

    def around(self, op: Op) -> Op:
        def call(x: tf.Tensor, **arguments: Any) -> Sequence[tf.Tensor]:
            channels, real = x.shape[arguments["axis"][0]], arguments["mean"].dtype
            first, *rest = (tf.cast(tf.reshape(t, [-1, channels]), real) for t in self.terms)
            shift, batch = sum(rest, first), tf.shape(x)[:1]
            if self.may_repeat_x:
                batch, image = tf.broadcast_dynamic_shape(batch, tf.shape(shift)[:1]), x.shape[1:]
                x = tf.broadcast_to(x, tf.concat([batch, tf.shape(x)[1:]], 0))
                x.set_shape([None, *image])
            shift = tf.broadcast_to(shift, tf.concat([batch, [channels]], 0))
            shift.set_shape([x.shape[0], channels])
            return op(x=x, shift=shift, **arguments)

        return call


def match(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    """The offer with the most terms comes first."""
    offers: list[Shift] = []
    step = Shift(x=chain.x, terms=(), may_repeat_x=False)
    while chain.is_grouped and (longer := _extended(step, chain, scene)):
        offers.append(step := longer)
    yield from reversed(offers)


def _extended(step: Shift, chain: Chain, scene: Scene) -> Shift | None:
    value, passed = scene.behind(step.x)
    if (found := bias.split(value.op, chain.channel_axes)) and is_same_shape(found[0], value):
        word, may_repeat = "bias", False
    elif found := _split_per_sample(value, chain.channel_axes):
        is_sure = found[0].shape[0] not in (None, 1) or broadcasting.have_one_batch_size(*found)
        word, may_repeat = "embedding", not is_sure
    else:
        return None
    (x, term), between = found, ()
    if chain.argument("groups") == value.shape[chain.channel_axes[0]]:  # Then it does cancel.
        term, between = bias.in_float32(term, scene)
        if term.dtype == tf.float16:
            return None
    return Shift(
        word=" + ".join(filter(None, (word, step.word))),
        ops=(*step.ops, *between, *passed, value.op),
        x=x,
        terms=(*step.terms, term),
        may_repeat_x=step.may_repeat_x or may_repeat,
    )


def _split_per_sample(value: tf.Tensor, axes: list[int]) -> tuple[tf.Tensor, tf.Tensor] | None:
    """x and the other operand, if `value` is their sum and that is the same over each image."""
    if value.op.type not in ("AddV2", "Add"):
        return None
    image, sizes = plain.image_axes(value, axes), value.shape.as_list()[1:]
    wanted = [1 if axis in image else size for axis, size in enumerate(sizes, 1)]
    for x, term in (value.op.inputs, value.op.inputs[::-1]):
        if x.shape.rank and term.shape.rank:
            if x.shape.as_list()[1:] == sizes and term.shape.as_list()[1:] == wanted:
                return x, term
    return None
