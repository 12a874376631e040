"""Adds a plan's ops to backward.

Each waits for the gradient that arrives with its reader. Otherwise it could run at once, and XLA or
Grappler would merge it with forward's. New edges follow the flow's order, so they make no cycle.
"""

import collections
import dataclasses
from collections.abc import Collection, Generator, Iterator, Sequence

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import names, operands, private
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._trace import maxima
from tf_fused_bn._trace.edits import Edit, Replace
from tf_fused_bn._trace.whole_graph.recomputing.flow import Flow, source
from tf_fused_bn._trace.whole_graph.recomputing.recipes import Plan, Recipe, concatenation_axis
from tf_fused_bn._trace.whole_graph.traced import ancestors, predecessors

# Each of these, or of ours that gives dx, is one stage of backward. A value serves for a few, and is
# then made anew.
_STAGES = ("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
_MOST_STAGES = 2


@dataclasses.dataclass
class _Device:
    stage: int = 0
    # By the id of forward's value: the new one, and the last stage that it serves.
    made: dict[int, tuple[tf.Tensor, int]] = dataclasses.field(default_factory=dict)
    # Since the last repeated op. Most are the gradients of a convolution's weights.
    stragglers: list[tf.Operation] = dataclasses.field(default_factory=list)

    def find(self, value: tf.Tensor) -> tf.Tensor | None:
        new, last = self.made.get(id(value), (None, -1))
        return new if self.stage <= last else None


def edits(flow: Flow, plan: Plan, keeps_order: bool) -> Iterator[Edit]:
    """With `keeps_order`, each value is freed before the next is made."""
    readers = {op for key in plan for op in flow.readers[key]}
    gradients = {op: flow.arriving_gradient(op) for op in readers}
    stragglers = _stragglers(flow, readers) if keeps_order else set()
    devices: dict[str, _Device] = collections.defaultdict(_Device)
    for op in filter(flow.backward.__contains__, flow.order):
        device = devices[op.device]
        for value in list(op.inputs) if op in readers else ():
            if recipe := plan.get(id(source(value))):
                yield from _make(op, gradients[op], recipe, device, flow.target.is_xla)
                yield from _replace(op, value, device.find(recipe.value))
        if op in stragglers:
            device.stragglers.append(op)
        is_stage = op.type in _STAGES or operands.gives_dx(op)
        device.stage += is_stage and flow.is_data(op.outputs[0]) and _is_image(op.outputs[0])


def _replace(op: tf.Operation, old: tf.Tensor, new: tf.Tensor) -> Iterator[Edit]:
    """The new value may differ by a rounding, so a max pool's gradient needs it pooled again."""
    if (pooled := maxima.pooled_by(op)) is not None and op.inputs[0] is old:
        with _tensorflow.beside(op):  # XLA's gradient does not read this, so XLA drops it.
            again = _tensorflow.repeat(pooled.op, [new, *pooled.op.inputs[1:]])[0]
        yield Replace(op, pooled, again)
    yield Replace(op, old, new)


def _stragglers(flow: Flow, readers: Collection[tf.Operation]) -> set[tf.Operation]:
    """Until it runs, each keeps a gradient alive, and one of forward's values.

    None leads to a reader or to another of them, so their results can wait for anything.
    """
    candidates = {op for op in flow.backward if op in readers or "BackpropFilter" in op.type}
    earlier = [before for op in candidates for before in predecessors(op)]
    return candidates - ancestors(earlier).keys()


def _is_image(value: tf.Tensor) -> bool:
    """And not one value for each channel, as in squeeze-excite."""
    return bool(value.shape.rank == 2 or value.shape[1:-1].num_elements() != 1)


def _make(
    op: tf.Operation, gradient: tf.Tensor, recipe: Recipe, device: _Device, is_xla: bool
) -> Iterator[Edit]:
    """Sees to it that the device has the recipe's value, for `op` to read."""
    missing, leaves = _missing(recipe, device)
    if not missing:
        return
    stragglers, device.stragglers = device.stragglers, []
    waits = [gradient.op, *stragglers]
    if is_xla:  # It knows no control inputs.
        waits, leaves = [], (yield from _behind_barrier(op, gradient, leaves, stragglers))
    for value in missing:
        parents = recipe.made[id(value)][1]
        found = [device.find(p) if id(p) in recipe.made else leaves.get(id(p), p) for p in parents]
        with _tensorflow.beside(op), op.graph.control_dependencies(waits):
            new = _repeat(value.op, found)
        new.set_shape(value.shape)
        device.made[id(value)] = new, device.stage + _MOST_STAGES


def _missing(recipe: Recipe, device: _Device) -> tuple[list[tf.Tensor], dict[int, tf.Tensor]]:
    """What must be made now, in order, and the leaves that this reads."""
    wanted, missing = {id(recipe.value)}, []
    for key, (value, parents) in reversed(recipe.made.items()):
        if key in wanted and device.find(value) is None:
            missing.append(value)
            wanted.update(map(id, parents))
    return missing[::-1], {key: leaf for key, leaf in recipe.leaves.items() if key in wanted}


def _behind_barrier(
    op: tf.Operation,
    gradient: tf.Tensor,
    leaves: dict[int, tf.Tensor],
    stragglers: list[tf.Operation],
) -> Generator[Edit, None, dict[int, tf.Tensor]]:
    """Returns the leaves for the repeated ops to read."""
    late = [value for straggler in stragglers for value in straggler.outputs[:1]]
    readers = [value.consumers() for value in late]
    with _tensorflow.beside(op):
        arrived, *passed = _tensorflow.xla_barrier([gradient, *late, *leaves.values()])
    yield Replace(op, gradient, arrived)
    for old, new, ops in zip(late, passed, readers, strict=False):
        for reader in ops:
            yield Replace(reader, old, new)
    return dict(zip(leaves, passed[len(late) :], strict=True))


def _repeat(op: tf.Operation, parents: Sequence[tf.Tensor]) -> tf.Tensor:
    if op.type == "ConcatV2":
        return tf.concat(parents, concatenation_axis(op))
    if not operands.gives_y(op) or "excite" in operands.steps(op):
        return _tensorflow.repeat(op, parents)[0]
    saved, given = operands.outputs(op), operands.by_input(op, parents)
    given |= operands.attributes(op) | operands.input_attributes(op)
    given |= {"pool_window": 0, "pool_padding": []}  # It is the unpooled value that is repeated.
    if not op.get_attr("is_training"):
        if steps := [step for step in operands.steps(op) if step != "skip"]:
            return private.forward(steps, **given)[0]
        return raw_ops.fused_batch_norm_ex(**given).y
    given |= {"mean": saved["saved_mean"], "variance": saved["saved_inv_variance"]}
    reserve = saved["reserve"]
    if "groups" in given:
        return private.forward(["replay", *operands.steps(op)[1:]], **given, reserve=reserve)[0]
    given.pop("cancelled_bias", None)  # The saved mean is without it.
    given.pop("replica_moments", None)
    given.setdefault("input_bias", operands.absent(given["mean"].dtype))
    if op.get_attr("pool_window"):  # Without the pool's part: see cc/core/reserve.h.
        reserve = reserve[: tf.float64.size * tf.size(given["mean"])]
    # A synchronized norm's gradient needs the other replicas.
    with op.graph.gradient_override_map(
        {names.REPLAY: op.type} if op.type == names.NORMALIZE else {}
    ):
        return raw_ops.fused_batch_norm_ex_replay(**given, reserve=reserve)
