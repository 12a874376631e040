"""Has a tape take its gradients through the replacements.

This happens when the gradient is asked for. Only then is it known which values it is asked for.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import names, operands, tracing
from tf_fused_bn._ops.target import Target
from tf_fused_bn._trace import proofs
from tf_fused_bn._trace.builder import Replacement
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.fusion import Fusion
from tf_fused_bn._trace.scene import Scene

# These outputs have no gradient.
_STATISTICS = ("running_mean", "running_variance", "saved_mean", "saved_inv_variance", "reserve")


def prepare(fusion: Fusion, tape: Any, sources: Sequence[Any]) -> None:
    fusion.asked |= {id(source) for source in sources if tf.is_symbolic_tensor(source)}
    # A tape that records this gradient may later ask for that of any value in between.
    is_final = not _tensorflow.is_any_tape_recording()
    recorded = _recorded(fusion.graph, tape) if is_final else frozenset()
    scene = Scene(Target.current(), fusion.protected, recorded)
    if is_final:
        fusion.match(scene, lambda op: id(op.outputs[0]) in scene.recorded)

    def update_links() -> None:
        for replacement in fusion.replacements:
            chain, link = replacement.chain, (tape, replacement)
            if is_final and not proofs.why_gradient_is_lost(chain, scene):
                if link not in fusion.links and _is_recorded_whole(chain, scene):
                    _link(replacement)
                    fusion.links.add(link)
            elif link in fusion.links:  # By an earlier call on a persistent tape.
                for value in (chain.result, *chain.further_results):
                    _record(value.op)
                fusion.links.remove(link)

    _tensorflow.on_tape_alone(tape, update_links)


def _recorded(graph: Any, tape: Any) -> frozenset[int]:
    values = (value for op in graph.get_operations() for value in op.outputs)
    return _tensorflow.on_tape_alone(
        tape, lambda: frozenset(id(value) for value in values if _tensorflow.is_recorded([value]))
    )


def _is_recorded_whole(chain: Chain, scene: Scene) -> bool:
    """The tape may have started late, or have been stopped for some of the ops."""
    if id(chain.result) in tracing.notes(chain.norm.graph).watched:
        return False  # Then it counts as recorded, whether its op is or not.
    return id(chain.result) in scene.recorded and all(
        id(op.outputs[0]) in scene.recorded or scene.recorded.isdisjoint(map(id, op.inputs))
        for op in chain.ops
        if op.outputs[0].dtype.is_floating
    )


def _record(op: tf.Operation) -> None:
    outputs = op.outputs
    if op.type in names.BATCH_NORMS:
        outputs = [v for name, v in operands.outputs(op).items() if name not in _STATISTICS]
    _tensorflow.record_op(op, outputs)


def _link(replacement: Replacement) -> None:
    for op in replacement.ops:
        if _tensorflow.is_recorded(op.inputs):
            _record(op)
    for old, new in replacement.results:
        _tensorflow.record_alias(old, new)
