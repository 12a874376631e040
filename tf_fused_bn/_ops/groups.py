"""Group norm on the private op. Only a stock layer becomes one, so no export holds it."""

import tensorflow as tf

from tf_fused_bn._ops import arguments, layout, operands, plain, private, replicas, tracing
from tf_fused_bn._ops.activations import DEFAULT_NEGATIVE_SLOPE
from tf_fused_bn._ops.target import Target

# Each channel of each sample has a fixed cost, which so many pixels make up for: with channels last,
# and with channels first. By whether there is a GPU, and whether XLA compiles stock's ops.
_LEAST_PIXELS = {
    (False, False): (32, 1024),
    (False, True): (128, 1024),
    (True, False): (32, 64),
    (True, True): (256, 1024),
}


def is_faster(x: tf.Tensor, axis: int, target: Target) -> bool:
    """Than stock's ops."""
    pixels = target.elements(tf.TensorShape([x.shape[a] for a in plain.image_axes(x, [axis])]))
    last, first = _LEAST_PIXELS[target.has_gpu, target.is_xla]
    in_memory = layout.axis_in_memory(x, [axis], target) or axis % x.shape.rank
    return pixels >= (last if in_memory == x.shape.rank - 1 else first)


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
