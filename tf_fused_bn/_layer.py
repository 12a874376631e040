"""The Keras layer."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn import _activations, _arguments, _library, _masking, _ops, _replicas
from tf_fused_bn._keras import IS_LEGACY, StockBatchNormalization, keras, register


def _split(structure: Any) -> tuple[Any, Any]:
    """x and the side input, or their masks."""
    if not isinstance(structure, (list, tuple)):
        return structure, None
    if len(structure) not in (1, 2):
        raise ValueError(f"inputs has {len(structure)} entries: give x, or [x, side_input].")
    return structure[0], structure[1] if len(structure) == 2 else None


def main_shape(input_shape: Any) -> Any:
    """The shape of x, once a side input's has been checked against it."""
    nested = isinstance(input_shape, (list, tuple)) and input_shape
    if not nested or not isinstance(input_shape[0], (list, tuple, tf.TensorShape)):
        return input_shape
    shape, side = _split(input_shape)
    if side is not None and not tf.TensorShape(shape).is_compatible_with(side):
        raise ValueError(
            f"side_input has shape {tuple(side)}, but x has shape {tuple(shape)}: they must be "
            "equal. To broadcast, use an Add layer."
        )
    return shape


@register
class FusedBatchNormalization(StockBatchNormalization):
    """`activation(BatchNormalization(x) + side_input)` in one op.

    Call it on `x` or on `[x, side_input]`. It takes every argument of `BatchNormalization`, and
    has the same weights.

    Args:
        activation: None, "relu", "relu6", "leaky_relu", "silu" or "hard_silu", or Keras' other
            name or its function for one of them.
        negative_slope: Of "leaky_relu".
        bessel: Whether the moving variance takes the batch's times `M / max(M - 1, 1)`. None does
            as the stock layer: never in Keras 3, and in tf_keras where it uses its fused op.
        backend: "auto", "cpu", "cuda" or "cudnn". "cudnn" does not run under XLA.
    """

    def __init__(
        self,
        *args: Any,
        activation: str | Callable[..., Any] | None = None,
        negative_slope: float = _activations.DEFAULT_NEGATIVE_SLOPE,
        bessel: bool | None = None,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        _arguments.number("epsilon", self.epsilon, 0)
        _arguments.number("momentum", self.momentum, 0, 1)
        name = _activations.resolve(activation)
        self.activation = None if name == "none" else name
        self.negative_slope = _arguments.number("negative_slope", negative_slope)
        self.bessel = None if bessel is None else _arguments.flag("bessel", bessel)
        self.backend = _arguments.backend(backend)
        self.supports_jit = backend != "cudnn" and not _library.leaves_gpu_unused()
        if self.bessel and self._needs_stock_arithmetic():
            raise ValueError(
                "bessel is True, which renorm, virtual_batch_size and adjustment lack: leave it "
                "out."
            )

    def build(self, input_shape: Any) -> None:
        shape = main_shape(input_shape)
        self._check_shape(shape)
        super().build(shape)
        # A spec would fix the number of inputs. The op checks the shapes.
        self.input_spec = None

    def compute_output_shape(self, input_shape: Any) -> Any:
        shape = main_shape(input_shape)
        known = tf.TensorShape(shape)
        channels = self.moving_mean.shape if self.built else None
        if channels is not None and len(channels) == 1 and known.rank:
            (axis,) = tf.nest.flatten(self.axis)
            if -known.rank <= axis < known.rank and known[axis] not in (None, channels[0]):
                raise ValueError(
                    f"x has shape {known}, but {self.name} was built for {channels[0]} channels "
                    f"on axis {axis}."
                )
        return super().compute_output_shape(shape)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        own, side = _split(mask)
        if _split(inputs)[1] is None:
            return own
        add = keras.layers.Add
        return add.compute_mask(add.__new__(add), list(inputs), [own, side])

    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> tf.Tensor:
        x, side_input = (t if t is None else tf.cast(t, self.compute_dtype) for t in _split(inputs))
        mask = _split(mask)[0]
        if IS_LEGACY:
            training = self._get_training_value(training)
            mask = None if self.fused else mask
        if not self.trainable:
            training = False
        if tf.is_tensor(training) and tf.get_static_value(training) is None:
            return tf.cond(
                tf.cast(training, tf.bool),
                lambda: self._normalize(x, side_input, True, mask),
                lambda: self._normalize(x, side_input, False, mask),
            )
        known = tf.get_static_value(training) if tf.is_tensor(training) else training
        return self._normalize(x, side_input, bool(known), mask)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if IS_LEGACY:  # Its own config leaves these out.
            config |= {"synchronized": self.synchronized, "fused": self.fused}
        own = ("activation", "negative_slope", "bessel", "backend")
        return {**config, **{name: getattr(self, name) for name in own}}

    def _check_shape(self, shape: Any) -> None:
        shape, axes = tf.TensorShape(shape), tf.nest.flatten(self.axis)
        rank = shape.rank or 0
        if rank < 2 or not all(-rank <= a < rank and shape[a] is not None for a in axes):
            raise ValueError(
                f"x has shape {shape} and axis is {self.axis}: x needs a rank of at least 2, and "
                "a known size on that axis."
            )

    def _needs_stock_arithmetic(self, training: bool = True) -> bool:
        if IS_LEGACY and self.virtual_batch_size:  # Its weights have an axis more.
            return True
        return training and bool(self.renorm or IS_LEGACY and self.adjustment)

    @tf.autograph.experimental.do_not_convert
    def _normalize(self, x: tf.Tensor, side_input: Any, training: bool, mask: Any) -> tf.Tensor:
        if mask is not None and not IS_LEGACY and mask.shape.rank != x.shape.rank - 1:
            raise ValueError(
                f"mask has shape {mask.shape}, but x has shape {x.shape}: it needs one dimension "
                "less."
            )
        if self._needs_stock_arithmetic(training):
            return self._normalize_as_stock(x, side_input, training, mask)

        real = _arguments.real_dtype(x)
        weights = self.gamma, self.beta, self.moving_mean, self.moving_variance
        scale, offset, *moving = (w if w is None else self._read(w, real) for w in weights)
        options = _ops.Options(
            epsilon=self.epsilon,
            is_training=training,
            factor=1 - self.momentum,
            activation=self.activation,
            negative_slope=self.negative_slope,
            axis=self.axis,
            bessel=bool(IS_LEGACY and self.fused) if self.bessel is None else self.bessel,
            backend=self.backend,
        )
        synchronized = training and self.synchronized and _replicas.count() > 1
        if training and mask is not None:
            add_up = _replicas.add_up if synchronized and IS_LEGACY else tf.identity
            y, *moving = _masking.train(options, add_up, mask, x, scale, offset, moving, side_input)
        else:
            op = _replicas.forward if synchronized else _library.raw_ops.fused_batch_norm_ex
            y, *moving = _ops.normalize(
                op, options, x, scale, offset, moving[0], moving[1], side_input
            )
        if training:
            for weight, value in zip(weights[2:], moving, strict=True):
                self._write(weight, value)
        return y

    def _read(self, weight: Any, real: tf.DType) -> tf.Tensor:
        value = tf.cast(tf.convert_to_tensor(weight), real)
        if value.shape.rank == 1:
            return value
        # tf_keras keeps the weights of several axes in the rank of x.
        return tf.reshape(value, [value.shape[axis] for axis in sorted(self.axis)])

    def _write(self, weight: Any, value: tf.Tensor) -> None:
        value = tf.cast(value, weight.dtype)
        weight.assign(value if len(weight.shape) == 1 else tf.reshape(value, weight.shape))

    def _normalize_as_stock(
        self, x: tf.Tensor, side_input: Any, training: bool, mask: Any
    ) -> tf.Tensor:
        statistics = [w for w in self.non_trainable_weights if training]
        before = [tf.identity(tf.convert_to_tensor(w)) for w in statistics]
        y = StockBatchNormalization.call(self, x, training=training, mask=mask)
        if statistics:  # As in the op, a bad batch leaves them alone.
            after = [tf.convert_to_tensor(w) for w in statistics]
            usable = tf.reduce_all([tf.math.is_finite(value) for value in after], 0) & (
                tf.size(x) > 0
            )
            for weight, old, new in zip(statistics, before, after, strict=True):
                weight.assign(tf.where(usable, new, old))
        if side_input is not None:
            y += _arguments.operand("side_input", side_input, y.dtype, y.shape, y)
        return _activations.FORMULAS[self.activation or "none"](y, self.negative_slope)
