"""An iterator of tf.data whose next batches are fetched and copied while a step runs."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor, Future
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops.target import BATCH_SIZE

# A copy waits for the GPU's work so far, so it overlaps only with the step after that. Each has its
# own thread: one that began when the last had ended would wait for a later step.
MOST_WAITING = 2
_USABLE_SHARE = 0.9  # Of the memory. The allocator cannot fill all of it.


class Batches:
    """It gives the source's batches, its end and its errors, in the source's order.

    Attributes:
        source: The iterator that Keras made.
        due: How many more batches the epoch takes. None is fetched past those.
        fetcher: One thread, which keeps the order.
        copiers: Threads that are never cancelled, since they hold fetched batches.
        device: Where to copy them, if anywhere.
    """

    def __init__(self, source: Iterator[Any]) -> None:
        self.source, self.due = source, math.inf
        self.fetcher: Executor | None = None
        self.copiers: Executor | None = None
        self.device: str | None = None
        self._waiting: collections.deque[Future[Any]] = collections.deque()
        self._room: float | None = None

    def __iter__(self) -> "Batches":
        """Keras' step expects at least one batch, and ends the epoch on this error instead."""
        self._fill(1)
        if isinstance(self._waiting[0].exception(), StopIteration):
            raise StopIteration
        return self

    def __next__(self) -> Any:
        self._fill(1)
        first = self._waiting.popleft()
        self.due -= 1
        self._fill(min(MOST_WAITING, self.due))
        batch = first.result()
        sizes = [v.shape[0] for v in tf.nest.flatten(batch) if _is_dense(v) and v.shape.rank]
        BATCH_SIZE.set(max([*sizes[:1], BATCH_SIZE.get() or 0]))
        return batch

    def forget_cancelled(self) -> None:
        """After the threads have ended. What they did fetch stays, should training go on."""
        fetched = (one for one in self._waiting if not isinstance(one.exception(), CancelledError))
        self._waiting = collections.deque(fetched)

    def _fill(self, count: float) -> None:
        assert self.fetcher and self.copiers
        while len(self._waiting) < count:
            fetched = self.fetcher.submit(next, self.source)
            self._waiting.append(self.copiers.submit(self._copy, fetched))

    def _copy(self, fetched: Future[Any]) -> Any:
        batch, device = fetched.result(), self.device
        values = [v for v in tf.nest.flatten(batch) if _is_dense(v) and "GPU" not in v.device]
        if device and values and self._has_room_for(values, device):
            with contextlib.suppress(tf.errors.ResourceExhaustedError):
                copies = dict(zip(map(id, values), copied(values, device), strict=True))
                return tf.nest.map_structure(lambda value: copies.get(id(value), value), batch)
        return batch

    def _has_room_for(self, values: list[tf.Tensor], device: str) -> bool:
        """A step has run by now, so its peak is known."""
        if self._room is None:
            self._room = spare_bytes(device)
        size: int = sum(value.shape.num_elements() * value.dtype.size for value in values)
        return (MOST_WAITING + 1) * size <= self._room


def _is_dense(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_integer)


def copied(values: list[tf.Tensor], device: str) -> list[tf.Tensor]:
    with tf.device("CPU:0"):  # Or they would be copied as arguments.
        return list(_copier(tuple(value.dtype for value in values), device)(*values))


@functools.cache
def _copier(dtypes: tuple[tf.DType, ...], device: str) -> Any:
    """By way of pinned memory, since a copy from other memory holds up the step's launches.

    In a graph, TensorFlow pins a result that goes to a GPU.
    """

    def copy(*values: tf.Tensor) -> list[tf.Tensor]:
        with tf.device("CPU:0"):
            pinned = [tf.raw_ops.DeepCopy(x=value) for value in values]
        with tf.device(device):
            return list(map(tf.identity, pinned))

    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    return tf.function(copy, autograph=False).get_concrete_function(*specs)


def spare_bytes(device: str) -> float:
    peak: int = tf.config.experimental.get_memory_info(device)["peak"]
    return _USABLE_SHARE * _tensorflow.memory_limit(device) - peak
