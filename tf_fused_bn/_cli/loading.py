"""The model that the user asked about, and a batch for it."""

import dataclasses
import importlib
import itertools
import json
import re
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_fused_bn._keras import keras, symbolic_inputs

POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")


class Failure(Exception):
    """Its message is for the user."""


@dataclasses.dataclass
class Request:
    path: str
    batch_size: int
    steps: int
    shapes: list[list[int]]
    modules: list[str]
    policy: str | None = None  # In place of the model's own.


def parse_shape(text: str) -> list[int]:
    sizes = re.split(r"\s*[,xX×]\s*", text.strip("()[], "))
    if not all(size.isascii() and size.isdigit() and int(size) > 0 for size in sizes):
        raise Failure(f"--input_shape is {text!r}: give sizes without the batch, as in 224,224,3.")
    return list(map(int, sizes))


def gist(error: Exception) -> str:
    """Keras puts the cause below a line of its own for each layer that the error passed."""
    lines = (line.strip() for line in re.sub(r"\x1b\[\d*m", "", str(error)).splitlines())
    causes = (line for line in lines if line and not line.startswith("Exception encountered"))
    return next(causes, type(error).__name__)[:300]


def load(request: Request) -> tuple[Any, Any]:
    """The model and a batch. Each call gives equal copies, which draw the same random numbers."""
    keras.utils.set_random_seed(0)
    model = _read(request)
    batch = _batch_for(model, request)
    try:
        model(batch)
    except tf.errors.ResourceExhaustedError:
        raise
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise Failure(
            f"{model.name} does not take the batch: {gist(error)} Check --input_shape."
        ) from None
    return _in_policy(model, batch, request.policy) if request.policy else model, batch


def _in_policy(model: Any, batch: Any, policy: str) -> Any:
    """Layers take theirs from their config, or from the global one where code creates them."""

    def with_policy(found: dict[str, Any]) -> dict[str, Any]:
        dtype = found.get("dtype")
        name = dtype.get("config", {}).get("name") if isinstance(dtype, dict) else dtype
        return found | {"dtype": policy} if "trainable" in found and name in POLICIES else found

    text = json.dumps(keras.utils.serialize_keras_object(model))
    earlier = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(policy)
    try:
        copy = keras.utils.deserialize_keras_object(json.loads(text, object_hook=with_policy))
        copy(batch)
        copy.set_weights(model.get_weights())
    except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
        raise Failure(
            f"--policy is {policy}, and {model.name} does not run in it: {gist(error)} Leave it out."
        ) from None
    finally:
        keras.mixed_precision.set_global_policy(earlier)
    return copy


def _read(request: Request) -> Any:
    if not Path(request.path).is_file():
        raise Failure(f"{request.path} is not a file: give the path of a .keras model.")
    for name in request.modules:
        try:
            importlib.import_module(name)
        except (ImportError, ValueError, TypeError) as error:
            raise Failure(
                f"--import is {name!r}, which fails: {error}. Give a module's name, as in my.layers."
            ) from None
    try:
        return keras.models.load_model(request.path, compile=False)
    except Exception as error:  # A damaged file raises whatever its zip, JSON or HDF5 reader does.
        raise Failure(
            f"{request.path} cannot be loaded: {gist(error)}\nGive a .keras file, and "
            "--import=MODULE for each module that registers its custom layers."
        ) from None


def _sample_specs(model: Any, shapes: list[list[int]]) -> Any:
    inputs = symbolic_inputs(model)
    if inputs is None:
        if not shapes:
            raise Failure(f"{model.name} has no Input: give --input_shape, as in 224,224,3.")
        specs = [tf.TensorSpec(shape) for shape in shapes]
        return specs if len(specs) > 1 else specs[0]
    symbols = tf.nest.flatten(inputs)
    if shapes and len(shapes) != len(symbols):
        raise Failure(
            f"Got {len(shapes)} of --input_shape: give one for each of the {len(symbols)} inputs."
        )
    specs = []
    for symbol, given in itertools.zip_longest(symbols, shapes):
        own = tf.TensorShape(symbol.shape[1:])
        if not (own.is_compatible_with(given) if given else own.is_fully_defined()):
            raise Failure(
                f"The input {symbol.name} has the shape {own}, and --input_shape is {given}: give "
                "one that fits it, without the batch."
            )
        specs.append(tf.TensorSpec(given or own, symbol.dtype))
    return tf.nest.pack_sequence_as(inputs, specs)


def _batch_for(model: Any, request: Request) -> Any:
    def make(spec: tf.TensorSpec) -> tf.Tensor:
        shape = [request.batch_size, *spec.shape]
        if spec.dtype.is_floating:
            return tf.cast(tf.random.normal(shape), spec.dtype)
        return tf.fill(shape, "text") if spec.dtype == tf.string else tf.ones(shape, spec.dtype)

    return tf.nest.map_structure(make, _sample_specs(model, request.shapes))
