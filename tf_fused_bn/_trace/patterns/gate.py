"""Squeeze-excite: the result is read only for its mean over each image, and to be gated."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn._ops import broadcasting, gating, layout, means, plain
from tf_fused_bn._ops.operands import Op
from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.patterns import fold
from tf_fused_bn._trace.scene import Scene


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SqueezeExcite(steps.Step):
    """Two ops take the place of ours. They have the gate and the means as [samples, channels]."""

    depth = steps.Depth.INSTEAD

    gate: tf.Tensor
    further_result: tf.Tensor  # The mean over each image.
    word: str = "squeeze-excite"

    def around(self, op: Op) -> Op:
        def call(**arguments: Any) -> Sequence[tf.Tensor]:
            flat = tf.reshape(self.gate, [-1, self.gate.shape[1:].num_elements()])
            return gating.forward(gate=tf.cast(flat, arguments["mean"].dtype), **arguments)

        return call

    def as_further_result(self, given: tf.Tensor) -> tf.Tensor:
        wanted = self.further_result
        if wanted.shape.rank != given.shape.rank:
            given = tf.reshape(given, [-1, *wanted.shape[1:]])
        return tf.cast(given, wanted.dtype)


def match(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    value, passed = scene.ahead(chain.result)
    rank, axes = value.shape.rank, chain.channel_axes
    if rank is None or rank < 3 or axes not in ([1], [rank - 1]) or not value.shape[axes[0]]:
        return
    if fold.suits_plain_ops(chain, scene):
        return
    image = plain.image_axes(value, axes)
    for squeeze in _squeezes(value, image):
        for product, gate in _products(value, image):
            if reason := _why_not(chain, scene, value, gate, image):
                yield steps.Refusal(product, reason)
                continue
            yield SqueezeExcite(
                ops=(*passed, *squeeze, product),
                result=product.outputs[0],
                further_result=squeeze[-1].outputs[0],
                gate=gate,
                overridden=tuple(op for op in squeeze if op.type == "PartitionedCall"),
            )


def _squeezes(value: tf.Tensor, image: list[int]) -> Iterator[tuple[tf.Operation, ...]]:
    """The ops up to each mean over the image. Keras 3 may take it in float32."""
    for reader in value.consumers():
        if means.reduced_axes(reader) == image:
            yield (reader,)
        elif reader.type == "Cast" and reader.outputs[0].dtype == tf.float32:
            found = [op for op in reader.outputs[0].consumers() if means.reduced_axes(op) == image]
            yield from ((reader, mean) for mean in found if value.dtype.size <= 4)


def _products(value: tf.Tensor, image: list[int]) -> Iterator[tuple[tf.Operation, tf.Tensor]]:
    """Each with a factor for every sample and channel."""
    wanted = [1 if axis in image else size for axis, size in enumerate(value.shape)]
    for op in value.consumers():
        if op.type == "Mul":
            gate = op.inputs[1] if op.inputs[0] is value else op.inputs[0]
            if gate is not value and gate.shape.rank and gate.shape.as_list()[1:] == wanted[1:]:
                yield op, gate


def _why_not(
    chain: Chain, scene: Scene, value: tf.Tensor, gate: tf.Tensor, image: list[int]
) -> str | None:
    if chain.adds or chain.pools:
        return "the op does not gate after an add or a pool"
    if not scene.may_differentiate(chain.norm):
        return "in inference, computing the activation twice costs more than storing it"
    if not broadcasting.have_one_batch_size(value, gate):
        return "the gate's batch size may not be the images'"
    if scene.target.is_xla and any(value.shape[axis] is None for axis in image):
        return "XLA may pad images of unknown size"
    if layout.axis_in_memory(chain.x, chain.channel_axes, scene.target) == 1:
        return "XLA is faster where it has the channels first"
    return chain.why_not_private
