"""The classes that a rewritten model is made of. Their registered names are in users' files."""

from typing import Any

import tensorflow as tf

from tf_fused_bn._keras import IS_LEGACY, Layer, keras, register
from tf_fused_bn._layer import FusedBatchNormalization
from tf_fused_bn._rewrite import graph

# Keras does not export it, and building a model to get it would start TensorFlow's runtime.
Functional: Any = next(cls for cls in keras.Model.__subclasses__() if cls.__name__ == "Functional")


def _known_as(name: str) -> Any:
    """Registers a class under its own name, then takes another: weight files go by that one."""

    def decorate(cls: Any) -> Any:
        register(cls)
        cls.__name__ = name
        return cls

    return decorate


@register
class Absorbed(Layer):
    """Keeps the name and the place of a layer whose work a fused layer does.

    Args:
        original: That layer, serialized, for `unfuse`.
        slot: For an Add, which of its operands the batch norm was.
    """

    def __init__(self, original: str, slot: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.original, self.slot = original, slot
        self.supports_masking = True
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return inputs

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "original": self.original, "slot": self.slot}


_Operation: Any = Layer if IS_LEGACY else keras.Operation


@register
class AbsorbedOperation(_Operation):
    """The same for an operation such as `x + y`, which passes no mask on."""

    def __init__(self, original: str, slot: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.original, self.slot = original, slot

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.identity(inputs)

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() if IS_LEGACY else {"name": self.name}
        return {**config, "original": self.original, "slot": self.slot}


@_known_as("BatchNormalization")
class StandIn(FusedBatchNormalization):
    """A fused layer that weight files count as a stock one.

    It serves where loading builds stock layers again, from a class's own code.
    """


@_known_as("FusedBatchNormalization")
class PlainOps(FusedBatchNormalization):
    """A fused layer in stock ops, where no graph can take an Add or an Activation layer."""

    def _needs_stock_arithmetic(self, training: bool = True) -> bool:
        return True


@_known_as("Functional")
class OrderedFunctional(Functional):
    """A functional model whose layers keep their order through its config."""

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        names = [layer["name"] for layer in config["layers"]]
        model = super().from_config(config, custom_objects)
        graph.put_in_order(model, names)
        return model


def share_frozen_state(copy: Layer, original: Layer) -> None:
    """Makes `copy.trainable` and `original.trainable` one setting, as for the shared layers."""
    state = vars(copy)
    state["_original"] = lambda: original  # A closure, which Keras neither tracks nor saves.


def _get_trainable(layer: Layer) -> Any:
    state = vars(layer)
    if "_original" in state:
        return state["_original"]()._trainable
    if "_trainable" not in state:
        raise AttributeError("_trainable")
    return state["_trainable"]


def _set_trainable(layer: Layer, value: bool) -> None:
    state = vars(layer)
    state["_trainable"] = value
    if "_original" in state:
        state["_original"]()._trainable = value


SHARES_FROZEN_STATE = (FusedBatchNormalization, OrderedFunctional)
for _class in SHARES_FROZEN_STATE:
    _class._trainable = property(_get_trainable, _set_trainable)
