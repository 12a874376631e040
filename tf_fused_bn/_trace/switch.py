"""`enable` and `disable`, and the list of all that they replace."""

import functools
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import wrapt

from tf_fused_bn import _tensorflow
from tf_fused_bn._keras import norms
from tf_fused_bn._ops.enabled import IS_ON, RECOMPUTES
from tf_fused_bn._trace import exports, hooks, skips, stock

# Each replacement takes the original function, and then its arguments.
_REPLACEMENTS: list[tuple[_tensorflow.Place, Callable[..., Any]]] = [
    (_tensorflow.FUSED_BATCH_NORM, stock.call_function),
    (_tensorflow.TRACE_FUNCTION, hooks.trace_function),
    (_tensorflow.TRACE_CACHE_KEY, hooks.trace_cache_key),
    (_tensorflow.TAPE_GRADIENT, hooks.tape_gradient),
    (_tensorflow.TAPE_WATCH, hooks.tape_watch),
]
# And in each Keras, once it is imported, BatchNormalization.call becomes stock.call_layer.

# These outlast `disable`, once there is a graph that needs them.
_EXITS: dict[_tensorflow.Place, Callable[..., Any]] = {
    _tensorflow.SAVE_GRAPH: exports.save,
    _tensorflow.FREEZE_GRAPH: exports.freeze,
    _tensorflow.DATASET_FUNCTION: exports.wrap_for_dataset,
}

_lock = threading.RLock()
_installed: dict[_tensorflow.Place, Any] = {}
_awaited: set[str] = set()


class _Enabled:
    """As a context manager, it restores the earlier state on leaving."""

    def __init__(self, recompute: bool) -> None:
        self._recompute = recompute
        self._was_on, self._recomputed = IS_ON.is_set(), RECOMPUTES.is_set()

    def __enter__(self) -> None:
        enable(recompute=self._recompute)

    def __exit__(self, *_: object) -> None:
        if self._was_on:
            enable(recompute=self._recomputed)
        else:
            disable()


@tf.autograph.experimental.do_not_convert
def enable(*, recompute: bool = False) -> _Enabled:
    """From here on, in this process, stock batch norms run our op, fused with their neighbours.

    No model changes, and functions that were traced earlier stay as they were. Each call sets
    `recompute` anew, and `with enable():` restores the earlier state on leaving. The logger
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
    with _lock:
        restorer, was_on = _Enabled(recompute), IS_ON.is_set()
        IS_ON.set()
        (RECOMPUTES.set if recompute else RECOMPUTES.clear)()
        for place, replacement in (*_REPLACEMENTS, *_EXITS.items()):
            _install(place, replacement)
        for name in norms.STOCK_MODULES:
            if name in sys.modules:
                _install_in_keras(sys.modules[name])
            elif name not in _awaited and importlib.util.find_spec(name.partition(".")[0]):
                _awaited.add(name)
                wrapt.register_post_import_hook(_install_in_keras, name)
    if not was_on:
        hooks.adopt_open_trace()
    return restorer


@tf.autograph.experimental.do_not_convert
def disable() -> None:
    """Undoes `enable`. Functions that were traced meanwhile stay fused, and still export as stock.

    Example:
        tf_fused_bn.disable()
        model.compile("adam", "mse")  # So that it is traced again, with stock batch norms.
    """
    with _lock:
        IS_ON.clear()
        RECOMPUTES.clear()
        for place, installed in list(_installed.items()):
            # One that another library has wrapped since must stay, and now only passes calls on.
            if getattr(*place) is installed and not _outlasts(place):
                setattr(*place, installed.__wrapped__)
                del _installed[place]


def _outlasts(place: _tensorflow.Place) -> bool:
    return place in _EXITS and exports.ARE_NEEDED.is_set()


def _install_in_keras(module: Any) -> None:
    with _lock:
        cls: Any = norms.stock_class(module)
        # Another library's patch may call ours, which can fuse only from beneath it.
        may_be_wrapped = (cls, "call") in _installed and not norms.is_keras_own(cls.call)
        if IS_ON.is_set() and not may_be_wrapped:
            _install((cls, "call"), stock.call_layer)


def _install(place: _tensorflow.Place, replacement: Callable[..., Any]) -> None:
    original = getattr(*place)
    if original is _installed.get(place):
        return

    @functools.wraps(original)
    def installed(*args: Any, **kwargs: Any) -> Any:
        # Others' patches may hold on to an earlier one of ours. Only the latest acts.
        if _installed.get(place) is installed and (IS_ON.is_set() or _outlasts(place)):
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    # tf_keras reads a layer's arguments from it, and does not look through wrappers.
    vars(installed)["__signature__"] = inspect.signature(original)
    _installed[place] = _tensorflow.never_converted(installed)
    setattr(*place, installed)
