"""Warnings for what a user can do with a stock model, but that goes wrong with a fused one."""

import functools
import warnings
import weakref
from typing import Any

from tf_fused_bn._keras import Layer, callers, graph

WAY_OUT = "Use the stock model with tf_fused_bn.enable(), which needs no fuse()."
WEIGHT_FILES = (
    "A .weights.h5 file goes by the layers' classes, so it does not pass between a fused model and "
    f"a stock one. Save and load through the model that you gave to fuse(). Or: {WAY_OUT}"
)

_READER = "_get_node_attribute_at_index"  # Behind a layer's `input` and `output`.
_WATCHED = "_absorbing_node"


class _WarningReader:
    """Takes the place of one layer's _READER, for as long as `cause` lives."""

    def __init__(self, layer: Layer, messages: dict[str, str], cause: Any) -> None:
        self._read = functools.partial(getattr(type(layer), _READER), layer)
        self.messages, self._cause = messages, weakref.ref(cause)

    def __call__(self, index: int, attribute: str, name: str) -> Any:
        if name in self.messages and self._cause() is not None and callers.is_user_reading(name):
            warnings.warn(f"{self.messages[name]} {WAY_OUT}", stacklevel=3)
        return self._read(index, attribute, name)

    def __reduce__(self) -> Any:
        """A copy of a stock layer is stock."""
        return self._read.__reduce__()


def warn_on_reading(layer: Any, name: str, message: str, cause: Any) -> None:
    """`name` is "input" or "output"."""
    earlier = getattr(vars(layer).get(_READER), "messages", {})
    vars(layer)[_READER] = _WarningReader(layer, earlier | {name: message}, cause)


def forget(copy: Layer) -> None:
    for name in (_READER, _WATCHED):
        vars(copy).pop(name, None)


def expect_absorbed_layer(norm: Layer, absorbed: Any) -> None:
    """Notes that `norm` does the work of the layer after it."""
    vars(norm)[_WATCHED] = absorbed.name


def check_absorbed_layer_follows(norm: Layer) -> None:
    name = vars(norm).get(_WATCHED)
    if name and graph.is_latest_call_unread(norm):
        warnings.warn(
            f"{norm.name!r} still does the work of {name!r}, which was popped or left out. {WAY_OUT}",
            stacklevel=1,
        )
