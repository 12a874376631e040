"""What a graph is for: the compiler, the device and its memory, and the size to assume where one is unknown."""

import contextvars
import dataclasses
import math
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow

Capability = tuple[int, int]

_TYPICAL_SIZE = 32  # Of a batch, a height or a width.
# Keras' loop sees the batches, and a trace that leaves their size open does not.
BATCH_SIZE = contextvars.ContextVar[int | None]("batch_size", default=None)


def _among(gpus: list[Any], op: tf.Operation) -> Any:
    """The one that the op runs on, if any. Several logical ones may be one physical GPU."""
    device = tf.DeviceSpec.from_string(op.device)
    if not gpus or device.device_type == "CPU":
        return None
    return gpus[min(device.device_index or 0, len(gpus) - 1)]


@dataclasses.dataclass(frozen=True)
class Target:
    is_xla: bool
    batch_size: int | None = None

    @classmethod
    def current(cls) -> "Target":
        """Of the graph that is being traced, or of eager code."""
        return cls(_tensorflow.is_under_xla(), BATCH_SIZE.get())

    @property
    def has_gpu(self) -> bool:
        return bool(tf.config.list_logical_devices("GPU"))

    @property
    def mixes_precision(self) -> bool:
        """Whether Grappler will run float32 convolutions in float16."""
        return _tensorflow.grappler_mixes_precision()

    def gpu_of(self, op: tf.Operation) -> Capability | None:
        if not (gpu := _among(tf.config.get_visible_devices("GPU"), op)):
            return None
        found: Capability | None = tf.config.experimental.get_device_details(gpu).get(
            "compute_capability"
        )
        return found

    def free_bytes(self, op: tf.Operation) -> float:
        """What TensorFlow may still allocate on the op's device. Only a GPU has a limit."""
        if not (gpu := _among(tf.config.list_logical_devices("GPU"), op)):
            return math.inf
        in_use: int = tf.config.experimental.get_memory_info(gpu.name)["current"]
        return _tensorflow.memory_limit(gpu.name) - in_use

    def elements(self, shape: tf.TensorShape) -> int:
        """For comparing sizes, and for thresholds."""
        sizes = [_TYPICAL_SIZE if size is None else size for size in shape] if shape.rank else []
        return int(tf.TensorShape(sizes).num_elements())

    def sample_bytes(self, value: tf.Tensor) -> int:
        return int(value.dtype.size * self.elements(value.shape[1:]))
