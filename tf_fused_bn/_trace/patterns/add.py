"""norm + side input, before the activation or after it."""

from collections.abc import Iterator

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import broadcasting
from tf_fused_bn._ops.operands import Op
from tf_fused_bn._trace import steps
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.scene import Scene

ADDITIONS = ("AddV2", "Add", "AddN")


class BroadcastingAdd(steps.Step):
    """Its operands' sizes may turn out to differ when it runs."""

    def around(self, op: Op) -> Op:
        return broadcasting.broadcasting(op)


def before_activation(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    if not chain.activates:
        yield from _match(chain, scene)


def after_activation(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    if chain.activates:
        yield from _match(chain, scene)


def _match(chain: Chain, scene: Scene) -> Iterator[steps.Offer]:
    if chain.adds or chain.pools:
        return
    value, passed = scene.ahead(chain.result)
    for add in value.consumers():
        if add.type not in ADDITIONS or len(add.inputs) != 2:
            continue
        first, second = add.inputs
        side = second if first is value else first
        # A scalar, or the value itself, is part of an activation's formula.
        if side.shape.num_elements() == 1 or side is value:
            continue
        is_sure = broadcasting.surely_match(chain.x, side)
        if reason := _why_not(chain, side, is_sure):
            yield steps.Refusal(add, reason)
            continue
        yield (steps.Step if is_sure else BroadcastingAdd)(
            word="add",
            ops=(*passed, add),
            result=add.outputs[0],
            arguments={"side_input": [side], "add_after_activation": chain.activates},
        )


def _why_not(chain: Chain, side: tf.Tensor, is_sure: bool) -> str | None:
    if not is_sure and not broadcasting.may_match(chain.x, side, chain.channel_axes):
        return "it broadcasts"
    if not is_sure and chain.is_synchronized:
        return "it may broadcast, which would weigh the replicas differently"
    if _waits_for_statistics(chain, side):
        return "its other operand may be computed after the statistics are updated"
    return None


def _waits_for_statistics(chain: Chain, side: tf.Tensor) -> bool:
    """Whether anything but vectors, up to the side input, follows from the running statistics.

    The fused op gives those only once it has the side input, so that could make a cycle. It looks
    at all that could be any chain's input, since two chains could make one together. Ops that use
    one variable will be run in order, so each follows from those before it.
    """
    last = _tensorflow.age(side.op)
    waiting = [reader for value in chain.running_statistics for reader in value.consumers()]
    seen = set()
    while waiting:
        op = waiting.pop()
        if op in seen or _tensorflow.age(op) > last:
            continue
        seen.add(op)
        variables = [value for value in op.inputs if value.dtype == tf.resource]
        if op.op_def.is_stateful and not variables:
            return True
        if any(value.shape.rank not in (0, 1) for value in op.outputs):
            return True
        waiting += [reader for value in op.outputs for reader in value.consumers()]
        waiting += _tensorflow.control_readers(op)
        users = [user for variable in variables for user in variable.consumers()]
        waiting += [user for user in users if _tensorflow.age(user) > _tensorflow.age(op)]
    return False
