"""Group norm on the private op. Only a stock layer becomes one, so no export holds it."""

import tensorflow as tf

from tf_fused_bn._ops import arguments, operands, private, tracing
from tf_fused_bn._ops.activations import DEFAULT_NEGATIVE_SLOPE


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
        )
    return y
