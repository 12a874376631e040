"""The ops as Python functions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn._ops import arguments, layout, library, operands, replicas, tracing
from tf_fused_bn._ops.activations import DEFAULT_NEGATIVE_SLOPE
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.operands import Op
from tf_fused_bn._ops.target import Target

TensorLike = Any
Results = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `fused_batch_norm` that are not tensors, as given."""

    epsilon: Any
    is_training: Any
    factor: Any
    activation: Any = None
    negative_slope: Any = DEFAULT_NEGATIVE_SLOPE
    add_after_activation: Any = False
    axis: Any = None
    bessel: Any = True
    backend: Any = "auto"
    data_format: Any = "NHWC"
    replaces_stock: bool = False


def fused_batch_norm(
    x: TensorLike,
    scale: TensorLike | None,
    offset: TensorLike | None,
    mean: TensorLike | None = None,
    variance: TensorLike | None = None,
    epsilon: float = 0.001,
    data_format: str = "NHWC",
    is_training: bool = True,
    name: str | None = None,
    exponential_avg_factor: float = 1.0,
    *,
    side_input: TensorLike | None = None,
    activation: str | Callable[..., Any] | None = None,
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    axis: int | Sequence[int] | None = None,
    bessel: bool = True,
    backend: str = "auto",
    add_after_activation: bool = False,
) -> Results:
    """Computes `activation(scale * (x - mean) / sqrt(variance + epsilon) + offset + side_input)`.

    Args:
        x: float16, bfloat16, float32 or float64, of rank 2 or more.
        scale: Has the shape of x's channel axes, and is float32, or float64 for float64. So are
            `offset`, `mean` and `variance`. None means 1.
        offset: None means 0.
        mean: In inference, the mean to use. In training, the old running mean, which may be None
            if the factor is 1.
        variance: Likewise.
        epsilon: Used as given. At least 0.
        data_format: "NHWC" or "NDHWC" for channels last, "NCHW" or "NCDHW" for channels first.
        is_training: Whether to normalize with the batch's own mean and biased variance.
        name: Of the op.
        exponential_avg_factor: `running = (1 - factor) * running + factor * batch`.
        side_input: Has the shape and dtype of x.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hard_silu", "gelu", "gelu_tanh",
            "mish" or "elu", or Keras' other name or its function for one of them.
        negative_slope: Of "leaky_relu".
        axis: The channel axes. Overrides `data_format`.
        bessel: Whether the running variance takes the batch's times `M / max(M - 1, 1)`.
        backend: "auto", "cpu", "cuda" or "cudnn". One that declines is an error.
        add_after_activation: Whether to add `side_input` to the activation's result instead.

    Returns:
        y, the running mean and the running variance. The last two have no gradient. Inference
        returns them as given, and so does training for an empty batch or a non-finite channel.

    Example:
        y, mean, variance = fused_batch_norm(x, scale, offset, side_input=shortcut, activation="relu")
    """
    options = Options(
        epsilon=epsilon,
        is_training=is_training,
        factor=exponential_avg_factor,
        activation=activation,
        negative_slope=negative_slope,
        add_after_activation=add_after_activation,
        axis=axis,
        bessel=bessel,
        backend=backend,
        data_format=data_format,
    )
    with tf.name_scope(name or "fused_batch_norm"):
        results: Results = normalize(
            raw_ops.fused_batch_norm_ex, options, x, scale, offset, mean, variance, side_input
        )
    return results


def _is_absent(statistic: Any) -> bool:
    """tf.compat.v1.nn.fused_batch_norm also takes an empty tensor for None."""
    if statistic is None:
        return True
    shape = statistic.shape if hasattr(statistic, "shape") else np.shape(statistic)
    return bool(tf.TensorShape(shape) == [0])


