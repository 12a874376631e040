"""Keeps the GPU busy in Keras 3's `fit`, `evaluate` and `predict`.

Keras fetches a batch, copies it, runs the step and reads its logs, one after the other. Its loop stays
as it is here, but gets `batches` that came early, and hands over `logs` that it need not wait for.
The first step is all stock's, and shows whether the model runs our op.
"""

import contextlib
import contextvars
import functools
import logging
import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tf_fused_bn._keras import graph, is_keras_own, norms
from tf_fused_bn._keras.loop import logs
from tf_fused_bn._keras.loop.batches import Batches

_LOG = logging.getLogger("tf_fused_bn")
_EPOCHS = "keras.src.backend.tensorflow.trainer:TFEpochIterator"
_KINDS = {"fit": "train", "evaluate": "test", "predict": "predict"}
_BATCHES = "_tf_fused_bn_batches"  # Of Keras' EpochIterator, which may go on with them next epoch.
_COUNTS = {"steps_per_epoch", "steps_per_execution", "_num_batches", "_steps_seen"}


class _Run:
    """One call of `fit`, `evaluate` or `predict`."""

    def __init__(self, model: Any, kind: str) -> None:
        self.model, self.kind = model, kind
        self.epochs: Any = None  # Keras' EpochIterator, during an epoch.
        self._steps = 0
        self._threads = contextlib.ExitStack()
        self._fetcher: ThreadPoolExecutor | None = None
        self._logs: logs.LateLogs | None = None
        self._defers: bool | None = None

    @functools.cached_property
    def device(self) -> str | None:
        """The GPU to keep busy, if any."""
        model = self.model
        is_distributed = model._distribute_strategy is not None or tf.distribute.has_strategy()
        if is_distributed or model.run_eagerly or tf.config.functions_run_eagerly():
            return None
        return gpu_of(model) if runs_our_op(model) else None

    def is_overlapped(self) -> bool:
        """A step function of the user's own may expect anything of its iterator."""
        is_stock_step = is_keras_own(getattr(self.model, f"{self.kind}_function"))
        return self._steps > 1 and is_stock_step and self.device is not None

    def batches(self, step: int, source: Any) -> Any:
        """What Keras' step gets in the place of its iterator."""
        self._steps += 1
        state = vars(self.epochs)
        if not self.is_overlapped() or not _COUNTS <= state.keys():
            return source
        if _BATCHES not in state or state[_BATCHES].source is not source:
            state[_BATCHES] = Batches(source, self.device or "")
        batches = state[_BATCHES]
        if self._fetcher is None:
            self._fetcher = ThreadPoolExecutor(1, "tf_fused_bn_batches")
            self._threads.callback(batches.forget_cancelled)
            self._threads.callback(self._fetcher.shutdown, cancel_futures=True)
        batches.fetcher, batches.due = self._fetcher, _batches_left(self.epochs, step)
        return batches

    def late_logs(self, callbacks: list[Any]) -> logs.LateLogs | None:
        if not self.is_overlapped():
            return None
        if self._defers is None:
            module = sys.modules["keras"].callbacks
            minding = [
                type(c).__name__ for c in callbacks if logs.minds_batches(c, self.kind, module)
            ]
            self._defers = not minding
            if minding:
                _LOG.info("Each step waits for its logs, since %s looks at batches.", minding[0])
        if self._defers and self._logs is None:
            readers = ThreadPoolExecutor(logs.READERS, "tf_fused_bn_logs")
            are_keras_own = not any(getattr(c, "async_safe", False) for c in callbacks)
            self._logs = logs.LateLogs(self._threads.enter_context(readers), are_keras_own)
        return self._logs

    @contextlib.contextmanager
    def epoch(self, epochs: Any) -> Iterator[None]:
        """However it ends, the callbacks get the logs of every step that ran, and no thread stays."""
        self.epochs = epochs
        with self._threads:
            try:
                yield
            finally:
                late, self.epochs, self._fetcher, self._logs = self._logs, None, None, None
                if late:
                    late.flush()


_RUN: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("run", default=None)


def runs_our_op(model: Any) -> bool:
    return any(layer in norms.TRACED_LAYERS for layer in graph.descendants(model))


def gpu_of(model: Any) -> str | None:
    devices = {getattr(weight.value, "device", "") for weight in model.weights}
    return min((device for device in devices if "GPU" in device), default=None)


def _batches_left(epochs: Any, step: int) -> float:
    """From this step on, until Keras would call the dataset's `on_epoch_end`."""
    at_once, left = epochs.steps_per_execution, math.inf
    if epochs.steps_per_epoch:
        left = math.ceil((epochs.steps_per_epoch - step) / at_once) * at_once
    if epochs._num_batches:  # Its count of those seen includes this step's.
        left = min(left, epochs._num_batches - epochs._steps_seen + at_once)
    return left


def _run(kind: str, original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = _RUN.set(_Run(model, kind))
    try:
        return original(model, *args, **kwargs)
    finally:
        _RUN.reset(token)


@contextlib.contextmanager
def _epoch(original: Callable[..., Any], epochs: Any, /) -> Iterator[None]:
    run = _RUN.get()
    with (
        original(epochs),
        run.epoch(epochs) if run and not run.epochs else contextlib.nullcontext(),
    ):
        yield


def _next_step(original: Callable[..., Any], epochs: Any, /) -> Any:
    *steps, source = original(epochs)
    run = _RUN.get()
    return *steps, run.batches(steps[0], source) if run and run.epochs is epochs else source


def _batch_end(
    kind: str, original: Callable[..., Any], callbacks: Any, /, batch: int, logs: Any = None
) -> None:
    run = _RUN.get()
    is_ours = run and run.epochs and run.kind == kind
    if late := run and is_ours and run.late_logs(callbacks.callbacks):
        late.add(functools.partial(original, callbacks, batch), logs)
    else:
        original(callbacks, batch, logs)


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **{f"keras:Model.{method}": functools.partial(_run, kind) for method, kind in _KINDS.items()},
    f"{_EPOCHS}.catch_stop_iteration": _epoch,
    f"{_EPOCHS}.__next__": _next_step,
    **{
        f"keras:callbacks.CallbackList.on_{kind}_batch_end": functools.partial(_batch_end, kind)
        for kind in _KINDS.values()
    },
}
