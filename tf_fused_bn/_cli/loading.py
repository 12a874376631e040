"""The model that the user asked about, and a batch for it."""

import dataclasses
import importlib
import itertools
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from tf_fused_bn._keras import IS_LEGACY, keras, symbolic_inputs
from tf_fused_bn._report import data
from tf_fused_bn._report.failure import Failure, gist

POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")


@dataclasses.dataclass
class Request:
    path: str
    batch_size: int
    shapes: list[list[int]]
    modules: list[str]
    policy: str | None = None  # In place of the model's own.
    allows_code: bool = False


def parse_shape(text: str) -> list[int]:
    sizes = re.split(r"\s*[,xX×]\s*", text.strip("()[], "))
    if not all(size.isascii() and size.isdigit() and int(size) > 0 for size in sizes):
        raise Failure(f"--input_shape is {text!r}: give sizes without the batch, as in 224,224,3.")
    return list(map(int, sizes))


def load(request: Request) -> tuple[Any, Any]:
    """The model, and random inputs for it."""
    with keras.utils.custom_object_scope(_custom_objects(request.modules)):
        return _load(request)


def _load(request: Request) -> tuple[Any, Any]:
    model = _read(request)
    batch = data.random_inputs(model, _sample_specs(model, request.shapes), request.batch_size)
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
        config = json.loads(text, object_hook=with_policy)
        copy = keras.utils.deserialize_keras_object(config, safe_mode=False)  # It has run already.
        copy(batch)
        copy.set_weights(model.get_weights())
    except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
        raise Failure(
            f"--policy is {policy}, and {model.name} does not run in it: {gist(error)} Leave it out."
        ) from None
    finally:
        keras.mixed_precision.set_global_policy(earlier)
    return copy


def _custom_objects(modules: list[str]) -> dict[str, Any]:
    """The classes and functions that those define, for any that are not registered."""
    found: dict[str, Any] = {}
    for name in modules:
        try:
            members = vars(importlib.import_module(name))
        except (ImportError, ValueError, TypeError) as error:
            raise Failure(
                f"--import is {name!r}, which fails: {error}. Give a module's name, as in my.layers."
            ) from None
        found |= {key: v for key, v in members.items() if getattr(v, "__module__", None) == name}
    return found


def _read(request: Request) -> Any:
    path = request.path
    if not Path(path).is_file():
        raise Failure(f"{path} is not a file: give the path of a .keras model.")
    try:
        # Some versions of Keras run the code in an .h5 file in spite of safe_mode.
        if request.allows_code or not _is_h5_with_code(path):
            return keras.models.load_model(path, compile=False, safe_mode=not request.allows_code)
    except Exception as error:  # A damaged file raises whatever its zip, JSON or HDF5 reader does.
        if "safe_mode" not in str(error):
            for_keras_2 = " If Keras 2 saved it, install tf_keras and set TF_USE_LEGACY_KERAS=1."
            raise Failure(
                f"{path} cannot be loaded: {gist(error)}\nGive a .keras file, and --import=MODULE "
                f"for each module that defines its custom layers.{for_keras_2 * (not IS_LEGACY)}"
            ) from None
    raise Failure(f"{path} holds code, as in a Lambda layer: if you trust it, add --allow_code.")


def _is_h5_with_code(path: str) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return '"class_name": "Lambda"' in json.dumps(json.loads(file.attrs["model_config"]))


def saved_jit_compile(path: str) -> bool | None:
    """None where the file does not say. Loading the rest of `compile` would need the user's losses."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        config = json.loads(archive.read("config.json"))
    found = (config.get("compile_config") or {}).get("jit_compile")
    return found if isinstance(found, bool) else None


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
