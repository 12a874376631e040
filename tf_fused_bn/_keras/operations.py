"""The steps of a functional model that are not layers, such as `x + y`, and how calls are stored."""

from typing import Any

from tf_fused_bn._keras import IS_LEGACY, Layer, keras

# What a class must derive from to be one.
Operation: Any = Layer if IS_LEGACY else keras.Operation
# And the arguments that keep it from casting.
OPERATION_ARGUMENTS: dict[str, Any] = {"autocast": False} if IS_LEGACY else {}


def name_of(operation: Any) -> str:
    """The class of one of Keras 3's own operations, or the symbol of tf_keras' TFOpLambda."""
    if IS_LEGACY:
        return str(operation.symbol) if type(operation).__name__ == "TFOpLambda" else ""
    is_own = type(operation).__module__.startswith("keras.")
    return type(operation).__name__ if is_own and not isinstance(operation, Layer) else ""


def base_config(operation: Any) -> dict[str, Any]:
    return dict(Layer.get_config(operation)) if IS_LEGACY else {"name": operation.name}


def serialize(operation: Any) -> Any:
    return (keras.layers.serialize if IS_LEGACY else keras.utils.serialize_keras_object)(operation)


def deserialize(config: Any) -> Any:
    return (keras.layers.deserialize if IS_LEGACY else keras.utils.deserialize_keras_object)(config)


def has_settings_in_call(operation: Any) -> bool:
    """Whether its settings, such as a slope, are arguments of the call."""
    return IS_LEGACY and bool(name_of(operation))


def negative_slope_of(leaky_relu: Any) -> float:
    return float(leaky_relu.alpha if IS_LEGACY else leaky_relu.negative_slope)


def activation_layer(name: str, slope: float, /, **kwargs: Any) -> Layer:
    """A stock layer for one of the op's activations."""
    if name == "relu6":
        return keras.layers.ReLU(6.0, **kwargs)
    if name == "leaky_relu":
        return keras.layers.LeakyReLU(slope, **kwargs)
    if name == "gelu_tanh":  # No layer or name has it.
        return keras.layers.Lambda(lambda v: keras.activations.gelu(v, True), **kwargs)
    if name == "hard_silu" and IS_LEGACY:
        return keras.layers.Lambda(
            lambda v: v * keras.activations.relu(v + 3, max_value=6) / 6, **kwargs
        )
    return keras.layers.Activation("swish" if name == "silu" else name, **kwargs)
