"""An iterator of tf.data whose next batches are fetched and copied while a step runs."""

import collections
import contextlib
import math
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._keras.loop.launcher import MOST_STEPS, Launcher
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.target import BATCH_SIZE

# A copy waits for the GPU's work so far, so it overlaps only with the step after that.
_MOST_WAITING = 2
_USABLE_SHARE = 0.9  # Of the memory. The allocator cannot fill all of it.


class Batches:
    """It gives the source's batches, its end and its errors, in the source's order.

    Attributes:
        source: The iterator that Keras made.
        due: How many more batches the epoch takes. None is fetched past those.
        fetcher: One thread.
        copiers: A thread for each tensor. If they took turns, the GPU would run dry meanwhile.
        device: Where to copy them, if anywhere.
        launcher: It is told of each batch that a step takes.
    """

    def __init__(self, source: Iterator[Any]) -> None:
        self.source, self.due = source, math.inf
        self.fetcher: Executor | None = None
        self.copiers: Executor | None = None
        self.device: str | None = None
        self.launcher: Launcher | None = None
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
        self._fill(min(_MOST_WAITING, self.due))
        batch = tf.nest.map_structure(awaited, first.result())
        sizes = [v.shape[0] for v in tf.nest.flatten(batch) if _is_dense(v) and v.shape.rank]
        BATCH_SIZE.set(max([*sizes[:1], BATCH_SIZE.get() or 0]))
        if self.launcher:
            self.launcher.expect(batch)
        return batch

    def forget_cancelled(self) -> None:
        """After the fetcher has ended. What it did fetch stays, should training go on."""
        self._waiting = collections.deque(one for one in self._waiting if not one.cancelled())

    def _fill(self, count: float) -> None:
        assert self.fetcher
        while len(self._waiting) < count:
            self._waiting.append(self.fetcher.submit(self._fetch))

    def _fetch(self) -> Any:
        batch = next(self.source)
        copiers, device = self.copiers, self.device
        if not (copiers and device):
            return batch
        batch = tf.nest.map_structure(_pinned, batch)  # Before a generator can refill its buffer.
        if not self._has_room_for(batch, device):
            return batch
        return tf.nest.map_structure(
            lambda v: copiers.submit(_sent, v, device) if _is_dense(v) else v, batch
        )

    def _has_room_for(self, batch: Any, device: str) -> bool:
        """A step has run by now, so its peak is known."""
        if self._room is None:
            self._room = spare_bytes(device)
        values = filter(_is_dense, tf.nest.flatten(batch))
        size: int = sum(value.shape.num_elements() * value.dtype.size for value in values)
        return (_MOST_WAITING + MOST_STEPS) * size <= self._room


def _is_dense(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_integer)


def awaited(value: Any) -> Any:
    return value.result() if isinstance(value, Future) else value


def _pinned(value: Any) -> Any:
    """A copy from pageable memory would hold up the running step's launches."""
    if _is_dense(value) and "CPU" in value.backing_device:
        with contextlib.suppress(tf.errors.ResourceExhaustedError), tf.device("CPU"):
            return raw_ops.fused_batch_norm_pinned_copy(value)
    return value


def _sent(value: tf.Tensor, device: str) -> tf.Tensor:
    with contextlib.suppress(tf.errors.ResourceExhaustedError), tf.device(device):
        return copied(value)
    return value


def copied(value: tf.Tensor) -> tf.Tensor:
    """To the current device. An op lets other threads run while it waits."""
    return tf.raw_ops.Identity(input=value)


def spare_bytes(device: str) -> float:
    peak: int = tf.config.experimental.get_memory_info(device)["peak"]
    return _USABLE_SHARE * _tensorflow.memory_limit(device) - peak
