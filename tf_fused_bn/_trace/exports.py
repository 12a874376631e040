"""The places where a graph leaves the process. Each has `lowering` write stock ops into that copy.

A function that holds our op may leave at any later time, so these hooks do not depend on `enable()`.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn import _keras, _tensorflow
from tf_fused_bn._ops import tracing
from tf_fused_bn._trace import lowering

_IS_CONVERTING = contextvars.ContextVar("is_converting", default=False)
_LOOP_BODY = contextvars.ContextVar[Any]("loop_body", default=None)


def save(
    original: Callable[..., Any], /, *, meta_graph_def: Any, saveable_view: Any, **kwargs: Any
) -> Any:
    """Every SavedModel. Only one that the user saves by hand keeps the ops that the user wrote."""
    assets, graph = original(meta_graph_def=meta_graph_def, saveable_view=saveable_view, **kwargs)
    is_export = _keras.is_export_archive(_tensorflow.saved_object(saveable_view))
    keeps_own = not (is_export or _IS_CONVERTING.get())
    if lowering.is_needed(meta_graph_def.graph_def):
        lowering.lower(meta_graph_def.graph_def, graph, keeps_own)
        _tensorflow.list_ops_again(meta_graph_def)
    return assets, graph


def convert(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """LiteRT's converters may go by way of a SavedModel."""
    with tracing.setting(_IS_CONVERTING, True):
        return original(*args, **kwargs)


def freeze(original: Callable[..., Any], /, *, graph_def: Any, graph: Any, **kwargs: Any) -> Any:
    """Frozen graphs, and through them LiteRT and ONNX."""
    if lowering.is_needed(graph_def):
        lowering.lower(graph_def, graph)
        lowering.rename_functions(graph_def)
    return original(graph_def=graph_def, graph=graph, **kwargs)


def freeze_for_openvino(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    function = original(*args, **kwargs)
    traced = function if hasattr(function, "graph") else function.get_concrete_function()
    is_ours = lowering.is_needed(traced.graph.as_graph_def())
    return _tensorflow.frozen(traced) if is_ours else function


def loop_over_dataset(original: Callable[..., Any], /, ds: Any, init_state: Any, body: Any) -> Any:
    """AutoGraph makes the body of `for batch in dataset` a function of tf.data."""
    with tracing.setting(_LOOP_BODY, body):
        return original(ds, init_state, body)


def wrap_for_dataset(
    original: Callable[..., Any],
    wrapper: Any,
    /,
    func: Any,
    transformation_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """A function of tf.data. C++ code may send it to other workers, where no hook can follow."""
    original(wrapper, func, transformation_name, *args, **kwargs)
    # These two consume the dataset, so they run where their caller does.
    if func is _LOOP_BODY.get() or transformation_name == "reduce()":
        return
    if isinstance(wrapper.function, tf.types.experimental.ConcreteFunction):
        graph = _tensorflow.graph_with(wrapper.function)
        if lowering.is_needed(graph_def := graph.as_graph_def()):
            lowering.lower(graph_def, graph)
            _tensorflow.replace_dataset_function(wrapper, graph_def.library)
