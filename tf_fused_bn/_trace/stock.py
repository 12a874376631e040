"""Stock norms under `enable`: our op where it takes the call, and otherwise their own code."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._installed import BUILD_INFO
from tf_fused_bn._keras import group_norms, norms
from tf_fused_bn._keras.layer import FusedBatchNormalization
from tf_fused_bn._ops import functions, groups, library, plain, tracing
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.target import Target
from tf_fused_bn._trace import report, safety

# Their ops run in this process, which has our kernels.
_LOCAL_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
    tf.distribute.experimental.CentralStorageStrategy,
)
_KNOWN_DEVICES = ("CPU", "GPU", "XLA_CPU", "XLA_GPU")
_RANKS = {"NHWC": 4, "NCHW": 4, "NDHWC": 5, "NCDHW": 5}
_DEFAULTS: dict[str, Any] = {
    "epsilon": 1e-4,
    "exponential_avg_factor": 1,
    "data_format": "NHWC",
    "is_training": True,
    "name": "fused_batch_norm",
}


@functools.cache
def _unsupported_device() -> str | None:
    """Warns the first time."""
    kinds = {device.device_type for device in tf.config.list_logical_devices()}
    reasons = [f"there is a {kind} device" for kind in sorted(kinds - set(_KNOWN_DEVICES))]
    for gpu in tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(gpu)
        major, minor = details.get("compute_capability", (0, 0))
        if not library.has_code_for(10 * major + minor):
            reasons.append(
                f"this build has no code for the {details.get('device_name', 'GPU')} (compute "
                f"capability {major}.{minor}; built for {BUILD_INFO['cuda_archs'] or 'the CPU'})"
            )
    if not reasons:
        return None
    warnings.warn(f"tf_fused_bn.enable() leaves batch norms stock: {reasons[0]}.", stacklevel=1)
    return reasons[0]


def _setting_obstacle() -> str | None:
    """Why no stock norm may run our op here."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "this is a graph of TensorFlow 1"
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and not isinstance(strategy, _LOCAL_STRATEGIES):
        return f"it runs under {type(strategy).__name__}"
    return "DTensor is in use" if _tensorflow.uses_dtensor() else _unsupported_device()


def _why_fused_op_wins(x: tf.Tensor, is_training: bool) -> str | None:
    """For a call that stock gives to TensorFlow's own fused batch norm."""
    target = Target.current()
    if not tf.is_symbolic_tensor(x) or target.is_xla or x.dtype != tf.float32:
        return None
    if target.has_gpu:
        mixes = target.mixes_precision
        return "auto_mixed_precision runs TensorFlow's op in float16" if mixes else None
    if is_training or _tensorflow.is_any_tape_recording() or x.op.type != "Conv2D":
        return None
    return "on the CPU, TensorFlow merges it into its convolution"


def _note(name: str, reason: str) -> None:
    if tf.inside_function():
        tracing.notes().left_stock[name] = reason


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


