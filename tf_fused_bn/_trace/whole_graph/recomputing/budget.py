"""How much memory a step lacks, estimated before it runs.

After running out, TensorFlow can abort in a later step, so trying and catching is not safe.
"""

import dataclasses
import math

import tensorflow as tf

from tf_fused_bn._ops import operands
from tf_fused_bn._trace.whole_graph.recomputing.flow import Flow

# Besides what forward keeps, backward has about this many of the largest value alive.
_WORKING_VALUES = 3
# The rest is for the convolutions' workspace, and for the gaps between allocations.
_USABLE_SHARE = 0.8


@dataclasses.dataclass(frozen=True)
class Budget:
    needed: float = 0  # Bytes for each sample.
    free: float = math.inf
    batch: int | None = None

    @property
    def shortfall(self) -> float:
        """In bytes for each sample. It is 0 if the step fits, or if its batch size is unknown."""
        return max(self.needed - self.free / self.batch, 0) if self.batch else 0

    @property
    def largest_batch(self) -> float:
        return self.free / self.needed if self.needed else math.inf


def of(flow: Flow) -> Budget:
    norms = [op for op in flow.order if operands.gives_y(op)]
    values = list(flow.kept.values())
    if not norms or not values:
        return Budget()
    if not norms[0].inputs[0].shape[1:].is_fully_defined():
        # Only XLA shrinks stock's step to fit. To match it at any size, we must save all that we can.
        is_at_risk = flow.target.is_xla and flow.target.free_bytes(norms[0]) < math.inf
        return Budget(needed=math.inf, free=0, batch=1) if is_at_risk else Budget()
    # Each replica has its own values in this graph, and a device of its own.
    replicas = len({op.device for op in norms})
    sizes = list(map(flow.target.sample_bytes, values))
    needed = sum(sizes) + replicas * _WORKING_VALUES * max(sizes)
    free = replicas * _USABLE_SHARE * flow.target.free_bytes(norms[0]) - _gradient_bytes(flow)
    return Budget(needed, free, norms[0].inputs[0].shape[0] or flow.target.batch_size)


def _gradient_bytes(flow: Flow) -> int:
    """As many as the weights have."""
    reads = {id(op.inputs[0]): op.outputs[0] for op in flow.order if op.type == "ReadVariableOp"}
    return sum(map(_bytes, reads.values()))


def _bytes(value: tf.Tensor) -> int:
    return int(value.dtype.size * (value.shape.num_elements() or 0))
