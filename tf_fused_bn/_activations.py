"""The activations: their names, and their formulas in plain TensorFlow ops."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

DEFAULT_NEGATIVE_SLOPE = 0.2

# Each takes the value and the negative slope.
FORMULAS: dict[str, Callable[[tf.Tensor, float], tf.Tensor]] = {
    "none": lambda v, _: v,
    "relu": lambda v, _: tf.nn.relu(v),
    "relu6": lambda v, _: tf.nn.relu6(v),
    "leaky_relu": lambda v, slope: tf.where(v > 0, v, v * slope),
    "silu": lambda v, _: v * tf.sigmoid(v),
    "hard_silu": lambda v, _: v * tf.nn.relu6(v + 3) / 6,
}
_ALIASES = {"linear": "none", "swish": "silu", "hard_swish": "hard_silu"}
_FRAMEWORKS = ("keras", "tf_keras", "tensorflow")


def find(activation: Any) -> str | None:
    """The op's name for a name or a function of Keras or TensorFlow, if it has one."""
    if activation is None:
        return "none"
    name = activation
    if not isinstance(activation, str):
        # A user's own function may do anything, whatever its name.
        if str(getattr(activation, "__module__", "")).partition(".")[0] not in _FRAMEWORKS:
            return None
        name = getattr(activation, "__name__", "")
    name = _ALIASES.get(name, name)
    return name if name in FORMULAS else None


def resolve(activation: Any) -> str:
    if name := find(activation):
        return name
    raise ValueError(
        f"activation is {activation!r}: use None or one of {', '.join(list(FORMULAS)[1:])}, or "
        "apply it after the batch norm."
    )
