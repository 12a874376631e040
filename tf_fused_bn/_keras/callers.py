"""What Keras is doing when it calls a layer. It does not say, so this reads the call stack."""

import inspect
from collections.abc import Iterator

import tensorflow as tf

from tf_fused_bn import _tensorflow

_CONVERTERS = (
    "keras.src.export.onnx",
    "keras.src.export.litert",
    "keras.src.export.openvino",
    "tensorflow.lite.",
    "tf2onnx.",
)
_EXPORTERS = ("keras.src.export.", "tf_keras.src.export.", *_CONVERTERS)
_CLONERS = ("keras.src.models.cloning.", "tf_keras.src.models.cloning.")
_WEIGHT_SAVERS = tuple(
    f"{package}.src.saving.saving_lib.save_weights_only" for package in ("keras", "tf_keras")
)
LIBRARIES = ("keras.", "tf_keras.", "tensorflow.", "tf_fused_bn.")


def _callers() -> Iterator[str]:
    """Each as module.function, the nearest first."""
    frame = inspect.currentframe()
    while frame:
        yield f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        frame = frame.f_back


def _is_within(prefixes: tuple[str, ...]) -> bool:
    return any(caller.startswith(prefixes) for caller in _callers())


def is_converting() -> bool:
    """Tracing for a format that cannot hold a custom op, such as ONNX or LiteRT."""
    return not tf.executing_eagerly() and _is_within(_CONVERTERS)


def is_exporting(while_eager: bool = False) -> bool:
    """Tracing for any file. Eager calls are many and need no look at the stack, unless asked."""
    if tf.executing_eagerly() and not while_eager:
        return False
    return _tensorflow.is_saving() or _is_within(_EXPORTERS)


def is_cloning() -> bool:
    return _is_within(_CLONERS)


def is_saving_weights() -> bool:
    return _is_within(_WEIGHT_SAVERS)


def is_user_reading(name: str) -> bool:
    """Whether the user's own code, and not a library's, is reading the property of this name."""
    callers = _callers()
    for caller in callers:
        if caller.endswith(f".{name}"):
            return not next(callers, "").startswith(LIBRARIES)
    return False
