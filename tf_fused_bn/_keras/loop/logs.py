"""Hands each step's logs to the callbacks once they have been read, so the next step need not wait.

Threads do the reading. The callbacks still run in the caller's thread, in order.
"""

import collections
import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import tensorflow as tf

from tf_fused_bn._keras.loop.batches import awaited, copied
from tf_fused_bn._keras.loop.launcher import Launcher

_MOST_UNREAD = 3  # Steps.


def minds_batches(callback: Any, kind: str, callbacks: Any) -> bool:
    """Whether it could tell that its logs came late. `callbacks` is Keras' module of that name."""
    if getattr(callback, "async_safe", False):
        return False
    scopes = (f"{kind}_", "") if kind == "train" else (f"{kind}_",)
    hooks = [f"on_{scope}batch_{edge}" for scope in scopes for edge in ("begin", "end")]
    if not vars(callback).keys().isdisjoint(hooks):
        return True
    cls = type(callback)
    if cls in (callbacks.ModelCheckpoint, callbacks.BackupAndRestore):
        return kind == "train" and callback.save_freq != "epoch"
    if cls is callbacks.TensorBoard:
        return bool(callback.update_freq != "epoch" or callback._should_trace)
    overrides = any(getattr(cls, hook) is not getattr(callbacks.Callback, hook) for hook in hooks)
    return overrides and cls is not callbacks.ProgbarLogger


class LateLogs:
    def __init__(self, readers: Executor, launcher: Launcher | None, are_keras_own: bool) -> None:
        self._readers, self._launcher, self._are_keras_own = readers, launcher, are_keras_own
        self._unread: collections.deque[tuple[Callable[[Any], None], Any, list[Any]]]
        self._unread = collections.deque()

    def add(self, hand_over: Callable[[Any], None], logs: Any) -> None:
        read = functools.partial(self._read_after, self._launcher.calls if self._launcher else 0)
        values = [
            self._readers.submit(read, value) if isinstance(value, tf.Tensor) else value
            for value in tf.nest.flatten(logs)
        ]
        self._unread.append((hand_over, logs, values))
        while self._unread and (len(self._unread) > _MOST_UNREAD or self._is_first_read()):
            self._hand_over_first()

    def flush(self) -> None:
        while self._unread:
            self._hand_over_first()

    def _read_after(self, calls: int, value: tf.Tensor) -> tf.Tensor:
        if self._launcher:
            self._launcher.wait_for(calls)
        return _read(value)

    def _is_first_read(self) -> bool:
        return all(value.done() for value in self._unread[0][2] if isinstance(value, Future))

    def _hand_over_first(self) -> None:
        hand_over, logs, values = self._unread.popleft()
        try:
            read = list(map(awaited, values))
            # Some versions' progress bar takes its means in TensorFlow, and would wait for the GPU.
            with tf.device("CPU") if self._are_keras_own else contextlib.nullcontext():
                hand_over(tf.nest.pack_sequence_as(logs, read))
        except BaseException:
            self._unread.clear()  # With stock, no later step would have run.
            raise


def _read(value: tf.Tensor) -> tf.Tensor:
    with tf.device("CPU"):
        return copied(value)
