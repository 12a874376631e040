"""Stock batch norms under `enable`: our op where it takes the call, and otherwise their own code."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._keras import callers, norms
from tf_fused_bn._keras.layer import FusedBatchNormalization
from tf_fused_bn._ops import functions, library
from tf_fused_bn._ops.library import BUILD_INFO, raw_ops
from tf_fused_bn._trace import fusion

# Their ops run in this process, which has our kernels.
_LOCAL_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
    tf.distribute.experimental.CentralStorageStrategy,
)
_KNOWN_DEVICES = ("CPU", "GPU", "XLA_CPU", "XLA_GPU")
_RANKS = {"NHWC": 4, "NCHW": 4, "NDHWC": 5, "NCDHW": 5}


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
    """Why no stock batch norm may run our op here."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "this is a graph of TensorFlow 1"
    if callers.is_exporting():
        return "it is being exported"
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and not isinstance(strategy, _LOCAL_STRATEGIES):
        return f"it runs under {type(strategy).__name__}"
    return "DTensor is in use" if _tensorflow.uses_dtensor() else _unsupported_device()


def _convolution_obstacle(x: tf.Tensor) -> str | None:
    """For TensorFlow's fused op with given statistics, which then costs no pass of its own."""
    if not tf.inside_function() or _tensorflow.is_under_xla():
        return None
    if _tensorflow.is_any_tape_recording() or tf.config.list_logical_devices("GPU"):
        return None
    if not tf.is_symbolic_tensor(x) or x.op.type != "Conv2D" or x.dtype != tf.float32:
        return None
    return "on the CPU, TensorFlow merges it into its convolution"


def _note(name: str, reason: str) -> None:
    if tf.inside_function():
        fusion.of(tf.compat.v1.get_default_graph()).left_stock[name] = reason


@tf.autograph.experimental.do_not_convert
def call_layer(
    original: Callable[..., Any], layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    # Our own layer comes here only when it wants the stock arithmetic.
    if isinstance(layer, FusedBatchNormalization):
        return original(layer, inputs, training=training, mask=mask)
    if not norms.runs_on_tensorflow(layer):
        warnings.warn(
            "tf_fused_bn needs TensorFlow as Keras' back end, so batch norms stay stock.",
            stacklevel=1,
        )
        return original(layer, inputs, training=training, mask=mask)

    mode = norms.resolve_training(layer, training)
    helper = norms.overridden_helper(layer)
    reason = f"it overrides {helper}" if helper else _setting_obstacle()
    reason = reason or norms.obstacle(layer, inputs, mode, mask)
    if mode is False and norms.uses_fused_op(layer):
        reason = reason or _convolution_obstacle(inputs)
    if reason:
        _note(layer.name, reason)
        return original(layer, inputs, training=training, mask=mask)
    return norms.in_mode(
        mode, lambda known: norms.normalize(layer, inputs, None, known, mask, norms.Extras())
    )


@tf.autograph.experimental.do_not_convert
def call_function(
    original: Callable[..., Any],
    x: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    mean: Any,
    variance: Any,
    **given: Any,
) -> Any:
    """In place of the raw op behind tf.compat.v1.nn.fused_batch_norm, which reads three results."""
    defaults: dict[str, Any] = {
        "epsilon": 1e-4,
        "exponential_avg_factor": 1,
        "data_format": "NHWC",
        "is_training": True,
    }
    settings = defaults | {name: value for name, value in given.items() if value is not None}
    reason = _setting_obstacle()
    if x.dtype == tf.float64 or x.shape.rank != _RANKS.get(settings["data_format"]):
        reason = "its input's dtype or rank is not one that both ops take"
    if not settings["is_training"]:
        reason = reason or _convolution_obstacle(x)
    if not reason:
        options = functions.Options(
            settings["epsilon"],
            settings["is_training"],
            settings["exponential_avg_factor"] if settings["is_training"] else 1,
            data_format=settings["data_format"],
        )
        # TensorFlow's op gives no gradient for the statistics.
        statistics = [tf.stop_gradient(value) for value in (mean, variance)]
        try:
            with tf.name_scope(settings.get("name", "fused_batch_norm")):
                op = raw_ops.fused_batch_norm_ex
                results = functions.normalize(
                    op, options, x, scale, offset, statistics[0], statistics[1], None
                )
            return *results, None, None, None
        except (TypeError, ValueError) as refusal:
            reason = str(refusal).rstrip(".")
    _note(settings.get("name", "a fused_batch_norm"), reason)
    return original(x, scale, offset, mean, variance, **given)
