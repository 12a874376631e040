"""The Keras layer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._keras import (
    IS_LEGACY,
    StockBatchNormalization,
    keras,
    norms,
    register,
    require_tensorflow,
)
from tf_fused_bn._keras.norms import Extras
from tf_fused_bn._ops import activations, arguments, library, tracing
from tf_fused_bn._ops.target import Target

_STATISTICS = ("moving_mean", "moving_variance", "moving_stddev", "renorm_mean", "renorm_stddev")
EXTRAS = tuple(field.name for field in dataclasses.fields(Extras))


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
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hard_silu", "gelu", "gelu_tanh",
            "mish" or "elu", or Keras' other name or its function for one of them.
        negative_slope: Of "leaky_relu".
        add_after_activation: Whether to add the side input to the activation's result instead.
        bessel: Whether the moving variance takes the batch's times `M / max(M - 1, 1)`. None does
            as the stock layer: never in Keras 3, and in tf_keras where it uses its fused op.
        backend: "auto", "cpu", "cuda" or "cudnn". "cudnn" does not run under XLA.

    Example:
        norm = tf_fused_bn.FusedBatchNormalization(activation="relu")
        y = norm([convolution(x), x])  # relu(BatchNormalization(convolution(x)) + x)
    """

    add_after_activation = Extras.add_after_activation  # Which pickles of release 0.1 lack.

    def __init__(
        self,
        *args: Any,
        activation: str | Callable[..., Any] | None = Extras.activation,
        negative_slope: float = Extras.negative_slope,
        add_after_activation: bool = Extras.add_after_activation,
        bessel: bool | None = Extras.bessel,
        backend: str = Extras.backend,
        **kwargs: Any,
    ) -> None:
        require_tensorflow()
        tracing.note_use()
        super().__init__(*args, **kwargs)
        for name, most in (("epsilon", float("inf")), ("momentum", 1)):
            if not tf.is_tensor(getattr(self, name)):
                arguments.number(name, getattr(self, name), 0, most)
        name = activations.resolve(activation)
        self._set_extras(
            Extras(
                None if name == "none" else name,
                arguments.number("negative_slope", negative_slope),
                arguments.flag("add_after_activation", add_after_activation),
                None if bessel is None else arguments.flag("bessel", bessel),
                arguments.backend(backend),
            )
        )
        if self.bessel and norms.uses_stock_feature(self, True):
            raise ValueError(
                "bessel is True, which renorm, virtual_batch_size and adjustment lack: leave it "
                "out."
            )

    def _set_extras(self, extras: Extras) -> None:
        self.__dict__.update(dataclasses.asdict(extras))
        compiles = library.traits(extras.backend).runs_under_xla
        self.supports_jit = compiles and not library.leaves_gpu_unused()

    def _get_extras(self) -> Extras:
        return Extras(*(getattr(self, name) for name in EXTRAS))

    def build(self, input_shape: Any) -> None:
        shape = main_shape(input_shape)
        self._check_shape(shape)
        super().build(shape)
        # A spec would fix the number of inputs. The op checks the shapes.
        self.input_spec = None

    def build_from_config(self, config: dict[str, Any]) -> None:
        if not IS_LEGACY:
            super().build_from_config(config)
            return
        with tf.name_scope(self.name):  # Which names the weights, as in a first call.
            super().build_from_config(config)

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
        return keras.layers.Add(name=self.name).compute_mask(list(inputs), [own, side])

    @_tensorflow.never_converted
    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> tf.Tensor:
        x, side_input = _split(inputs)
        mask = _split(mask)[0]
        norms.check_mask(self, x, mask)
        if isinstance(side_input, tf.SparseTensor):
            side_input = tf.sparse.add(tf.zeros_like(x, side_input.dtype), side_input)
        if side_input is not None:
            side_input = tf.cast(side_input, self.compute_dtype)
        if IS_LEGACY and self.fused:
            mask = None
        training = norms.resolve_training(self, training)
        is_obstructed = norms.obstacle(self, x, training, mask)
        if is_obstructed and IS_LEGACY:  # Its stock call takes a tensor for `training`.
            return self._normalize_as_stock(x, side_input, training, mask)

        def in_known_mode(training: bool) -> tf.Tensor:
            if is_obstructed or self._prefers_stock_ops(training):
                return self._normalize_as_stock(x, side_input, training, mask)
            return norms.normalize(self, x, side_input, training, mask, self._get_extras())

        return norms.in_mode(training, in_known_mode)

    def rematerialized_call(self, layer_call: Any, *args: Any, **kwargs: Any) -> Any:
        # That mode would wrap `activation`, of which backward keeps nothing anyway.
        if getattr(self._remat_mode, "mode", None) == "activations":
            return layer_call
        return super().rematerialized_call(layer_call, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if IS_LEGACY:  # Its own config leaves these out.
            config |= {"synchronized": self.synchronized, "fused": self.fused}
        return {**config, **dataclasses.asdict(self._get_extras())}

    def load_own_variables(self, store: Any) -> None:
        if self.built and not len(store.keys()):
            raise ValueError(
                f"The file has no weights for {self.name!r}. A .weights.h5 file goes by the layers' "
                "classes, so load a stock model's file into tf_fused_bn.unfuse(model)."
            )
        super().load_own_variables(store)

    def _check_shape(self, shape: Any) -> None:
        shape, axes = tf.TensorShape(shape), tf.nest.flatten(self.axis)
        rank = shape.rank or 0
        if rank < 2 or not all(-rank <= a < rank and shape[a] is not None for a in axes):
            raise ValueError(
                f"x has shape {shape} and axis is {self.axis}: x needs a rank of at least 2, and "
                "a known size on that axis."
            )

    def _prefers_stock_ops(self, training: bool) -> bool:
        """With given statistics, XLA fuses those into their neighbours, backward too."""
        is_ours_to_choose = self.supports_jit and not tracing.fuses()
        return not training and is_ours_to_choose and Target.current().is_xla

    def _normalize_as_stock(self, x: Any, side_input: Any, training: Any, mask: Any) -> tf.Tensor:
        names = () if training is False else _STATISTICS
        statistics = [getattr(self, name) for name in names if hasattr(self, name)]
        before = [tf.identity(tf.convert_to_tensor(w)) for w in statistics]
        y = StockBatchNormalization.call(self, x, training=training, mask=mask)
        if statistics:  # As in the op, a bad batch leaves them alone.
            after = [tf.convert_to_tensor(w) for w in statistics]
            is_finite = tf.reduce_all([tf.math.is_finite(value) for value in after], 0)
            usable = is_finite & (tf.size(x) > 0)
            for weight, old, new in zip(statistics, before, after, strict=True):
                weight.assign(tf.where(usable, new, old))
        return self._get_extras().finish(y, side_input)
