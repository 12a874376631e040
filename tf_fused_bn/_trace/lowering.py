"""In a serialized copy of a graph, turns our ops into stock ops.

Where no gradient needs what the pass added, the copy goes back to the ops that the user wrote, which
converters know best. Each op of ours that is left becomes a call of a function.
"""

import functools
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import activations, exported, names, operands, stand_ins, tracing

_OURS = (*names.BATCH_NORMS, *names.CONVERSIONS)


def _nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def is_needed(graph_def: Any) -> bool:
    return any(node.op in _OURS for node in _nodes(graph_def))


def lower(graph_def: Any, graph: Any, keeps_own: bool = False) -> None:
    """`graph` is the live one that `graph_def` was made from. It knows the shapes."""
    bodies = [_Body(graph, graph_def.node, {}, lambda value: value.name.removesuffix(":0"))]
    for function in graph_def.library.function:
        if any(node.op in _OURS for node in function.node_def):
            inner = _tensorflow.graph_of_function(graph, function.signature.name)
            bodies.append(
                _Body(inner, function.node_def, function.ret, _tensorflow.name_in_function)
            )
    made: dict[str, Any] = {}
    for body in bodies:
        body.undo_the_pass()
        body.call_stand_ins(made, keeps_own, is_function=body is not bodies[0])
    graph_def.library.function.extend(function.function_def for function in made.values())
    for node in _nodes(graph_def):
        _tensorflow.drop_hints(node)


class _Body:
    """The nodes and the results of a graph or of a function, each of which names tensors its way."""

    def __init__(self, graph: Any, nodes: Any, results: Any, name: Callable[[Any], str]) -> None:
        self._graph, self._nodes, self._results, self._name = graph, nodes, results, name

    def undo_the_pass(self) -> None:
        notes, find = tracing.notes(self._graph), self._graph.get_tensor_by_name
        self._rename({self._name(find(a)): self._name(find(b)) for a, b in notes.replaced.items()})
        # A function's copy for a tape returns values in between, and those stay.
        unread = {node.name: node for node in self._nodes if node.name in notes.added}
        waiting = [n for node in self._nodes if node.name not in unread for n in node.input]
        waiting += self._results.values()
        while waiting:
            if node := unread.pop(waiting.pop().lstrip("^").partition(":")[0], None):
                waiting += node.input
        for index in reversed(range(len(self._nodes))):
            if self._nodes[index].name in unread:
                del self._nodes[index]

    def call_stand_ins(self, made: dict[str, Any], keeps_own: bool, is_function: bool) -> None:
        """`made` has the functions so far. Equal ops share one."""
        read = {*self._results.values(), *(name for node in self._nodes for name in node.input)}
        renamed: dict[str, str] = {}
        for node in (node for node in self._nodes if node.op in _OURS):
            op = self._graph.get_operation_by_name(node.name)
            wanted = [name for name, v in operands.outputs(op).items() if self._name(v) in read]
            compute = functools.partial(exported.in_stock_ops, op, wanted)
            if keeps_own and (op.type in names.CONVERSIONS or not op.get_attr("replaces_stock")):
                if not operands.steps(op):
                    continue
                compute = functools.partial(exported.in_released_ops, op)
            settings = {name: op.get_attr(name) for name in sorted(node.attr) if name[0] != "_"}
            key = repr((op.type, settings, [value.shape for value in op.inputs], wanted))
            if key not in made:
                with tracing.setting(activations.IS_FOR_EXPORT, True):
                    made[key] = stand_ins.function_for(op, compute)
            for name in settings:
                del node.attr[name]
            node.op = "PartitionedCall"
            node.attr["f"].func.name = made[key].function_def.signature.name
            node.attr["Tin"].list.type.extend(value.dtype.as_datatype_enum for value in op.inputs)
            node.attr["Tout"].list.type.extend(value.dtype.as_datatype_enum for value in op.outputs)
            if is_function:  # A call's outputs are one list.
                renamed |= {self._name(v): f"{op.name}:output:{v.value_index}" for v in op.outputs}
        self._rename(renamed)

    def _rename(self, renamed: dict[str, str]) -> None:
        for node in self._nodes if renamed else ():
            node.input[:] = [renamed.get(name, name) for name in node.input]
        self._results.update({key: renamed.get(name, name) for key, name in self._results.items()})


def rename_functions(graph_def: Any) -> None:
    """Or the lowered ones would take the place of this process's own, once they are imported."""
    suffix, renamed = f"_stock_{uuid.uuid4().hex[:8]}", {}
    for function in graph_def.library.function:
        old = function.signature.name
        function.signature.name = renamed[old] = old + suffix
    for node in _nodes(graph_def):
        node.op = renamed.get(node.op, node.op)
        for value in node.attr.values():
            for function in [value.func] if value.HasField("func") else value.list.func:
                function.name = renamed.get(function.name, function.name)
