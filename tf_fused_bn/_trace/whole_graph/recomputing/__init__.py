"""Backward computes some of forward's values again, so that they need not be kept.

    flow      tells forward from backward
    recipes   picks the values, and the ops that make each from what is kept
    rewrite   adds those ops, and holds them back until backward needs them

Every repeated op is a pure function of tensors that forward read. The values are the same within a
rounding, since Grappler and XLA may regroup the arithmetic.
"""

from collections.abc import Iterator

from tf_fused_bn._trace import report
from tf_fused_bn._trace.edits import Edit
from tf_fused_bn._trace.whole_graph.recomputing import recipes, rewrite
from tf_fused_bn._trace.whole_graph.recomputing.flow import Flow
from tf_fused_bn._trace.whole_graph.traced import Traced


def save_memory(traced: Traced) -> Iterator[Edit]:
    if not traced.backward or not (traced.recomputes or traced.target.is_xla):
        return
    flow = Flow(traced)
    plan = (
        recipes.lean_plan(flow) if traced.recomputes else recipes.plan(flow, recipes.as_stock_xla)
    )
    yield from rewrite.edits(flow, plan, keeps_order=traced.recomputes)
    if traced.recomputes:
        report.log_recomputed(traced.graph.name, len(plan), recipes.freed_per_sample(plan))
