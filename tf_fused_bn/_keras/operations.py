"""The steps of a functional model that are not layers, such as `x + y`, and activation layers."""

from typing import Any

from tf_fused_bn._keras import IS_LEGACY, Layer, keras

# What a class must derive from to be one.
Operation: Any = Layer if IS_LEGACY else keras.Operation


def base_config(operation: Any) -> dict[str, Any]:
    return dict(Layer.get_config(operation)) if IS_LEGACY else {"name": operation.name}


def deserialize(config: Any) -> Any:
    return (keras.layers.deserialize if IS_LEGACY else keras.utils.deserialize_keras_object)(config)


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
