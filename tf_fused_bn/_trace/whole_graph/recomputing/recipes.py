"""Which of the values that backward reads are made again, and from what."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import names, operands
from tf_fused_bn._trace import maxima
from tf_fused_bn._trace.scene import scalar
from tf_fused_bn._trace.whole_graph.recomputing.flow import Flow, source

_CHEAP = {
    *("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Erf", "Erfc"),
    *("Add", "AddV2", "BiasAdd", "Sub", "Mul", "RealDiv", "Neg", "Maximum", "Minimum", "Cast"),
    *("Pad", "ConcatV2", "StridedSlice", "Transpose", "Reshape", "Squeeze", "ExpandDims"),
    *("Tile", "BroadcastTo", "ResizeNearestNeighbor", "ResizeBilinear"),
}
_TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")
_CONVOLUTIONS = ("Conv2D", "Conv3D", *_TRANSPOSED)
_MOST_TERMS = 36  # Of a cheap convolution that is not pointwise, such as the first one on an image.
# Together they keep a recipe within about one block of a network.
_MOST_OPS = 16
_MOST_CONVOLUTIONS = 1


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Each dict holds tensors by id.

    Attributes:
        made: The value, after those that are made on the way to it, each with its parents.
        leaves: The data that they are made from.
        newly_kept: The leaves that backward would not otherwise read.
        freed: The bytes for each sample that this saves.
    """

    made: dict[int, tuple[tf.Tensor, list[tf.Tensor]]]
    leaves: dict[int, tf.Tensor]
    newly_kept: dict[int, tf.Tensor]
    freed: int

    @property
    def value(self) -> tf.Tensor:
        return next(reversed(self.made.values()))[0]

    @property
    def types(self) -> list[str]:
        return [value.op.type for value, _ in self.made.values()]


Plan = dict[int, Recipe]  # By the id of each value that is no longer kept.
Policy = Callable[[Recipe, list[tf.Operation]], bool]  # Given also the value's readers.


def _saves_anything(recipe: Recipe, _: list[tf.Operation]) -> bool:
    return recipe.freed > 0 or _is_nested_concatenation(recipe)


def as_stock_xla(recipe: Recipe, readers: list[tf.Operation]) -> bool:
    """Only what XLA would not keep for a stock norm either.

    It never writes out the concatenations that stock norms read, which in a DenseNet block grow
    with the square of its depth. And it makes a norm's result again for the gradient of a max pool,
    or of a gate that multiplies it.
    """
    kinds = [kind for kind in recipe.types if kind != "Transpose"]
    if all(map(operands.gives_dx, readers)):
        return kinds == ["ConcatV2"] and _is_nested_concatenation(recipe)
    is_pooled = all(op.type in ("MaxPoolGrad", "MaxPool3DGrad") for op in readers)
    if kinds not in ([names.FORWARD], [names.STEPS]) or recipe.newly_kept:
        return False
    norm = next(value.op for value, _ in recipe.made.values() if value.op.type == kinds[0])
    # A batch norm's replay is plain arithmetic to XLA, which merges it into the product.
    is_gated = all(op.type == "Mul" for op in readers) and "groups" not in operands.steps(norm)
    return (is_pooled or is_gated) and "excite" not in operands.steps(norm)


def _is_nested_concatenation(recipe: Recipe) -> bool:
    """Its pieces are as large as the whole, but the next concatenation shares them."""
    return recipe.freed >= 0 and any(
        value.op.type == "ConcatV2" and len(parents) >= len(value.op.inputs)
        for value, parents in recipe.made.values()
    )


def concatenation_axis(op: tf.Operation) -> int | None:
    if op.type != "ConcatV2" or not (rank := op.outputs[0].shape.rank):
        return None
    axis = scalar(op.inputs[-1])
    return None if axis is None else int(axis) % rank


def _pieces(whole: tf.Tensor) -> list[tf.Tensor]:
    found, waiting, axis = [], [whole], concatenation_axis(whole.op)
    while waiting:
        value = source(waiting.pop())
        if concatenation_axis(value.op) == axis and not _tensorflow.has_own_gradient(value.op):
            waiting += reversed(value.op.inputs[:-1])
        else:
            found.append(value)
    return found


def _is_repeatable(value: tf.Tensor) -> bool:
    op = value.op
    if _tensorflow.has_own_gradient(op):
        return False
    if operands.gives_y(op):
        whole = "unpooled" if op.get_attr("pool_window") else "y"
        return operands.is_native(op) and operands.outputs(op).get(whole) is value
    if value.value_index != 0:
        return False
    if op.type in _CONVOLUTIONS:
        return _only_widens(op)
    return op.type in _CHEAP and (op.type != "ConcatV2" or concatenation_axis(op) is not None)


