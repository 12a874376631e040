"""Lets recomputation reach a tf.function that the tape is outside of, such as a model's `call`.

TensorFlow has such a function return all that its backward reads. So where memory matters, its code
is traced into its caller. Elsewhere it is left alone, since code that runs again may see Python state
that has changed since the function's own trace.
"""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import tracing
from tf_fused_bn._ops.target import Target
from tf_fused_bn._trace import report, safety

_KEPT_PER_NORM = 3  # A step needs up to this many times the size of its norms' inputs.


@dataclasses.dataclass(frozen=True)
class _Call:
    caller: Any  # A graph.
    function: Any
    arguments: tuple[Any, Any]
    needs_own_graph: bool


_CALL = contextvars.ContextVar[_Call | None]("call", default=None)


def call_function(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow makes its variables and finds its trace, and then comes to `call_trace`."""
    if not tf.inside_function():
        return original(function, *args, **kwargs)
    caller, is_apart = tf.compat.v1.get_default_graph(), _tensorflow.needs_own_graph(function)
    with tracing.setting(_CALL, _Call(caller, function, (args, kwargs), is_apart)):
        return original(function, *args, **kwargs)


def call_trace(original: Callable[..., Any], trace: Any, /, *args: Any, **kwargs: Any) -> Any:
    call, is_taken_in = _CALL.get(), False
    if _tensorflow.is_any_tape_recording():
        with safety.net(f"Left {trace.graph.name} apart from its caller"):
            is_taken_in = _should_take_in(call, trace)
    if not (call and is_taken_in):
        return original(trace, *args, **kwargs)
    results = _tensorflow.run_code_of(call.function, *_handed_over(call.arguments))
    return tf.nest.map_structure(lambda v: v if v is None else tf.identity(v), results)


def _should_take_in(call: _Call | None, trace: Any) -> bool:
    noted, is_asked = tracing.notes(trace.graph), tracing.RECOMPUTES.is_set()
    if not noted.norms or noted.has_backward:
        return False
    reason = _obstacle(call, trace)
    if reason and is_asked:
        report.warn_of_no_savings(f"{trace.graph.name} {reason}")
    return not reason and (is_asked or _may_run_short(trace.graph))


def _obstacle(call: _Call | None, trace: Any) -> str | None:
    if not tf.inside_function():
        return "is called under a tape in eager code. Put the tape into a tf.function"
    if call is None or call.caller is not tf.compat.v1.get_default_graph():
        return "is a concrete function. Call the tf.function itself"
    if call.needs_own_graph:
        return "has other settings than its caller. Give both the same jit_compile"
    results = tf.nest.flatten(trace.graph.structured_outputs)
    if not all(value is None or isinstance(value, tf.Tensor) for value in results):
        return "returns more than dense tensors. Remove that tf.function"
    return None


def _handed_over(arguments: Any) -> Any:
    """As across a call, arrays become tensors, and tensors lose attributes such as a Keras mask."""
    kinds = tf.Tensor, np.ndarray, np.generic
    return tf.nest.map_structure(lambda v: tf.identity(v) if isinstance(v, kinds) else v, arguments)


def _may_run_short(inner: Any) -> bool:
    """By the caller's norms so far, those in its calls included."""
    caller, target = tf.compat.v1.get_default_graph(), Target.current()

    def inputs(graph: Any) -> list[tf.Tensor]:
        return [graph.get_operation_by_name(name).inputs[0] for name in tracing.notes(graph).norms]

    def sample_bytes(graph: Any) -> int:
        return sum(map(target.sample_bytes, inputs(graph)))

    noted, first = tracing.notes(caller), inputs(inner)[0]
    in_calls = noted.bytes_in_calls + sample_bytes(inner)
    needed = _KEPT_PER_NORM * (in_calls + sample_bytes(caller))
    largest = target.free_bytes(first.op) / max(needed, 1)
    batch = (first.shape[0] if first.shape.rank else None) or target.batch_size
    if batch is None:
        tracing.limit_batch(caller, largest)
    elif batch > largest:
        return True
    noted.bytes_in_calls = in_calls
    return False
