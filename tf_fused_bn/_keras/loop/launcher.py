"""Starts a compiled step's GPU work from another thread, while Python prepares the next step.

Where the CPU bounds a step, Python's share of it would otherwise come on top of the launches.

Only `wait` may raise a step's error. An op that raises it, such as the next step or a read of the
logs, deadlocks TensorFlow if another thread raises meanwhile, as at the end of the data.
"""

from collections.abc import Callable
from types import TracebackType
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow

MOST_STEPS = 2  # One that is being started, and the next.


class Launcher:
    """After a step's error, no later step runs.

    Attributes:
        calls: How many tf.functions it has been given.
    """

    def __init__(self) -> None:
        self.calls = 0
        self._executor = _tensorflow.executor_with_thread()
        self._specs: list[Any] = []
        self._is_known = False

    def expect(self, batch: Any) -> None:
        """A new kind of batch may be compiled, and should then fail just as with stock."""
        last, self._specs = self._specs, list(map(_spec, tf.nest.flatten(batch)))
        self._is_known = self._specs == last

    def call(self, function: Callable[[], Any]) -> Any:
        """It returns early if this is the step for a known kind of batch."""
        is_known, self._is_known = self._is_known, False
        self._executor.wait()
        self.calls += 1
        return _tensorflow.call_on(self._executor, function) if is_known else function()

    def wait_for(self, calls: int) -> None:
        """Any thread may wait until that many have run, and gets the error of the last one."""
        try:
            self._executor.wait()
        except tf.errors.OpError:
            if calls == self.calls:
                raise

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: TracebackType | None) -> None:
        try:
            self._executor.wait()
        except tf.errors.OpError:
            if error is None:
                raise
        finally:
            self._executor.clear_error()
            del self._executor  # This ends its thread, which a traceback would keep.


def _spec(value: Any) -> Any:
    return (value.dtype, tuple(value.shape)) if isinstance(value, tf.Tensor) else type(value)