def _only_widens(convolution: tf.Operation) -> bool:
    """It then costs little more than writing its result."""
    if not (weights := convolution.inputs[1].shape).is_fully_defined():
        return False
    window, (before, after) = weights[:-2].num_elements(), weights[-2:]
    if convolution.type in _TRANSPOSED:  # Pointwise in effect, if its windows do not overlap.
        before, after = after, before * window
        window = math.ceil(window / math.prod(convolution.get_attr("strides")))
    return bool(after >= 2 * before and (window == 1 or window * before <= _MOST_TERMS))


def _needs_same_bits(reader: tf.Operation) -> bool:
    """A repeat may differ by a rounding, and a maximum's gradient looks for what equals it."""
    if maxima.pooled_by(reader) is not None:
        return not maxima.can_pool_again(reader)
    return any(value.dtype == tf.bool for value in reader.outputs)


class _Planner:
    def __init__(self, flow: Flow, policy: Policy) -> None:
        self._flow, self._policy = flow, policy
        self._kept = set(flow.kept)
        self._tried: dict[int, Recipe | None] = {}  # For the value that is being considered.
        self.plan: Plan = {}

    def consider(self, value: tf.Tensor) -> None:
        readers = self._flow.readers[id(value)]
        if any(self._flow.arriving_gradient(op) is None for op in readers):
            return  # There is nothing that it could wait for.
        if any(map(_needs_same_bits, readers)):
            return
        self._tried.clear()
        recipe = self._recipe(value, _MOST_OPS)
        if recipe and self._policy(recipe, readers):
            self.plan[id(value)] = recipe
            self._kept.remove(id(value))
            self._kept.update(recipe.leaves)

    def _recipe(self, value: tf.Tensor, depth: int) -> Recipe | None:
        if depth == 0 or not _is_repeatable(value):
            return None
        op = value.op
        parents = _pieces(value) if op.type == "ConcatV2" else list(map(source, op.inputs))
        made: dict[int, tuple[tf.Tensor, list[tf.Tensor]]] = {}
        leaves: dict[int, tf.Tensor] = {}
        # A synchronized norm's last input is the replicas' moments, which it needs only once.
        for parent in filter(
            self._flow.is_data, parents[:-1] if op.type == names.NORMALIZE else parents
        ):
            if inner := self._instead_of_keeping(parent, depth - 1):
                made |= inner.made
                leaves |= inner.leaves
            else:
                leaves[id(parent)] = parent
        if not leaves and self._flow.target.is_xla:
            return None  # With no barrier before it, XLA would merge it with forward's.
        newly_kept = {key: leaf for key, leaf in leaves.items() if key not in self._kept}
        freed = self._flow.target.sample_bytes(value) - sum(
            map(self._flow.target.sample_bytes, newly_kept.values())
        )
        recipe = Recipe(made | {id(value): (value, parents)}, leaves, newly_kept, freed)
        convolutions = sum(kind in _CONVOLUTIONS for kind in recipe.types)
        return (
            recipe if len(recipe.made) <= _MOST_OPS and convolutions <= _MOST_CONVOLUTIONS else None
        )

    def _instead_of_keeping(self, value: tf.Tensor, depth: int) -> Recipe | None:
        if id(value) in self.plan or id(value) in self._kept:
            return self.plan.get(id(value))
        if id(value) not in self._tried:
            recipe = self._recipe(value, depth)
            self._tried[id(value)] = recipe if recipe and _saves_anything(recipe, []) else None
        return self._tried[id(value)]


def plan(flow: Flow, policy: Policy) -> Plan:
    planner = _Planner(flow, policy)
    for value in flow.kept.values():
        planner.consider(value)
    return planner.plan


def lean_plan(flow: Flow, needed: float) -> Plan:
    """It frees the `needed` bytes for each sample, or else all that it can.

    The largest values go first, since the smallest would cost as many launches.
    """
    savings = sorted(recipe.freed for recipe in plan(flow, _saves_anything).values())
    totals = itertools.accumulate(savings)
    forgone = sum(savings) - needed
    least = next(
        (saving for saving, total in zip(savings, totals, strict=True) if total > forgone), 1
    )
    return plan(
        flow, lambda recipe, _: recipe.freed >= max(least, 1) or _is_nested_concatenation(recipe)
    )


def freed_per_sample(plan: Plan) -> int | None:
    """None if the images' size is unknown."""
    if not all(recipe.value.shape[1:].is_fully_defined() for recipe in plan.values()):
        return None
    return sum(recipe.freed for recipe in plan.values())
