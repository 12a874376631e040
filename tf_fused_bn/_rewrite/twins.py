"""Loads what `fuse` and `unfuse` saved up to release 0.3. Those files name this module."""

import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from tf_fused_bn._keras import Functional, Layer, graph, keras, operations, register
from tf_fused_bn._keras.layer import FusedBatchNormalization

_FUSED_GROUP = "fused_batch_normalization"


def _known_as(name: str) -> Any:
    """Registers a class under its own name, then takes another: weight files go by that one."""

    def decorate(cls: Any) -> Any:
        register(cls)
        cls.__name__ = name
        return cls

    return decorate


@register
class Absorbed(Layer):
    """Has the name and the place of an Add or an activation whose work a fused layer does.

    Attributes:
        original: That layer and its further arguments, as JSON.
        slot: For an Add, which of its operands the batch norm was.
    """

    def __init__(self, original: str, slot: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.original, self.slot = original, slot
        self.supports_masking = self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return inputs

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**Layer.get_config(self), "original": self.original, "slot": self.slot}


@register
class AbsorbedOperation(operations.Operation):
    """Likewise for an operation such as `x + y`, which passes no mask on."""

    def __init__(self, original: str, slot: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.original, self.slot = original, slot

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.identity(inputs)

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**operations.base_config(self), "original": self.original, "slot": self.slot}


@_known_as("BatchNormalization")
class StandIn(FusedBatchNormalization):
    """A fused layer that weight files count as a stock one."""


@_known_as("FusedBatchNormalization")
class PlainOps(FusedBatchNormalization):
    """A fused layer in stock ops. `unfuse` makes it where no graph can take further layers."""

    def _prefers_stock_ops(self, training: bool) -> bool:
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


def load_weights(model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """For a model from `fuse`, whose .weights.h5 files used to list its norms as our layers."""
    with contextlib.ExitStack() as stack:
        if str(filepath).endswith(".weights.h5") and h5py.is_hdf5(filepath):
            if groups := _groups_of_stock_norms(filepath, model):
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                filepath = str(shutil.copyfile(filepath, Path(folder, "stock.weights.h5")))
                with h5py.File(filepath, "r+") as file:
                    for group in groups:
                        file.move(group, "".join(group.rpartition("fused_")[::2]))
        return model.__class__.load_weights(model, filepath, *args, **kwargs)


def _groups_of_stock_norms(path: Any, model: Any) -> list[str]:
    own = {n.name for n in graph.descendants(model) if isinstance(n, FusedBatchNormalization)}
    with h5py.File(path) as file:
        file.visit((paths := list[str]()).append)
        groups = [p for p in paths if p.rpartition("/")[2].startswith(_FUSED_GROUP)]
        # Only Keras 3 stores a layer's name.
        names = [file[group]["vars"].attrs.get("name") for group in groups]
    return [g for g, name in zip(groups, names, strict=True) if not own or name not in {*own, None}]
