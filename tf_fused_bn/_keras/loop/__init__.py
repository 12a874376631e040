"""Keeps the GPU busy in Keras 3's `fit`, `evaluate` and `predict`.

Keras fetches a batch, copies it, runs the step and reads its logs, one after the other. Its loop stays
as it is here, but gets `batches` that came early, and hands over `logs` that it need not wait for.
Under XLA, a `launcher` then starts each step while Python prepares the next.
Nothing overlaps the first step, which shows whether the model runs our op, and in how much memory.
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

from tf_fused_bn import _tensorflow
from tf_fused_bn._keras import graph, is_keras_own, norms
from tf_fused_bn._keras.loop import logs
from tf_fused_bn._keras.loop.batches import Batches
from tf_fused_bn._keras.loop.launcher import Launcher
from tf_fused_bn._ops import tracing
from tf_fused_bn._ops.target import BATCH_SIZE

_LOG = logging.getLogger("tf_fused_bn")
_EPOCHS = "keras.src.backend.tensorflow.trainer:TFEpochIterator"
_KINDS = {"fit": "train", "evaluate": "test", "predict": "predict"}
_BATCHES = "_tf_fused_bn_batches"  # Of Keras' EpochIterator, which may go on with them next epoch.
# A copy waits for all work that the GPU has when it begins. So each begins at once, in its own thread.
_COPIERS = 32
_COUNTS = {"steps_per_epoch", "steps_per_execution", "_num_batches", "_steps_seen"}


class _Run:
    """One call of `fit`, `evaluate` or `predict`."""

    def __init__(self, model: Any, kind: str) -> None:
        self.model, self.kind = model, kind
        self.epochs: Any = None  # Keras' EpochIterator, during an epoch.
        self.launcher: Launcher | None = None
        self._steps = 0
        self._threads = contextlib.ExitStack()
        self._fetcher: ThreadPoolExecutor | None = None
        self._copiers: ThreadPoolExecutor | None = None
        self._logs: logs.LateLogs | None = None
        self._defers: bool | None = None

    @functools.cached_property
    def _has_norm_on_gpu(self) -> bool:
        return any(map(norms.is_stock_norm, graph.descendants(self.model))) and bool(
            gpu_of(self.model)
        )

    @functools.cached_property
    def _device(self) -> str | None:
        """After the first step: the GPU to keep busy, if any."""
        return gpu_of(self.model) if runs_our_op(self.model) else None

    def _is_traced_by_keras(self) -> bool:
        """A step function of the user's own may expect anything of its iterator."""
        model = self.model
        is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
        # Between workers, fetching is a collective, and those must run in one order everywhere.
        is_local = model._distribute_strategy is None and not tf.distribute.has_strategy()
        is_local |= type(model.distribute_strategy) is tf.distribute.MirroredStrategy
        return is_local and not is_eager and is_keras_own(getattr(model, f"{self.kind}_function"))

    def _may_launch_apart(self) -> bool:
        """Without XLA a step can fail on its data, and the message should keep its traceback."""
        is_compiled = self.model.jit_compile and self.model._distribute_strategy is None
        is_in_order = tf.config.experimental.get_synchronous_execution()
        return bool(is_compiled and is_in_order) and self.kind != "predict"

    def is_overlapped(self) -> bool:
        return self._steps > 1 and self._is_traced_by_keras() and self._device is not None

    def batches(self, step: int, source: Any) -> Any:
        """What Keras' step gets in the place of its iterator."""
        self._steps += 1
        state, is_first = vars(self.epochs), self._steps == 1
        # Given the first batch itself, the trace knows its size, and so the memory that it needs.
        is_ours = self._has_norm_on_gpu if is_first else self._device is not None
        if not is_ours or not self._is_traced_by_keras() or not _COUNTS <= state.keys():
            return source
        if _BATCHES not in state or state[_BATCHES].source is not source:
            state[_BATCHES] = Batches(source)
        batches = state[_BATCHES]
        if self._fetcher is None:
            self._fetcher = ThreadPoolExecutor(1, "tf_fused_bn_batches")
            self._copiers = ThreadPoolExecutor(_COPIERS, "tf_fused_bn_copies")
            self._threads.enter_context(self._copiers)
            self._threads.callback(batches.forget_cancelled)
            self._threads.callback(self._fetcher.shutdown, cancel_futures=True)
        batches.fetcher, batches.copiers = self._fetcher, self._copiers
        batches.launcher, batches.due = self.launcher, _batches_left(self.epochs, step)
        if is_first:
            batches.due = min(batches.due, self.epochs.steps_per_execution)
        elif isinstance(source, tf.data.Iterator):  # A strategy's iterator copies them itself.
            batches.device = self._device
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
            if self._may_launch_apart():  # It must outlast the readers.
                self.launcher = self._threads.enter_context(Launcher())
            readers = self._threads.enter_context(ThreadPoolExecutor(_COPIERS, "tf_fused_bn_logs"))
            are_keras_own = not any(getattr(c, "async_safe", False) for c in callbacks)
            self._logs = logs.LateLogs(readers, self.launcher, are_keras_own)
        return self._logs

    @contextlib.contextmanager
    def epoch(self, epochs: Any) -> Iterator[None]:
        """However it ends, the callbacks get the logs of every step that ran, and no thread stays."""
        self.epochs = epochs
        with self._threads:
            try:
                yield
            finally:
                late = self._logs
                self.epochs = self._fetcher = self._logs = self.launcher = None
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
    with tracing.setting(_RUN, _Run(model, kind)), tracing.setting(BATCH_SIZE, None):
        return original(model, *args, **kwargs)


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


def _run_function(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    run, call = _RUN.get(), functools.partial(original, *args, **kwargs)
    return run.launcher.call(call) if run and run.launcher else call()


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **{f"keras:Model.{method}": functools.partial(_run, kind) for method, kind in _KINDS.items()},
    f"{_EPOCHS}.catch_stop_iteration": _epoch,
    f"{_EPOCHS}.__next__": _next_step,
    **{
        f"keras:callbacks.CallbackList.on_{kind}_batch_end": functools.partial(_batch_end, kind)
        for kind in _KINDS.values()
    },
    _tensorflow.RUN_FUNCTION: _run_function,
}
