"""Reads the element-wise ops after a value as Functions of it, and knows the activations' own."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._trace.patterns.algebra import Algebra, Function, Unknown

# A constant of the formula may be off by this much: the dtype's rounding, or a float32's digits.
_TOLERANCE = {tf.float16: 2.0**-11, tf.bfloat16: 2.0**-8, tf.float32: 1e-6, tf.float64: 1e-7}
MOST_OPS = 32

_RULES: dict[str, Callable[..., Function]] = {
    **dict.fromkeys(("AddV2", "Add"), lambda a, f, g: f + g),
    "Identity": lambda a, f: f,
    "Sub": lambda a, f, g: f - g,
    "Mul": lambda a, f, g: f * g,
    "RealDiv": lambda a, f, g: f * a.reciprocal(g),
    "Reciprocal": lambda a, f: a.reciprocal(f),
    "Neg": lambda a, f: -f,
    "Square": lambda a, f: f * f,
    "Pow": lambda a, f, g: _power(f, g),
    "Sqrt": lambda a, f: _power(f, a.lift(0.5)),
    "Sigmoid": lambda a, f: a.sigmoid(f),
    "Tanh": lambda a, f: a.tanh(f),
    "Erf": lambda a, f: a.erf(f),
    "Erfc": lambda a, f: 1 - a.erf(f),
    "Exp": lambda a, f: a.exp(f),
    "Expm1": lambda a, f: a.exp(f) - 1,
    "Log": lambda a, f: a.log(f),
    "Log1p": lambda a, f: a.log(1 + f),
    "Softplus": lambda a, f: a.log(1 + a.exp(f)),
    "Relu": lambda a, f: a.relu(f),
    "Relu6": lambda a, f: a.relu(f) - a.relu(f - 6, passes_at_zero=True),
    "Maximum": lambda a, f, g: a.maximum(f, g),
    "Minimum": lambda a, f, g: a.minimum(f, g),
    "Elu": lambda a, f: _elu(a, f),
}
# Whether each is true for v > 0, and for v = 0, with v as its first operand and 0 as its second.
_COMPARISONS = {
    "Greater": (True, False),
    "GreaterEqual": (True, True),
    "Less": (False, False),
    "LessEqual": (False, True),
}
_SELECTS = ("Select", "SelectV2")
ELEMENTWISE = {*_RULES, "LeakyRelu", "Selu", "Softsign"}
READABLE = {*_RULES, *_COMPARISONS, *_SELECTS, "LeakyRelu", "IdentityN"}


def _power(f: Function, exponent: Function) -> Function:
    if exponent.constant in (2, 3):
        return f * f if exponent.constant == 2 else f * f * f
    if exponent.constant is None or f.constant is None or f.constant <= 0:
        raise Unknown
    return f.algebra.lift(f.constant**exponent.constant)


def _elu(a: Algebra, f: Function) -> Function:
    if not f.equals(a.v):
        raise Unknown
    return a.select(False, a.v, a.exp(a.v) - 1)


@functools.cache
def _known(dtype: tf.DType) -> tuple[Algebra, dict[str, Function]]:
    a = Algebra(_TOLERANCE[dtype])
    v, relu6 = a.v, _RULES["Relu6"]
    cubic = math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)
    return a, {
        "relu": a.relu(v),
        "relu6": relu6(a, v),
        "silu": v * a.sigmoid(v),
        "hard_silu": v * relu6(a, v + 3) * (1 / 6),
        "gelu": 0.5 * v * (1 + a.erf(v * math.sqrt(0.5))),
        "gelu_tanh": 0.5 * v * (1 + a.tanh(cubic)),
        "mish": v * a.tanh(a.log(1 + a.exp(v))),
        "elu": _elu(a, v),
    }


def has_true_custom_gradient(op: tf.Operation) -> bool:
    """Whether this is the IdentityN through which tf.nn.silu or tf.tanh gives its own gradient."""
    return op.type == "IdentityN" and _tensorflow.custom_gradient_code(op) in _trusted_code()


@functools.cache
def _trusted_code() -> list[object]:
    """That of those two, and of the functions inside them."""
    found = [tf.__internal__.decorator.unwrap(f)[1].__code__ for f in (tf.nn.silu, tf.tanh)]
    for code in found:
        found += [constant for constant in code.co_consts if isinstance(constant, type(code))]
    return found


@dataclasses.dataclass
class Activation:
    name: str
    negative_slope: float | None
    difference: str | None  # From the op's, where their formulas agree.
    result: tf.Tensor


class Formulas:
    """Those of all tensors that are computed element-wise from `value` and scalars alone."""

    def __init__(self, value: tf.Tensor) -> None:
        base, self._activations = _known(value.dtype)
        self._algebra, self._value = base.copy(), value
        self._of: dict[int, Function] = {id(value): self._algebra.v}
        self._tests: dict[int, tuple[bool, bool]] = {}
        self._pass_nan = {id(value)}  # The tensors that are NaN where `value` is.
        self.tensors: list[tf.Tensor] = []  # Each after those that it reads.
        waiting = list(value.consumers())
        while waiting and len(self.tensors) < MOST_OPS:
            op = waiting.pop(0)
            if op.outputs and not self.has(op.outputs[0]) and self._read(op):
                self.tensors.append(op.outputs[0])
                # A comparison with NaN is false.
                sources = op.inputs[2:] if op.type in _SELECTS else op.inputs
                if not self._pass_nan.isdisjoint(map(id, sources)):
                    self._pass_nan.add(id(op.outputs[0]))
                waiting += op.outputs[0].consumers()

    def has(self, tensor: tf.Tensor) -> bool:
        return id(tensor) in self._of or id(tensor) in self._tests

    def activation(self, tensor: tf.Tensor) -> Activation | None:
        if id(tensor) not in self._of:
            return None
        a, whole = self._algebra, self._of[id(tensor)]
        with contextlib.suppress(Unknown):
            smooth, slope = a.without_kinks(whole), whole.factor_of(a.v)
            for name, known in self._activations.items():
                if smooth.equals(a.without_kinks(known)):
                    return Activation(name, None, self._difference(tensor, name, known), tensor)
            leaky = slope * a.v + (1 - slope) * a.relu(a.v)
            if slope != 1 and smooth.equals(leaky):
                difference = self._difference(tensor, "leaky_relu", leaky)
                return Activation("leaky_relu", slope, difference, tensor)
        return None

    def _difference(self, tensor: tf.Tensor, name: str, known: Function) -> str | None:
        if id(tensor) not in self._pass_nan:
            return f"it turns NaN into a number, and the op's {name} does not"
        # ELU is smooth, whichever side 0 is counted to.
        if name != "elu" and not self._of[id(tensor)].equals(known):
            return f"its slope at a kink is not that of the op's {name}"
        return None

    def _read(self, op: tf.Operation) -> bool:
        result, a = op.outputs[0], self._algebra
        if result.shape.rank != self._value.shape.rank:
            return False
        try:
            if op.type in _COMPARISONS:
                self._tests[id(result)] = self._comparison(op)
            elif result.dtype != self._value.dtype:
                return False
            elif op.type in _SELECTS and id(op.inputs[0]) in self._tests:
                if_positive, at_zero = self._tests[id(op.inputs[0])]
                then, otherwise = map(self._function, op.inputs[1:])
                arms = (then, otherwise) if if_positive else (otherwise, then)
                self._of[id(result)] = a.select(at_zero == if_positive, *arms)
            elif op.type == "LeakyRelu":
                f, slope = self._function(op.inputs[0]), op.get_attr("alpha")
                self._of[id(result)] = slope * f + (1 - slope) * a.relu(f)
            elif has_true_custom_gradient(op):
                self._of[id(result)] = self._function(op.inputs[0])
            elif op.type in _RULES:
                self._of[id(result)] = _RULES[op.type](a, *map(self._function, op.inputs))
            else:
                return False
        except Unknown:
            return False
        return True

    def _comparison(self, op: tf.Operation) -> tuple[bool, bool]:
        f, g = map(self._function, op.inputs)
        if_positive, at_zero = _COMPARISONS[op.type]
        if (f - g).equals(self._algebra.v):
            return if_positive, at_zero
        if (g - f).equals(self._algebra.v):
            return not if_positive, at_zero
        raise Unknown

    def _function(self, tensor: tf.Tensor, depth: int = 0) -> Function:
        """Of a tensor that has been read, or of a scalar that follows from constants."""
        if id(tensor) in self._of:
            return self._of[id(tensor)]
        op = tensor.op
        if tensor.shape.num_elements() != 1 or depth > 4:
            raise Unknown
        if op.type == "Const" and (tensor.dtype.is_floating or tensor.dtype.is_integer):
            return self._algebra.lift(float(tf.get_static_value(tensor).item()))
        if op.type != "Cast" and op.type not in _RULES:
            raise Unknown
        operands = [self._function(operand, depth + 1) for operand in op.inputs]
        found = operands[0] if op.type == "Cast" else _RULES[op.type](self._algebra, *operands)
        if found.constant is None or not tensor.dtype.is_floating:
            raise Unknown
        if op.type == "Cast":
            return self._algebra.lift(float(tensor.dtype.as_numpy_dtype(found.constant)))
        return found
