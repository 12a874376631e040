"""Starts a compiled step's GPU work from another thread, while Python prepares the next step.

Where the CPU bounds a step, Python's share of it would otherwise come on top of the launches.
"""

from types import TracebackType
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow

MOST_STEPS = 2  # One that is being started, and the next.


class Launcher:
    """A step's error comes when its logs are read, or at the exit, and no later step runs."""

    def __init__(self) -> None:
        self._executor = _tensorflow.executor_with_thread(MOST_STEPS)
        self._usual = _tensorflow.current_executor()
        self._specs: list[Any] = []

    def before_step(self, batch: Any) -> None:
        """A new kind of batch may be traced and compiled, and then fails just as with stock."""
        last, self._specs = self._specs, list(map(_spec, tf.nest.flatten(batch)))
        is_known = self._specs == last
        if not is_known:
            self._executor.wait()
        _tensorflow.use_executor(self._executor if is_known else self._usual)

    def after_step(self) -> None:
        _tensorflow.use_executor(self._usual)

    def has_succeeded(self) -> bool:
        """Any thread may ask. It waits until every step so far has been started."""
        try:
            self._executor.wait()
        except tf.errors.OpError:
            return False
        return True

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
