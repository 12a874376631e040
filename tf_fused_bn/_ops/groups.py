"""Group norm on the private op. Only a stock layer becomes one, so no export holds it."""

import tensorflow as tf

from tf_fused_bn._ops import arguments, operands, plain, private, replicas, tracing
from tf_fused_bn._ops.activations import DEFAULT_NEGATIVE_SLOPE
from tf_fused_bn._ops.target import Target

# Each channel of each sample costs about as much as 30 of its values, and more with channels first.
_LEAST_PIXELS = 32
_LEAST_PIXELS_UNDER_XLA = 128
_LEAST_PLANE = 1024


def is_faster(x: tf.Tensor, axis: int, target: Target) -> bool:
    """Than stock's ops, on the CPU."""
    pixels = target.elements(tf.TensorShape([x.shape[a] for a in plain.image_axes(x, [axis])]))
    if axis % x.shape.rank != x.shape.rank - 1:
        return pixels >= _LEAST_PLANE
    return pixels >= (_LEAST_PIXELS_UNDER_XLA if target.is_xla else _LEAST_PIXELS)


def normalize(
    x: tf.Tensor,
    scale: tf.Tensor | None,
    offset: tf.Tensor | None,
    axis: int,
    groups: int,
    epsilon: float,
) -> tf.Tensor:
    """It always uses the statistics of x itself, so to the op it is always training."""
    real = arguments.real_dtype(x)
    vectors = {"scale": scale, "offset": offset, "mean": None, "variance": None}
    with tracing.noted_for_the_pass():
        y, *_ = private.forward(
            ["norm", "groups"],
            x=x,
            side_input=[],
            **{name: operands.absent(real) if v is None else v for name, v in vectors.items()},
            **arguments.scalar_attributes(real, epsilon, 1, None, DEFAULT_NEGATIVE_SLOPE),
            axis=[axis % x.shape.rank],
            groups=groups,
            bessel=False,
            replaces_stock=True,
            shares_device=replicas.share_devices(),
        )
    return y
