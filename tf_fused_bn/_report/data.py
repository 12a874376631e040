"""The one batch that the report trains on. It is kept on the CPU, where `fit` gets its own from."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn._keras import graph, keras, symbolic_inputs
from tf_fused_bn._report.failure import Failure, gist


@dataclasses.dataclass(frozen=True)
class Batch:
    inputs: Any
    whole: Any = None  # With any labels and weights, as `train_step` takes it, if the user gave it.

    @property
    def size(self) -> int:
        return int(tf.nest.flatten(self.inputs)[0].shape[0])


class _Probe(keras.Model):
    """Has Keras itself make the batch, out of whatever `fit` takes."""

    def __init__(self, batches: list[Any]) -> None:
        super().__init__(name="probe")
        self._keep = batches.append

    def test_step(self, data: Any) -> dict[str, Any]:
        self._keep(data)
        return {"loss": 0.0}  # Some versions of Keras need a log.


def batch_for(model: Any, x: Any, y: Any, size: int) -> Batch:
    if x is not None:
        whole = _first_batch(x, y, size)
        return Batch(keras.utils.unpack_x_y_sample_weight(whole)[0], whole)
    if y is not None:
        raise Failure("y is given, but x is None: give both, or neither.")
    inputs = symbolic_inputs(model)
    if inputs is None or any(None in symbol.shape[1:] for symbol in tf.nest.flatten(inputs)):
        raise Failure(f"x is None, but {model.name} leaves its input's shape open: give a batch.")
    specs = tf.nest.map_structure(lambda one: tf.TensorSpec(one.shape[1:], one.dtype), inputs)
    return Batch(random_inputs(model, specs, size))


def _first_batch(x: Any, y: Any, size: int) -> Any:
    batches: list[Any] = []
    (probe := _Probe(batches)).compile(run_eagerly=True)
    try:
        with tf.device("CPU"):
            probe.evaluate(x, y, batch_size=size, steps=1, verbose=0, return_dict=True)
    except (ValueError, TypeError, IndexError, StopIteration) as error:
        raise Failure(f"x and y are not what `fit` takes: {gist(error)}") from error
    if not batches:
        raise Failure("x gives no batch: give one with some samples.")
    return batches[0]


def random_inputs(model: Any, specs: Any, size: int) -> Any:
    """`specs` are of one sample."""
    layers, rng = graph.descendants(model), np.random.default_rng(0)
    vocabularies = [one.input_dim for one in layers if isinstance(one, keras.layers.Embedding)]

    def make(spec: tf.TensorSpec) -> tf.Tensor:
        shape = [size, *spec.shape]
        if spec.dtype.is_floating:
            return tf.cast(rng.standard_normal(shape, "float32"), spec.dtype)
        if spec.dtype.is_integer:
            end = min(vocabularies, default=256 if spec.dtype == tf.uint8 else 2)
            return tf.cast(rng.integers(0, min(end, spec.dtype.max), shape), spec.dtype)
        return tf.fill(shape, "text") if spec.dtype == tf.string else tf.ones(shape, spec.dtype)

    with tf.device("CPU"):
        return tf.nest.map_structure(make, specs)
