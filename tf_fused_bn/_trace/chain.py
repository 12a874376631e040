"""One of our ops in a graph, with the steps around it that are safe to take over."""

import dataclasses
from typing import Any, TypeVar

import tensorflow as tf

from tf_fused_bn._ops import names, operands
from tf_fused_bn._trace.steps import Refusal, Step

_Step = TypeVar("_Step", bound=Step)


def label(op: tf.Operation) -> str:
    """Its scope, which is a layer's name, or else its own name."""
    return str(op.name.rpartition("/")[0] or op.name)


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """Patterns ask it what has been matched so far. The user's own op may have had some already."""

    norm: tf.Operation
    steps: tuple[Step, ...] = ()
    refusals: tuple[Refusal, ...] = ()

    def plus(self, offer: Step | Refusal) -> "Chain":
        if isinstance(offer, Refusal):
            return dataclasses.replace(self, refusals=(*self.refusals, offer))
        still = tuple(refusal for refusal in self.refusals if refusal.neighbour not in offer.ops)
        return Chain(self.norm, (*self.steps, offer), still)

    def step(self, kind: type[_Step]) -> _Step | None:
        return next((step for step in self.steps if isinstance(step, kind)), None)

    def argument(self, name: str) -> Any:
        """Of the op's call, as the last step that sets it has it, or else the norm."""
        for step in reversed(self.steps):
            if name in step.arguments:
                return step.arguments[name]
        return (operands.inputs(self.norm) | operands.attributes(self.norm)).get(name)

    @property
    def ops(self) -> list[tf.Operation]:
        return [self.norm, *(op for step in self.steps for op in step.ops)]

    @property
    def x(self) -> tf.Tensor:
        """The first value that it reads."""
        return [self.norm.inputs[0], *(s.x for s in self.steps if s.x is not None)][-1]

    @property
    def result(self) -> tf.Tensor:
        """The last value that it computes."""
        return [self.norm.outputs[0], *(s.result for s in self.steps if s.result is not None)][-1]

    @property
    def further_results(self) -> list[tf.Tensor]:
        """None or one."""
        return [s.further_result for s in self.steps if s.further_result is not None]

    @property
    def running_statistics(self) -> list[tf.Tensor]:
        results = operands.outputs(self.norm)
        return [results["running_mean"], results["running_variance"]]

    @property
    def inner_values(self) -> list[tf.Tensor]:
        """The replacement has no counterpart of these."""
        values = [self.norm.outputs[0], *(value for op in self.ops[1:] for value in op.outputs)]
        given = set(map(id, (self.result, *self.further_results)))
        return [value for value in values if id(value) not in given]

    @property
    def constants(self) -> list[tf.Tensor]:
        return [constant for step in self.steps for constant in step.constants]

    @property
    def channel_axes(self) -> list[int]:
        return [axis % self.norm.inputs[0].shape.rank for axis in self.norm.get_attr("axis")]

    @property
    def is_training(self) -> bool:
        return bool(self.norm.get_attr("is_training"))

    @property
    def is_synchronized(self) -> bool:
        return bool(self.norm.type == names.NORMALIZE)

    @property
    def is_grouped(self) -> bool:
        return "groups" in operands.steps(self.norm)

    @property
    def is_native(self) -> bool:
        return operands.is_native(self.norm)

    @property
    def why_not_private(self) -> str | None:
        """Why it cannot take the steps of a batch norm that only the private op has."""
        if self.is_grouped or not self.norm.get_attr("replaces_stock"):
            return "only a stock batch norm is fused with it"
        return "the batch norm is synchronized" if self.is_synchronized else None

    @property
    def activates(self) -> bool:
        return bool(self.argument("activation") != "none")

    @property
    def adds(self) -> bool:
        return bool(self.argument("side_input"))

    @property
    def pools(self) -> bool:
        return bool(self.argument("pool_window"))
