"""A BatchNormalization layer's call, done by our op, and what group norms share with it.

One process can hold layers of Keras 3 and of tf_keras, so each function goes by its layer.
"""

import dataclasses
import functools
import inspect
import numbers
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import (
    activations,
    arguments,
    broadcasting,
    functions,
    masking,
    plain,
    replicas,
)
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.operands import Op

_STOCK_CLASSES = {
    "keras.src.layers.normalization.batch_normalization": "BatchNormalization",
    "tf_keras.src.layers.normalization.batch_normalization": "BatchNormalizationBase",
    "keras.src.layers.normalization.group_normalization": "GroupNormalization",
    "tf_keras.src.layers.normalization.group_normalization": "GroupNormalization",
}
STOCK_MODULES = tuple(_STOCK_CLASSES)
STOCK_CALLS = {
    f"{module}:{name}.call": name.removesuffix("Base") for module, name in _STOCK_CLASSES.items()
}
TRACED_LAYERS: weakref.WeakSet[Any] = weakref.WeakSet()  # Those that some graph runs our op for.
_SHARED_ARGUMENTS = {
    *("self", "inputs", "mask", "axis", "epsilon", "center", "scale", "kwargs"),
    *("beta_initializer", "beta_regularizer", "beta_constraint"),
    *("gamma_initializer", "gamma_regularizer", "gamma_constraint"),
}
# All that the stock layer's __init__ and call take besides, in any Keras that we know.
_KNOWN_ARGUMENTS = {
    "BatchNormalization": {
        *("training", "momentum", "synchronized", "renorm", "renorm_clipping", "renorm_momentum"),
        *("moving_mean_initializer", "moving_variance_initializer"),
        *("fused", "trainable", "virtual_batch_size", "adjustment", "name"),
    },
    "GroupNormalization": {"groups"},
}


@dataclasses.dataclass(frozen=True)
class Extras:
    """What FusedBatchNormalization takes beyond the stock layer's arguments."""

    activation: str | None = None
    negative_slope: float = activations.DEFAULT_NEGATIVE_SLOPE
    add_after_activation: bool = False
    bessel: bool | None = None
    backend: str = "auto"

    def finish(self, y: tf.Tensor, side_input: Any) -> tf.Tensor:
        """The add and the activation, in plain ops."""
        sides = [] if side_input is None else [side_input]
        return plain.add_and_activate(
            y, sides, self.activation or "none", self.negative_slope, self.add_after_activation
        )


def is_stock_norm(layer: Any) -> bool:
    """A batch or group norm of either Keras, or of a subclass."""
    return any(base.__module__ in STOCK_MODULES for base in type(layer).__mro__)


def _stock_base(layer: Any) -> type:
    return [base for base in type(layer).__mro__ if base.__module__ in STOCK_MODULES][-1]


def kind_of(layer: Any) -> str:
    """The name of the stock class."""
    return _stock_base(layer).__name__.removesuffix("Base")


def _is_number_up_to(limit: float, value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) <= limit


def is_legacy(layer: Any) -> bool:
    return _stock_base(layer).__module__.startswith("tf_keras")


def uses_fused_op(layer: Any) -> bool:
    """Whether the stock `call` runs tf.compat.v1.nn.fused_batch_norm."""
    return is_legacy(layer) and bool(layer.fused)


def runs_on_tensorflow(layer: Any) -> bool:
    return is_legacy(layer) or sys.modules["keras"].backend.backend() == "tensorflow"


def resolve_training(layer: Any, training: Any) -> Any:
    """True, False, or a tensor whose value is not known yet."""
    if is_legacy(layer):
        training = layer._get_training_value(training)
    elif not layer.trainable:
        return False
    if not tf.is_tensor(training):
        return bool(training)
    known = training.numpy() if tf.executing_eagerly() else tf.get_static_value(training)
    return training if known is None else bool(known)


def in_mode(training: Any, call: Callable[[bool], tf.Tensor]) -> tf.Tensor:
    if isinstance(training, bool):
        return call(training)
    return tf.cond(tf.cast(training, tf.bool), lambda: call(True), lambda: call(False))


