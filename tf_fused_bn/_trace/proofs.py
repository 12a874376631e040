"""Whether a step is safe to take over, whichever pattern found it."""

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import tracing
from tf_fused_bn._trace.chain import Chain
from tf_fused_bn._trace.scene import Scene

_CALL_ATTRIBUTES = {"_XlaMustCompile", "_collective_manager_ids", "_read_only_resource_inputs"}
_HARMLESS_ATTRIBUTES = {"_output_shapes", *_CALL_ATTRIBUTES}


def why_unsafe(chain: Chain, scene: Scene) -> str | None:
    """For a chain that was safe without its last step."""
    step = chain.steps[-1]
    for op in (chain.norm, *step.ops):
        if reason := _why_special(op, chain.norm.device, op in step.overridden):
            return reason
    captured = set(map(id, chain.norm.graph.internal_captures)) if step.constants else set()
    if not captured.isdisjoint(map(id, step.constants)):
        return "one of its constants is a tensor from outside the function, which a tape may watch"
    return why_gradient_is_lost(chain, scene) or _why_read(chain, scene)


def why_gradient_is_lost(chain: Chain, scene: Scene) -> str | None:
    """No gradient reaches what the replacement has no counterpart of, and only some a further result."""
    between = *chain.inner_values, *chain.further_results, *chain.constants
    if any(id(value) in scene.protected for value in between):
        return "a tape watches a value in between, or is asked for its gradient"
    if any(id(constant) in scene.recorded for constant in chain.constants):
        return "a tape follows one of its constants"
    return None


def _why_read(chain: Chain, scene: Scene) -> str | None:
    members = set(chain.ops)
    for value in chain.inner_values:
        if id(value) in scene.returned:
            return "something else reads the value: the function returns it"
        for reader in scene.readers(value):
            if reader not in members:
                return f"something else reads the value: {reader.name}"
    return None


def _why_special(op: tf.Operation, device: str, may_override: bool) -> str | None:
    """Why another op cannot simply do this one's work."""
    if op.name in tracing.notes(op.graph).kept:
        return "`keep` names it"
    if op.control_inputs or _tensorflow.control_readers(op):
        return f"{op.name} has control dependencies"
    if op.device != device:
        return f"{op.name} is on another device"
    private = {name for name in op.node_def.attr if name.startswith("_")} - _HARMLESS_ATTRIBUTES
    if _tensorflow.has_own_gradient(op):
        if not may_override:
            return f"{op.name} has a gradient of its own"
        private.discard("_gradient_op_type")
    return f"{op.name} has the attribute {min(private)}" if private else None
