"""The activations: their names, and their formulas in plain TensorFlow ops."""

import contextvars
import inspect
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

DEFAULT_NEGATIVE_SLOPE = 0.2
IS_FOR_EXPORT = contextvars.ContextVar("is_for_export", default=False)


def _gelu_tanh(v: tf.Tensor, _: float) -> tf.Tensor:
    # tf.nn.gelu rounds its constant to float32.
    return v * tf.sigmoid(2 * 0.7978845608028654 * (v + 0.044715 * v * v * v))


# Each takes the value and the negative slope.
FORMULAS: dict[str, Callable[[tf.Tensor, float], tf.Tensor]] = {
    "none": lambda v, _: v,
    "relu": lambda v, _: tf.nn.relu(v),
    "relu6": lambda v, _: tf.nn.relu6(v),
    "leaky_relu": lambda v, slope: tf.where(v > 0, v, v * slope),
    "silu": lambda v, _: v * tf.sigmoid(v),
    "hard_silu": lambda v, _: v * (tf.nn.relu6(v + 3) / 6),
    "gelu": lambda v, _: v * (0.5 * tf.math.erfc(v * -0.7071067811865476)),
    "gelu_tanh": _gelu_tanh,
    "mish": lambda v, _: v * tf.raw_ops.Tanh(x=tf.nn.softplus(v)),
    "elu": lambda v, _: tf.nn.elu(v),
}
# Less exact far below 0, but neither LiteRT nor ONNX has Erfc.
EXPORTED_FORMULAS: dict[str, Callable[[tf.Tensor, float], tf.Tensor]] = {
    "gelu": lambda v, _: 0.5 * v * (1 + tf.math.erf(v * 0.7071067811865476))
}
_ALIASES = {"linear": "none", "swish": "silu", "hard_swish": "hard_silu"}
_FRAMEWORKS = ("keras", "tf_keras", "tensorflow")


def formula(name: str) -> Callable[[tf.Tensor, float], tf.Tensor]:
    return (FORMULAS | EXPORTED_FORMULAS if IS_FOR_EXPORT.get() else FORMULAS)[name]


def _name_of(function: Any) -> str:
    """Empty unless it is a framework's own. functools.wraps gives any function the same names."""
    module, name = str(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if module.partition(".")[0] not in _FRAMEWORKS:
        return ""
    original: Any = getattr(sys.modules.get(module), name, None)
    if original is not function:
        return ""
    approximates = name == "gelu" and inspect.signature(function).parameters["approximate"].default
    return "gelu_tanh" if approximates else name


def find(activation: Any) -> str | None:
    """The op's name for a name or a function of Keras or TensorFlow, if it has one."""
    if activation is None:
        return "none"
    name = activation if isinstance(activation, str) else _name_of(activation)
    name = _ALIASES.get(name, name)
    return name if name in FORMULAS else None


def resolve(activation: Any) -> str:
    if name := find(activation):
        return name
    raise ValueError(
        f"activation is {activation!r}: use None or one of {', '.join(list(FORMULAS)[1:])}, or "
        "apply it after the batch norm."
    )