def is_stock_code(function: Any) -> bool:
    """Whether a Keras defined it. functools.wraps copies a function's names, but not its globals."""
    module = function.__globals__["__name__"] if type(function) is types.FunctionType else ""
    return module in STOCK_MODULES


def unknown_argument(layer: Any) -> str | None:
    """One that a newer Keras has given the stock layer. It may change what the layer computes."""
    base = _stock_base(layer)
    taken = _parameters(vars(base)["__init__"]) | _parameters(vars(base)["call"])
    return min(taken - _SHARED_ARGUMENTS - _KNOWN_ARGUMENTS[kind_of(layer)], default=None)


@functools.cache
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def overridden_helper(layer: Any) -> str | None:
    """A method that the stock `call` relies on, and that this layer has its own version of."""
    for name, method in vars(_stock_base(layer)).items():
        if name.startswith("_") and not name.startswith("__") and callable(method):
            if name in vars(layer) or not is_stock_code(getattr(type(layer), name)):
                return name
    return None


def uses_stock_feature(layer: Any, training: bool) -> str | None:
    """A feature that only the stock arithmetic has."""
    if getattr(layer, "virtual_batch_size", None):  # Its weights have an axis more.
        return "virtual_batch_size"
    for name in ("renorm", "adjustment") if training else ():
        if getattr(layer, name, None):  # Keras 3 has had renorm only since 3.14.
            return name
    return None


def input_obstacle(layer: Any, x: Any) -> str | None:
    """For either kind of norm."""
    if not isinstance(x, tf.Tensor) or (x.shape.rank or 0) < 2:
        return "its input is not a dense tensor of a known rank of 2 or more"
    if x.dtype.is_complex or not tf.as_dtype(layer.compute_dtype or x.dtype).is_floating:
        return "it does not compute in a real type"
    if not _is_number_up_to(sys.float_info.max, layer.epsilon):
        return "its epsilon is not a Python number of 0 or more"
    return None


def obstacle(layer: Any, x: Any, training: Any, mask: Any) -> str | None:
    """Why the op cannot do this call. `training` is resolved."""
    may_train = training is not False
    if feature := uses_stock_feature(layer, may_train):
        return f"it has {feature}"
    if reason := input_obstacle(layer, x):
        return reason
    if not isinstance(training, bool) and _is_synchronized(layer):
        return "it is synchronized, and `training` is a tensor"
    if not isinstance(training, bool) and not tf.compat.v1.executing_eagerly_outside_functions():
        return "`training` is a tensor in a graph of TensorFlow 1"
    if may_train and _is_synchronized(layer) and _tensorflow.has_tangent(_differentiable(layer, x)):
        return "it is synchronized, and a ForwardAccumulator follows it"
    if mask is None:
        return None
    if not isinstance(mask, tf.Tensor) or mask.shape.rank != x.shape.rank - 1:
        return "its mask is not a tensor of one dimension less"
    if may_train and mask.dtype != tf.bool:
        return "its mask is not boolean, and some versions of Keras take that as weights"
    return "tf_keras ignores its mask, with a warning" if uses_fused_op(layer) else None


def _differentiable(layer: Any, x: tf.Tensor) -> list[tf.Tensor]:
    return [x, *map(tf.convert_to_tensor, layer.trainable_weights)]


def check_mask(layer: Any, x: Any, mask: Any) -> None:
    if mask is not None and not is_legacy(layer) and len(mask.shape) != len(x.shape) - 1:
        raise ValueError(
            f"mask has shape {mask.shape}, but x has shape {x.shape}: it needs one dimension less."
        )


def _is_synchronized(layer: Any) -> bool:
    return bool(layer.synchronized) and replicas.count() > 1


def _arithmetic_dtype(layer: Any, x: tf.Tensor, result: tf.DType) -> tf.DType:
    """That of the op's x. Keras 3 widens what autocast has left, and rounds only the result."""
    if is_legacy(layer) or x.dtype == result:
        return result
    return tf.float64 if x.dtype == tf.float64 else tf.float32


