"""The boundary to Keras: its private API, and all differences between Keras 3 and tf_keras.

These names are of the Keras behind tf.keras: Keras 3, or tf_keras under TF_USE_LEGACY_KERAS=1.
"""

from typing import Any, TypeVar

import tensorflow as tf

keras: Any = tf.keras
Layer: Any = keras.layers.Layer
StockBatchNormalization: Any = keras.layers.BatchNormalization
# Keras does not export it, and building a model to get it would start TensorFlow's runtime.
Functional: Any = next(cls for cls in keras.Model.__subclasses__() if cls.__name__ == "Functional")

IS_LEGACY: bool = StockBatchNormalization.__module__.startswith("tf_keras")

PACKAGES = ("keras", "tf_keras")  # One process can hold layers of both.

_Class = TypeVar("_Class", bound=type)


def register(cls: _Class) -> _Class:
    keras.utils.register_keras_serializable(package="tf_fused_bn")(cls)
    if IS_LEGACY:  # Its wrappers, such as TimeDistributed, load a layer by its bare name.
        keras.utils.get_custom_objects().setdefault(cls.__name__, cls)
    return cls


def require_tensorflow() -> None:
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise RuntimeError(
            f"Keras' back end is {backend!r}, but tf_fused_bn needs TensorFlow: set "
            "KERAS_BACKEND=tensorflow before importing Keras."
        )


def symbolic_inputs(model: Any) -> Any:
    """In the structure that the model takes them in, or None if it has no Input."""
    inputs = getattr(model, "inputs", None)
    return getattr(model, "_inputs_struct", inputs[0] if inputs and len(inputs) == 1 else inputs)


def compute_dtypes(model: Any) -> set[str]:
    return {layer.compute_dtype for layer in model._flatten_layers()}


def is_keras_own(thing: Any) -> bool:
    """For a class, a function or a tf.function."""
    module = getattr(getattr(thing, "python_function", thing), "__module__", None) or ""
    return module.partition(".")[0] in PACKAGES


def is_export_archive(saved: Any) -> bool:
    """Whether it is what Keras' `export` gives to tf.saved_model.save."""
    return hasattr(saved, "_all_variables") and hasattr(saved, "_misc_assets")


# Where a graph leaves for OpenVINO, which reads it without saving or freezing it.
OPENVINO_FUNCTION = "keras.src.export.openvino:get_concrete_fn"
# Where tf_keras makes a dataset of arrays, which does not show its batch size.
ARRAY_ADAPTER = "tf_keras.src.engine.data_adapter:TensorLikeDataAdapter.get_dataset"
