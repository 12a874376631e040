"""`enable` and `disable`, and the list of all that they replace."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn import _keras, _tensorflow
from tf_fused_bn._keras import compiled, loop, norms, replicas
from tf_fused_bn._ops import tracing
from tf_fused_bn._ops.tracing import IS_ENABLED, RECOMPUTES
from tf_fused_bn._patches import LOCK, Part
from tf_fused_bn._trace import exports, hooks, inner_functions, large_batches, skips, stock

# Each model from `fuse`, and whether it keeps any layers.
_fused_models: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
_open_traces: list[object] = []


@contextlib.contextmanager
def _open_trace() -> Iterator[None]:
    """The pass sees a trace to its end, even past `disable`."""
    _open_traces.append(token := object())
    try:
        yield
    finally:
        _open_traces.remove(token)
        if not (_open_traces or IS_ENABLED.is_set() or _fused_models):
            _update()


def _trace_function(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _open_trace():
        return hooks.trace_function(original, *args, **kwargs)


def _make_function(kind: str, original: Any, model: Any, /, force: bool = False) -> Any:
    return compiled.make_under(("enabled", RECOMPUTES.is_set()), original, model, kind, force)


_PASS = Part(
    "all batch norms",
    {
        _tensorflow.TRACE_FUNCTION: _trace_function,
        _tensorflow.TRACE_CACHE_KEY: hooks.trace_cache_key,
        _tensorflow.TAPE_GRADIENT: hooks.tape_gradient,
        _tensorflow.TAPE_WATCH: hooks.tape_watch,
    },
)
# These stay, once one of our ops has been used.
_EXITS = Part(
    "all batch norms",
    {
        _tensorflow.SAVE_GRAPH: exports.save,
        _tensorflow.FREEZE_GRAPH: exports.freeze,
        _tensorflow.DATASET_FUNCTION: exports.wrap_for_dataset,
        _tensorflow.DATASET_LOOP: exports.loop_over_dataset,
        _tensorflow.LITERT_FROM_KERAS: exports.convert,
        _tensorflow.LITERT_FROM_FUNCTIONS: exports.convert,
    },
)
_OPENVINO = Part("exports to OpenVINO", {_keras.OPENVINO_FUNCTION: exports.freeze_for_openvino})
_NORMS = [
    Part("tf.compat.v1.nn.fused_batch_norm", {_tensorflow.FUSED_BATCH_NORM: stock.call_function}),
    # Another library's patch may call ours, which can fuse only from beneath it.
    *(Part(name, {call: stock.call_layer}, True) for call, name in norms.STOCK_CALLS.items()),
    *(
        Part(
            "LayerNormalization", {f"{name}:layers.LayerNormalization.call": stock.call_layer_norm}
        )
        for name in _keras.PACKAGES
    ),
]
_MODELS = [
    Part(
        "what Keras has traced already",
        {
            f"{package}:Model.make_{kind}_function": functools.partial(_make_function, kind)
            for kind in compiled.KINDS
        },
    )
    for package in _keras.PACKAGES
]
_MEMORY = [
    Part(
        "functions with an open batch size",
        {
            _tensorflow.FIND_TRACE: large_batches.find_trace,
            _tensorflow.NEXT_BATCH: large_batches.read_batches,
            _tensorflow.NEXT_BATCH_IF_ANY: large_batches.read_batches,
            _tensorflow.DATASET_REDUCE: large_batches.read_batches,
        },
    ),
    Part("the memory of tf_keras' `fit`", {_keras.ARRAY_ADAPTER: large_batches.adapt_arrays}),
    Part(
        "the memory of inner tf.functions",
        {
            _tensorflow.CALL_FUNCTION: inner_functions.call_function,
            _tensorflow.CALL_TRACE: inner_functions.call_trace,
        },
    ),
]
LOOP = Part("the loop of `fit`", loop.REPLACEMENTS)
_REPLICAS = Part("jit_compile=True under a strategy", replicas.REPLACEMENTS)
_KEPT_LAYERS = [
    Part("only the batch norms in `keep`", {f"{package}:layers.Layer.__call__": stock.call_kept})
    for package in _keras.PACKAGES
]


def _update() -> None:
    """Installs what is needed now, and removes the rest."""
    with LOCK:
        is_wanted = bool(IS_ENABLED.is_set() or _fused_models)
        # Without either, a gradient could be lost, or our op could reach a user's export.
        works = is_wanted and _PASS.is_available() and _EXITS.is_available()
        _PASS.switch(works or bool(_open_traces))
        for part in _NORMS:
            part.switch(works)
        for part in (*_MODELS, _REPLICAS):
            part.switch(works and IS_ENABLED.is_set())
        LOOP.switch(works and IS_ENABLED.is_set() and "loop" not in skips.skipped())
        for part in _MEMORY:
            part.switch(works and IS_ENABLED.is_set() and "memory" not in skips.skipped())
        for part in _KEPT_LAYERS:
            part.switch(works and any(_fused_models.values()))
    if works:
        tracing.note_use()


def _expect_exports() -> None:
    _EXITS.switch(True)
    _OPENVINO.switch(True)


tracing.AT_FIRST_USE.append(_expect_exports)


def _adopt_open_trace() -> None:
    """For one that began before the hooks were there."""
    if _tensorflow.has_automatic_dependencies() and not _open_traces:
        graph, stack = tf.compat.v1.get_default_graph(), contextlib.ExitStack()
        stack.enter_context(_open_trace())
        stack.callback(hooks.complete, graph)
        _tensorflow.when_trace_ends(stack.close)


def hold_for(model: Any, keeps_layers: bool) -> None:
    """Has the hooks in place for as long as a model from `fuse` lives."""
    skips.skipped()
    _fused_models[model] = keeps_layers
    _update()
    _adopt_open_trace()


class _Enabled:
    """As a context manager, it restores the earlier state on leaving."""

    def __init__(self, recompute: bool) -> None:
        self._recompute = recompute
        self._was_on, self._recomputed = IS_ENABLED.is_set(), RECOMPUTES.is_set()

    def __enter__(self) -> None:
        enable(recompute=self._recompute)

    def __exit__(self, *_: object) -> None:
        if self._was_on:
            enable(recompute=self._recomputed)
        else:
            disable()


@tf.autograph.experimental.do_not_convert
def enable(*, recompute: bool = False) -> _Enabled:
    """From here on, in this process, batch and group norms run our op, fused with their neighbours.

    No model changes. Keras traces its own functions again, and yours stay as they were. Each call
    sets `recompute` anew, and `with enable():` restores the earlier state on leaving. The logger
    "tf_fused_bn" says what was fused in each traced function.

    Args:
        recompute: Whether to save memory in training. The backward pass then computes each norm's
            result again, with the cheap ops around it, and forward need not keep them.

    Example:
        tf_fused_bn.enable(recompute=True)
        model.fit(images, labels)
    """
    if not isinstance(recompute, bool | np.bool_):
        raise TypeError(f"recompute is {recompute!r}: it must be True or False.")
    skips.skipped()  # A misspelled name is an error here, and not in some later trace.
    with LOCK:
        restorer = _Enabled(recompute)
        IS_ENABLED.set()
        (RECOMPUTES.set if recompute else RECOMPUTES.clear)()
        _update()
    _adopt_open_trace()
    return restorer


@tf.autograph.experimental.do_not_convert
def disable() -> None:
    """Undoes `enable`. Functions that were traced meanwhile stay fused, and still export as stock.

    Example:
        tf_fused_bn.disable()
        model.compile("adam", "mse")  # So that it is traced again, with stock batch norms.
    """
    with LOCK:
        IS_ENABLED.clear()
        RECOMPUTES.clear()
        _update()