def parameters(layer: Any, real: tf.DType) -> tuple[tf.Tensor | None, tf.Tensor | None]:
    """The scale and the offset."""
    scale = _read(layer, layer.gamma, real) if layer.scale else None
    return scale, _read(layer, layer.beta, real) if layer.center else None


def _read(layer: Any, weight: Any, real: tf.DType) -> tf.Tensor:
    value = tf.cast(tf.convert_to_tensor(weight), real)
    if value.shape.rank == 1:
        return value
    # tf_keras keeps the weights of several axes in the rank of x.
    return tf.reshape(value, [value.shape[axis] for axis in sorted(layer.axis)])


def _write(layer: Any, weight: Any, value: tf.Tensor) -> None:
    value = tf.cast(value, weight.dtype)
    value = value if len(weight.shape) == 1 else tf.reshape(value, weight.shape)
    if is_legacy(layer):  # It skips a frozen layer's updates, and lists them for a Session.
        layer.add_update(lambda: weight.assign(value))
    else:
        weight.assign(value)


def _options(layer: Any, training: bool, factor: float, extras: Extras) -> functions.Options:
    stock_bessel = uses_fused_op(layer) and layer._bessels_correction_test_only
    own = dataclasses.asdict(extras)
    own["bessel"] = bool(stock_bessel) if extras.bessel is None else extras.bessel
    return functions.Options(layer.epsilon, training, factor, axis=layer.axis, **own)


@tf.autograph.experimental.do_not_convert
def normalize(
    layer: Any, x: tf.Tensor, side_input: Any, training: bool, mask: Any, own: Extras | None
) -> tf.Tensor:
    """For a call with no `obstacle`. A stock layer has no extras of its `own`, and no side input.

    The side input is in the layer's compute dtype.
    """
    extras = own or Extras()
    if tf.inside_function():
        TRACED_LAYERS.add(layer)
    result_dtype = tf.as_dtype(layer.compute_dtype or x.dtype)
    x = tf.cast(x, _arithmetic_dtype(layer, x, result_dtype))
    synchronized = training and _is_synchronized(layer)
    is_masked = training and mask is not None
    op: Op = raw_ops.fused_batch_norm_ex
    if synchronized and not is_masked:
        op = replicas.forward

    fuses = x.dtype == result_dtype and (side_input is None or isinstance(side_input, tf.Tensor))
    if fuses and side_input is not None and not broadcasting.surely_match(x, side_input):
        # Repeating x on one replica would give its values more weight.
        axes = tf.nest.flatten(layer.axis)
        fuses = not synchronized and broadcasting.may_match(x, side_input, axes)
        op = broadcasting.broadcasting(op) if fuses else op
    fused_extras = extras if fuses else dataclasses.replace(extras, activation=None)
    side = side_input if fuses else None

    real = arguments.real_dtype(x)
    scale, offset = parameters(layer, real)
    statistics = layer.moving_mean, layer.moving_variance
    old = [_read(layer, weight, real) for weight in statistics]
    # A callback may assign a momentum that is a variable. The op then only gives the batch's values.
    is_fixed = _is_number_up_to(1, layer.momentum)
    options = _options(layer, training, 1 - layer.momentum if is_fixed else 1, fused_extras)
    options = dataclasses.replace(options, replaces_stock=own is None)
    if is_masked:
        add_up = replicas.add_up if synchronized and is_legacy(layer) else tf.identity
        y, *new = masking.train(op, options, add_up, mask, x, scale, offset, old, side)
    else:
        y, *new = functions.normalize(op, options, x, scale, offset, old[0], old[1], side)

    for weight, before, after in zip(statistics, old, new, strict=True) if training else ():
        if not is_fixed:
            after = before + (after - before) * (1 - tf.cast(layer.momentum, real))
        _write(layer, weight, after)
    return y if fuses else extras.finish(tf.cast(y, result_dtype), side_input)
