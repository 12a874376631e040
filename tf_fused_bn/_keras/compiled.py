"""The functions that a model keeps for `fit`, `evaluate` and `predict`."""

from collections.abc import Callable, Hashable
from typing import Any

from tf_fused_bn._keras import graph, is_keras_own, norms

KINDS = ("train", "test", "predict")
_MADE_UNDER = "_tf_fused_bn_made_under"


def make_under(
    setting: Hashable, make: Callable[..., Any], model: Any, kind: str, force: bool
) -> Any:
    """Calls Keras' make_`kind`_function, which makes a new one if the last had another setting."""
    old = getattr(model, f"{kind}_function", None)
    if old is not None and is_keras_own(old) and getattr(old, _MADE_UNDER, None) != setting:
        force = force or any(map(norms.is_stock_norm, graph.descendants(model)))
    result = make(model, force=force)
    if is_keras_own(new := getattr(model, f"{kind}_function", None)):
        setattr(new, _MADE_UNDER, setting)
    return result
