"""Every change to a graph's existing ops. They are checked together, and applied all or not at all.

Whoever proposes them may add ops meanwhile. Those are stateless, so they do nothing until an edit
makes something read them.
"""

import dataclasses
import graphlib
from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow


@dataclasses.dataclass(frozen=True, eq=False)
class Replace:
    """Wherever that op reads `old` after the edits before this one."""

    reader: tf.Operation
    old: tf.Tensor
    new: tf.Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Redirect:
    """Likewise for all readers but the `spared`, new ops too, and for the function's results."""

    old: tf.Tensor
    new: tf.Tensor
    spared: Collection[tf.Operation] = ()


@dataclasses.dataclass(frozen=True)
class HideFromGrappler:
    op: tf.Operation


@dataclasses.dataclass(frozen=True)
class ClearFlag:
    op: tf.Operation
    attribute: str


Edit = Replace | Redirect | HideFromGrappler | ClearFlag
_Inputs = dict[tf.Operation, list[tf.Tensor]]  # Of the ops that change, as they will be.


class Rejected(Exception):
    """The edits would break the graph, which is left as it was."""


def apply(graph: Any, proposal: Iterable[Edit]) -> None:
    """`proposal` is a generator, if it adds any ops."""
    with _tensorflow.added_ops(graph) as added:
        edits = list(proposal)
    if stateful := [op.name for op in added if op.op_def.is_stateful]:
        raise Rejected(f"{stateful[0]} is new, and stateful")
    inputs = _new_inputs(edit for edit in edits if isinstance(edit, Replace | Redirect))
    _check_order(inputs)
    _set_inputs(inputs)
    _set_results(graph, {id(e.old): e.new for e in edits if isinstance(e, Redirect)})
    for edit in edits:
        if isinstance(edit, HideFromGrappler):
            _tensorflow.hide_from_grappler(edit.op)
        elif isinstance(edit, ClearFlag):
            _tensorflow.set_flag(edit.op, edit.attribute, False)


def _new_inputs(edits: Iterable[Replace | Redirect]) -> _Inputs:
    inputs: _Inputs = {}
    for edit in edits:
        old, new = edit.old, edit.new
        if old.dtype != new.dtype or not old.shape.is_compatible_with(new.shape):
            raise Rejected(f"{new} is unlike {old}")
        if old.dtype in (tf.resource, tf.variant):
            raise Rejected(f"{old.name} is a handle, by which stateful ops were put in order")
        if isinstance(edit, Replace):
            readers = [edit.reader]
        else:
            readers = [op for op in old.consumers() if op not in edit.spared]
        for op in readers:
            inputs[op] = [new if value is old else value for value in inputs.get(op, op.inputs)]
    return inputs


def _check_order(inputs: _Inputs) -> None:
    """Control inputs keep stateful ops in order, so an edit that would reorder two makes a cycle."""
    earlier: dict[tf.Operation, list[tf.Operation]] = {}
    waiting = list(inputs)
    while waiting:
        if (op := waiting.pop()) not in earlier:
            sources = [value.op for value in inputs.get(op, op.inputs)]
            earlier[op] = [o for o in (*sources, *op.control_inputs) if o.type != "NextIteration"]
            waiting += earlier[op]
    try:
        graphlib.TopologicalSorter(earlier).prepare()
    except graphlib.CycleError as error:
        raise Rejected(f"{error.args[1][0].name} would wait for itself") from None


def _set_inputs(inputs: _Inputs) -> None:
    done = []
    try:
        for op, values in inputs.items():
            for index, (old, new) in enumerate(zip(list(op.inputs), values, strict=True)):
                if old is not new:
                    _tensorflow.set_input(op, index, new)
                    done.append((op, index, old))
    except Exception:
        for op, index, old in reversed(done):
            _tensorflow.set_input(op, index, old)
        raise


def _set_results(graph: Any, moved: dict[int, tf.Tensor]) -> None:
    if any(id(value) in moved for value in graph.outputs):
        graph.outputs[:] = [moved.get(id(value), value) for value in graph.outputs]
        graph.structured_outputs = tf.nest.map_structure(
            lambda value: moved.get(id(value), value), graph.structured_outputs
        )
