"""Gradients of every op, the gradient ops included, and their rules for tf.vectorized_map."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

from tf_fused_bn import _activations, _replicas
from tf_fused_bn._library import raw_ops

Gradients = list[tf.Tensor | None]

_SCALARS = ("epsilon", "exponential_avg_factor", "negative_slope")
_OTHER_ATTRIBUTES = ("axis", "is_training", "activation", "bessel", "backend", "float64_bits")


def _attributes(op: tf.Operation) -> dict[str, Any]:
    found = {name: op.get_attr(name) for name in (*_SCALARS, *_OTHER_ATTRIBUTES)}
    if bits := found["float64_bits"]:
        found.update(zip(_SCALARS, struct.unpack("3d", struct.pack("3q", *bits)), strict=True))
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in found.items()}


def _is_given(vector: tf.Tensor) -> bool:
    return bool(vector.shape != [0])


def _first_order(op: tf.Operation, dy: tf.Tensor, backward: Callable[..., Any]) -> Gradients:
    attributes = _attributes(op)
    x, scale, offset, mean, variance = op.inputs[:5]
    sides = list(op.inputs[5 : 5 + op.get_attr("num_side_inputs")])
    training, activation = attributes["is_training"], attributes["activation"]
    # What the gradient op does not read can be freed after forward.
    trains_relu = training and activation == "relu"
    uses_cudnn = attributes["backend"] == "cudnn"
    rereads_side = activation != "none" and (uses_cudnn or not trains_relu)
    # A tape says which gradients it will drop. Without the vectors', inference needs no sums.
    unwanted = set(getattr(op, "skip_input_indices", None) or ())
    if not training and unwanted >= {1, 2, 3, 4}:
        attributes["parameter_gradients"] = False

    dx, dz, dscale, doffset = backward(
        tf.convert_to_tensor(dy),
        x,
        scale,
        offset,
        *(op.outputs[3:5] if training else (mean, variance)),
        op.outputs[5],
        sides if rereads_side else [],
        [op.outputs[0]] if uses_cudnn and trains_relu else [],
        has_side_input=bool(sides),
        **attributes,
    )
    vectors: Gradients = [None] * 4
    if "parameter_gradients" not in attributes:
        vectors[:2] = dscale if _is_given(scale) else None, doffset if _is_given(offset) else None
    if not training and not unwanted >= {3, 4}:
        inv_variance = tf.math.rsqrt(variance + attributes["epsilon"])
        gain = scale * inv_variance if _is_given(scale) else inv_variance
        vectors[2:] = -gain * doffset, -0.5 * gain * inv_variance * dscale
    return [dx, *vectors] + [dz] * len(sides)


@tf.RegisterGradient("FusedBatchNormEx")
def _forward_gradient(op: tf.Operation, dy: tf.Tensor, *_: Any) -> Gradients:
    return _first_order(op, dy, raw_ops.fused_batch_norm_grad_ex)


def _require_replicas() -> None:
    if _replicas.count() == 1:
        raise RuntimeError(
            "The gradient of a synchronized batch norm needs every replica: take it inside the "
            "function that strategy.run calls."
        )


@tf.RegisterGradient("FusedBatchNormExNormalize")
def _synchronized_gradient(op: tf.Operation, dy: tf.Tensor, *_: Any) -> Gradients:
    _require_replicas()
    return [*_first_order(op, dy, _replicas.backward), None]


def _normalize_in_plain_ops(
    inputs: dict[str, tf.Tensor],
    attributes: dict[str, Any],
    add_up: Callable[[tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    """Up to the activation."""
    x, axes = inputs["x"], attributes["axis"]
    first = axes[0] % tf.rank(x) if x.shape.rank is None else axes[0] % x.shape.rank
    shape = tf.shape(x, out_type=tf.int64)
    pieces = shape[:first], shape[first : first + len(axes)], shape[first + len(axes) :]
    outer, channels, inner = map(tf.reduce_prod, pieces)
    x = tf.reshape(x, [outer, channels, inner])

    def vector(name: str) -> tf.Tensor:
        return tf.reshape(inputs[name], [channels, 1])

    if attributes["is_training"]:
        count = add_up(tf.cast(outer * inner, x.dtype))

        def average(values: tf.Tensor) -> tf.Tensor:
            return add_up(tf.reduce_sum(values, (0, 2)))[:, None] / tf.maximum(count, 1)

        centered = x - average(x)
        centered -= average(centered)  # What rounding the mean lost.
        variance = average(tf.square(centered))
    else:
        centered, variance = x - vector("mean"), vector("variance")
    v = centered * tf.math.rsqrt(variance + attributes["epsilon"])
    v = v * vector("scale") if "scale" in inputs else v
    v = v + vector("offset") if "offset" in inputs else v
    return tf.reshape(v, shape) + inputs["side_input"]


def _second_order(
    op: tf.Operation, incoming: dict[str, tf.Tensor], synchronized: bool = False
) -> Gradients:
    """Differentiates a gradient op through plain ops. `incoming` is named by forward's inputs."""
    attributes = _attributes(op)
    has_side_input, has_side_tensor = op.get_attr("has_side_input"), op.get_attr("num_side_inputs")
    dy, x, scale, offset, mean, variance, reserve = op.inputs[:7]
    real = mean.dtype
    originals = {"dy": dy, "x": x, "scale": scale, "offset": offset}
    if not attributes["is_training"]:  # Saved statistics are functions of x, computed again here.
        originals |= {"mean": mean, "variance": variance}
    if has_side_tensor:
        originals["side_input"] = op.inputs[7]
    inputs = {n: tf.identity(tf.cast(t, real)) for n, t in originals.items() if _is_given(t)}
    inputs.setdefault("side_input", tf.zeros_like(inputs["x"]))
    for name, neutral in (("scale", tf.ones_like), ("offset", tf.zeros_like)):
        inputs.setdefault(name, neutral(mean))

    def activate(v: tf.Tensor) -> tf.Tensor:
        if slope is not None:
            return v * slope
        return _activations.FORMULAS[attributes["activation"]](v, attributes["negative_slope"])

    slope = None
    if has_side_input and not has_side_tensor and attributes["activation"] != "none":
        # Only the mask knows the slope.
        ones = tf.ones_like(dy), x, scale, offset, mean, variance, reserve
        gated = raw_ops.fused_batch_norm_grad_ex(*ones, [], [], has_side_input=True, **attributes)
        slope = tf.stop_gradient(tf.cast(gated[1], real))
    if not has_side_input:
        incoming.pop("side_input", None)

    with tf.GradientTape(watch_accessed_variables=False) as outer:
        outer.watch(inputs)
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(inputs)
            add_up = _replicas.add_up if synchronized else tf.identity
            y = activate(_normalize_in_plain_ops(inputs, attributes, add_up))
        firsts = inner.gradient(y, [inputs[name] for name in incoming], inputs["dy"])
        total = tf.add_n(
            [
                tf.reduce_sum(first * tf.cast(weight, real))
                for first, weight in zip(firsts, incoming.values(), strict=True)
            ]
        )
    found = outer.gradient(total, inputs)

    gradients: Gradients = [None] * len(op.inputs)
    for position, name in enumerate(
        ("dy", "x", "scale", "offset", "mean", "variance", "", "side_input")
    ):
        if name in originals and _is_given(originals[name]) and found[name] is not None:
            gradients[position] = tf.cast(found[name], originals[name].dtype)
    return gradients