@tf.autograph.experimental.do_not_convert  # No branch here is on a tensor.
def normalize(
    op: Op,
    options: Options,
    x: TensorLike,
    scale: TensorLike | None,
    offset: TensorLike | None,
    mean: TensorLike | None,
    variance: TensorLike | None,
    side_input: TensorLike | None,
) -> Results:
    """Checks the arguments, and calls `op`, which has FusedBatchNormEx's signature."""
    library.leaves_gpu_unused()
    tracing.note_use()
    try:
        x = tf.convert_to_tensor(x, name="x")
    except (TypeError, ValueError) as error:
        raise TypeError(f"x is {x!r}: it must be a float tensor.") from error
    real = arguments.real_dtype(x)
    axes = arguments.channel_axes(x, options.axis, options.data_format)
    attributes = arguments.scalar_attributes(
        real, options.epsilon, options.factor, options.activation, options.negative_slope
    )
    for name in ("is_training", "bessel", "add_after_activation"):
        attributes[name] = arguments.flag(name, getattr(options, name))
    attributes["shares_device"] = replicas.share_devices()
    attributes["replaces_stock"] = options.replaces_stock
    attributes["backend"] = arguments.backend(options.backend)

    shape = tf.TensorShape([None if x.shape.rank is None else x.shape[a] for a in axes])
    if shape.num_elements() != 0:
        mean, variance = (None if _is_absent(s) else s for s in (mean, variance))
    _check_statistics(mean, variance, attributes)
    given = {"scale": scale, "offset": offset, "mean": mean, "variance": variance}
    vectors = {
        name: operands.absent(real)
        if value is None
        else arguments.operand(name, value, real, shape, x)
        for name, value in given.items()
    }
    tensors = [x]
    if side_input is not None:
        tensors.append(arguments.operand("side_input", side_input, x.dtype, x.shape, x))

    order = _order_to_join(axes, x)
    if order:
        tensors = [tf.transpose(tensor, order) for tensor in tensors]
        axes = list(range(-len(axes), 0))
    elif not tracing.fuses() and (better := layout.better_axis(x, axes, Target.current())):
        op = layout.with_channels_at(better, op)
    with tracing.noted_for_the_pass():
        y, mean, variance, *_ = op(
            x=tensors[0], **vectors, side_input=tensors[1:], axis=axes, **attributes
        )
    if order:
        y = tf.transpose(y, np.argsort(order))
    if options.replaces_stock:  # As from TensorFlow's op, their gradient is then 0, and not None.
        return y, mean, variance
    return y, tf.stop_gradient(mean), tf.stop_gradient(variance)


def _check_statistics(mean: Any, variance: Any, attributes: dict[str, Any]) -> None:
    missing = [name for name, value in (("mean", mean), ("variance", variance)) if value is None]
    factor = attributes["exponential_avg_factor"]
    if not missing:
        return
    subject = " and ".join(missing) + (" is None" if len(missing) == 1 else " are None")
    if not attributes["is_training"]:
        raise ValueError(f"{subject}, but is_training=False needs both statistics.")
    if factor != 1:
        raise ValueError(f"{subject}, but exponential_avg_factor={factor} needs both old values.")
    if len(missing) == 1:
        raise ValueError(f"{subject}: give both mean and variance, or neither.")


def _order_to_join(axes: list[int], x: tf.Tensor) -> list[int] | None:
    """The op takes adjacent channel axes. For others, a permutation that puts them last."""
    if axes[-1] - axes[0] == len(axes) - 1 and (axes[0] < 0) == (axes[-1] < 0):
        return None
    if x.shape.rank is None:
        raise ValueError(f"axis is {axes}, which needs the rank of x: set it with tf.ensure_shape.")
    return [a for a in range(x.shape.rank) if a not in axes] + axes


def _conversion_inputs(name: str, values: TensorLike, epsilon: Any) -> tuple[tf.Tensor, tf.Tensor]:
    tracing.note_use()
    values = tf.convert_to_tensor(values, name=name)
    if values.dtype not in (tf.float32, tf.float64):
        raise TypeError(f"{name} is {values.dtype.name}: cast it to float32 or float64.")
    if tf.is_tensor(epsilon):
        return values, tf.cast(epsilon, tf.float64)
    return values, tf.constant(arguments.number("epsilon", epsilon, 0), tf.float64)


def variance_to_inv_variance(variance: TensorLike, epsilon: TensorLike) -> tf.Tensor:
    """Returns `1 / sqrt(variance + epsilon)`, which cuDNN calls the inverse variance.

    Args:
        variance: A float32 or float64 tensor of any shape.
        epsilon: A scalar of at least 0.

    Example:
        variance_to_inv_variance([3.0], epsilon=1)  # [0.5]
    """
    return raw_ops.variance_to_inv_variance(*_conversion_inputs("variance", variance, epsilon))


def inv_variance_to_variance(
    inv_variance: TensorLike, epsilon: TensorLike, sample_size: TensorLike
) -> tf.Tensor:
    """Returns `max(0, 1 / inv_variance**2 - epsilon) * M / max(M - 1, 1)` for M = sample_size.

    Args:
        inv_variance: A float32 or float64 tensor of any shape.
        epsilon: The scalar that it was computed with.
        sample_size: The number of values behind each variance, as an integer scalar.

    Example:
        inv_variance_to_variance([0.5], epsilon=1, sample_size=4)  # [4.0]
    """
    inputs = _conversion_inputs("inv_variance", inv_variance, epsilon)
    if not tf.is_tensor(sample_size):
        arguments.number("sample_size", sample_size, 0, 2**63 - 1)
    size = tf.convert_to_tensor(sample_size, dtype_hint=tf.int64)
    if not size.dtype.is_integer:
        raise TypeError(f"sample_size is {sample_size!r}: it must be an integer.")
    return raw_ops.inv_variance_to_variance(*inputs, tf.cast(size, tf.int64))