@tf.autograph.experimental.do_not_convert
def call_layer(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Our own layer comes here only when it wants the stock arithmetic.
    if tracing.fuses() and not isinstance(layer, FusedBatchNormalization):
        with safety.net(f"Left {layer.name} stock"):
            if reason := _keras_obstacle(layer):
                _warn_once(f"tf_fused_bn leaves {norms.kind_of(layer)} stock: {reason}.")
                _note(layer.name, reason)
            elif (y := _CALLS[norms.kind_of(layer)](original, layer, *args, **kwargs)) is not None:
                _warn_of_eager_tape()
                return y
    return original(layer, *args, **kwargs)


def _warn_of_eager_tape() -> None:
    is_taped = tf.executing_eagerly() and _tensorflow.is_any_tape_recording()
    if is_taped and tracing.RECOMPUTES.is_set():
        report.warn_of_no_savings("the model runs eagerly. Put its step into a tf.function")


def _keras_obstacle(layer: Any) -> str | None:
    if not norms.runs_on_tensorflow(layer):
        return "it needs TensorFlow as Keras' back end"
    if name := norms.unknown_argument(layer):
        return f"this Keras gives it the argument {name!r}, which needs a newer tf_fused_bn"
    return None


def _call_batch_norm(
    original: Callable[..., Any], layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> tf.Tensor | None:
    mode = norms.resolve_training(layer, training)
    if reason := _layer_obstacle(original, layer) or _batch_obstacle(layer, inputs, mode, mask):
        _note(layer.name, reason)
        return None
    return norms.in_mode(
        mode, lambda known: norms.normalize(layer, inputs, None, known, mask, None)
    )


def _call_group_norm(
    original: Callable[..., Any], layer: Any, inputs: Any, mask: Any = None
) -> tf.Tensor | None:
    reason = _layer_obstacle(original, layer) or group_norms.obstacle(layer, inputs, mask)
    if reason := reason or _group_obstacle(inputs, layer.axis):
        _note(layer.name, reason)
        return None
    return group_norms.normalize(original, layer, inputs)


_CALLS: dict[str, Callable[..., tf.Tensor | None]] = {
    "BatchNormalization": _call_batch_norm,
    "GroupNormalization": _call_group_norm,
}


def call_layer_norm(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only for the log."""
    if tracing.fuses() and tf.inside_function():
        tracing.notes().layer_norms.add(id(layer))
    return original(layer, *args, **kwargs)


def call_kept(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Around every layer. One that `fuse` keeps runs stock, and the pass leaves its ops alone."""
    scope = tracing.SCOPE.get()
    if scope is None or not scope.fuses or id(layer) not in scope.kept:
        return original(layer, *args, **kwargs)
    with tracing.setting(tracing.SCOPE, tracing.Scope(False)):
        if not tf.inside_function():
            return original(layer, *args, **kwargs)
        with _tensorflow.added_ops(tf.compat.v1.get_default_graph()) as ops:
            result = original(layer, *args, **kwargs)
    tracing.notes().kept.update(op.name for op in ops)
    if norms.is_stock_norm(layer):
        _note(layer.name, "`keep` names it")
    return result


def _layer_obstacle(call: Any, layer: Any) -> str | None:
    if not norms.is_stock_code(call):
        return "another library has replaced its call"
    if helper := norms.overridden_helper(layer):
        return f"it overrides {helper}"
    return _setting_obstacle()


def _group_obstacle(x: tf.Tensor, axis: int) -> str | None:
    target, image = Target.current(), [x.shape[a] for a in plain.image_axes(x, [axis])]
    if target.is_xla and None in image:
        return "XLA may pad images of unknown size"
    if not tracing.RECOMPUTES.is_set() and not groups.is_faster(x, axis, target):
        return "stock is faster for so few pixels"
    return None


def _batch_obstacle(layer: Any, x: Any, mode: Any, mask: Any) -> str | None:
    reason = norms.obstacle(layer, x, mode, mask)
    if not reason and norms.uses_fused_op(layer):
        return _why_fused_op_wins(x, mode is not False)
    return reason


@tf.autograph.experimental.do_not_convert
def call_function(
    original: Callable[..., Any],
    /,
    x: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    mean: Any,
    variance: Any,
    **given: Any,
) -> Any:
    """In place of the raw op behind tf.compat.v1.nn.fused_batch_norm, which reads three results."""
    if not tracing.fuses():
        return original(x, scale, offset, mean, variance, **given)
    settings = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
    with safety.net(f"Left {settings['name']} stock"):
        reason = _setting_obstacle() or _function_obstacle(x, settings)
        if not reason:
            try:
                return *_normalize(x, scale, offset, mean, variance, settings), None, None, None
            except (TypeError, ValueError) as refusal:
                reason = str(refusal).rstrip(".")
        _note(settings["name"], reason)
    return original(x, scale, offset, mean, variance, **given)


def _function_obstacle(x: tf.Tensor, settings: dict[str, Any]) -> str | None:
    if unknown := settings.keys() - _DEFAULTS.keys():
        reason = f"it has the argument {min(unknown)!r}, which needs a newer tf_fused_bn"
        _warn_once(f"tf_fused_bn leaves tf.compat.v1.nn.fused_batch_norm stock: {reason}.")
        return reason
    if x.dtype == tf.float64 or x.shape.rank != _RANKS.get(settings["data_format"]):
        return "its input's dtype or rank is not one that both ops take"
    is_first = settings["data_format"].startswith("NC")
    if is_first and x.shape[0] == 1 and Target.current().is_xla:  # tf_keras' LayerNormalization.
        return "each channel is one row, which XLA normalizes in one pass with its neighbours"
    return _why_fused_op_wins(x, settings["is_training"])


def _normalize(
    x: tf.Tensor, scale: Any, offset: Any, mean: Any, variance: Any, settings: dict[str, Any]
) -> functions.Results:
    options = functions.Options(
        settings["epsilon"],
        settings["is_training"],
        settings["exponential_avg_factor"] if settings["is_training"] else 1,
        data_format=settings["data_format"],
        replaces_stock=True,
    )
    # TensorFlow's op gives no gradient for the statistics.
    mean, variance = tf.stop_gradient(mean), tf.stop_gradient(variance)
    with tf.name_scope(settings["name"]):
        op = raw_ops.fused_batch_norm_ex
        results: functions.Results = functions.normalize(
            op, options, x, scale, offset, mean, variance, None
        )
    return results
