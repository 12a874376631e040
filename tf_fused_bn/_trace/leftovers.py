"""What the pass has no pattern for, so that the log can say where time is still spent."""

from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from tf_fused_bn import _tensorflow
from tf_fused_bn._ops import tracing
from tf_fused_bn._trace.chain import Chain, label
from tf_fused_bn._trace.steps import Refusal

_VIEWS = ("Identity", "IdentityN", "StopGradient", "Reshape", "ExpandDims", "Squeeze")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# These have work of their own, or do not read the values. All others are bound by memory.
_NO_MERE_PASS = (
    *("Conv", "DepthwiseConv", "MatMul", "BatchMatMul", "Einsum", "FusedBatchNorm"),
    *("Shape", "Size", "Rank", "If", "StatelessIf", "While", "StatelessWhile", *_CALLS),
)
_KINDS = {
    "ConcatV2": "concatenation",
    **dict.fromkeys(("ResizeNearestNeighbor", "ResizeBilinear", "Tile"), "upsampling"),
    **dict.fromkeys(("AvgPool", "AvgPool3D", "MaxPool3D"), "this kind of pool"),
    **dict.fromkeys(("Mean", "Max"), "a global pool"),
    **dict.fromkeys(("Mul", "RealDiv"), "a factor, such as Dropout's"),
}


def neighbours(chain: Chain, accounted: Collection[tf.Operation]) -> list[Refusal]:
    """One for each layer that makes a further pass over a result, unless a pattern gave a reason."""
    explained = {label(refusal.neighbour) for refusal in chain.refusals}
    found: dict[str, Refusal] = {}
    tensors = [chain.result, *(chain.further_results if chain.pools else [])]  # Means are small.
    for op in (op for value in tensors for op in _readers(value)):
        if op not in accounted and not op.type.startswith(_NO_MERE_PASS):
            reason = f"the op does not fuse {_KINDS.get(op.type, op.type)}"
            found.setdefault(label(op), Refusal(op, reason))
    return [refusal for name, refusal in found.items() if name not in explained]


def _readers(value: tf.Tensor) -> Iterator[tf.Operation]:
    for op in value.consumers():
        if op.type not in _VIEWS:
            yield op
        elif op.inputs[0] is value:
            yield from _readers(op.outputs[0])


def calls_out_of_reach(graph: Any) -> list[tf.Operation]:
    """Of functions with stock norms that were loaded, or traced before `enable`."""
    return [op for op in graph.get_operations() if op.type in _CALLS and _hides_norms(op)]


def _hides_norms(call: tf.Operation) -> bool:
    inner = _tensorflow.graph_of_function(call.graph, call.get_attr("f").name)
    if inner is None or tracing.notes(inner).is_logged:
        return False
    return any(
        _is_stock_norm(op) or op.type in _CALLS and _hides_norms(op)
        for op in inner.get_operations()
    )


def _is_stock_norm(op: tf.Operation) -> bool:
    """tf.nn.batch_normalization puts its ops in a scope of this name."""
    is_fused = op.type in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
    return is_fused or op.type == "Rsqrt" and "batchnorm" in label(op).rpartition("/")[2]