@tf.RegisterGradient("FusedBatchNormGradEx")
def _backward_gradient(op: tf.Operation, *incoming: tf.Tensor) -> Gradients:
    names = ("x", "side_input", "scale", "offset")[: 4 if op.get_attr("parameter_gradients") else 2]
    return _second_order(op, dict(zip(names, incoming, strict=False)))


@tf.RegisterGradient("FusedBatchNormExGradientSums")
def _sums_gradient(op: tf.Operation, _: Any, scale: tf.Tensor, offset: tf.Tensor) -> Gradients:
    _require_replicas()
    return _second_order(op, {"scale": scale, "offset": offset}, synchronized=True)


@tf.RegisterGradient("FusedBatchNormExInputGradient")
def _input_gradient_gradient(op: tf.Operation, x: tf.Tensor, side_input: tf.Tensor) -> Gradients:
    _require_replicas()
    return _second_order(op, {"x": x, "side_input": side_input}, synchronized=True)


# FusedBatchNormExNormalize's gradient covers the moments too.
tf.no_gradient("FusedBatchNormExMoments")


@tf.RegisterGradient("VarianceToInvVariance")
def _to_inv_variance_gradient(op: tf.Operation, incoming: tf.Tensor) -> Gradients:
    gradient = incoming * -0.5 * op.outputs[0] ** 3
    return [gradient, tf.cast(tf.reduce_sum(gradient), tf.float64)]


@tf.RegisterGradient("InvVarianceToVariance")
def _to_variance_gradient(op: tf.Operation, incoming: tf.Tensor) -> Gradients:
    inv_variance, size = op.inputs[0], tf.cast(op.inputs[2], incoming.dtype)
    unclamped = tf.cast(op.outputs[0] > 0, incoming.dtype)
    incoming *= unclamped * size / tf.maximum(size - 1, 1)
    return [incoming * -2 / inv_variance**3, -tf.cast(tf.reduce_sum(incoming), tf.float64), None]


def _loop(pfor_input: Any) -> Sequence[Any]:
    """Each mapped call has statistics of its own, so a loop is right; this one does not warn."""
    wrapped: Sequence[Any] = pfor._fallback_converter(pfor_input, warn=False)
    return wrapped


for _name in (
    "FusedBatchNormEx",
    "FusedBatchNormGradEx",
    "VarianceToInvVariance",
    "InvVarianceToVariance",
):
    pfor.RegisterPFor(_name)(_loop)
