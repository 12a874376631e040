"""Recognizes the ways that models write an addition or an activation."""

from typing import Any

from tf_fused_bn import _activations
from tf_fused_bn._keras import IS_LEGACY, Layer, keras
from tf_fused_bn._rewrite.graph import Call, Symbol

Activation = tuple[str, float]  # The op's name for it, and the negative slope.

_DEFAULT_SLOPE = _activations.DEFAULT_NEGATIVE_SLOPE
_OPERATIONS = {"Relu": "relu", "Relu6": "relu6", "Silu": "silu", "HardSilu": "hard_silu"}
_TF_ADDITIONS = ("__operators__.add", "math.add")


def _operation_name(operation: Any) -> str:
    """The class of one of Keras 3's own operations, or the symbol of tf_keras' TFOpLambda."""
    if IS_LEGACY:
        return str(operation.symbol) if type(operation).__name__ == "TFOpLambda" else ""
    is_own = type(operation).__module__.startswith("keras.")
    return type(operation).__name__ if is_own and not isinstance(operation, Layer) else ""


def is_operation(operation: Any) -> bool:
    return bool(_operation_name(operation))


def addends(call: Call) -> list[Symbol] | None:
    """The two tensors that the call adds."""
    adds = type(call.operation) is keras.layers.Add or _operation_name(call.operation) in (
        "Add",
        *_TF_ADDITIONS,
    )
    return call.inputs if adds and len(call.inputs) == 2 else None


def _from_relu(max_value: Any, slope: Any, threshold: Any) -> Activation | None:
    if threshold != 0:
        return None
    if max_value is None:
        return ("leaky_relu", float(slope)) if slope else ("relu", _DEFAULT_SLOPE)
    return ("relu6", _DEFAULT_SLOPE) if max_value == 6 and not slope else None


def _from_function(function: Any) -> Activation | None:
    name = _activations.find(function)
    return (name, _DEFAULT_SLOPE) if name and name != "none" else None


def activation(call: Call) -> Activation | None:
    operation, kind = call.operation, type(call.operation)
    name = _operation_name(operation)
    if len(call.inputs) != 1:
        return None
    if kind is keras.layers.Activation:
        return _from_function(operation.activation)
    if kind is keras.layers.ReLU or name == "ReLU":
        return _from_relu(operation.max_value, operation.negative_slope, operation.threshold)
    if kind is keras.layers.LeakyReLU or name == "LeakyRelu":
        return "leaky_relu", float(operation.alpha if IS_LEGACY else operation.negative_slope)
    if name == "nn.leaky_relu":
        return "leaky_relu", float(call.kwargs.get("alpha", [*call.args, _DEFAULT_SLOPE][1]))
    if name.startswith("nn.") and len(call.args) == 1 and set(call.kwargs) <= {"name"}:
        return _from_function(name.removeprefix("nn."))
    return (_OPERATIONS[name], _DEFAULT_SLOPE) if name in _OPERATIONS else None


def make_layer(name: str, slope: float, /, **kwargs: Any) -> Layer:
    """A stock layer for one of the op's activations."""
    if name == "relu6":
        return keras.layers.ReLU(6.0, **kwargs)
    if name == "leaky_relu":
        return keras.layers.LeakyReLU(slope, **kwargs)
    if name == "hard_silu" and IS_LEGACY:  # Which has none.
        return keras.layers.Lambda(
            lambda v: v * keras.activations.relu(v + 3, max_value=6) / 6, **kwargs
        )
    return keras.layers.Activation("swish" if name == "silu" else name, **kwargs)
