"""Backward computes some of forward's values again, so that they need not be kept.

    flow      tells forward from backward
    budget    says how much must be freed for the step to fit
    recipes   picks the values, and the ops that make each from what is kept
    rewrite   adds those ops, and holds them back until backward needs them

Every repeated op is a pure function of tensors that forward read. The values are the same within a
rounding, since Grappler and XLA may regroup the arithmetic.
"""

import math
from collections.abc import Iterator

from tf_fused_bn._ops import tracing
from tf_fused_bn._trace import report
from tf_fused_bn._trace.edits import Edit
from tf_fused_bn._trace.whole_graph.recomputing import budget, recipes, rewrite
from tf_fused_bn._trace.whole_graph.recomputing.flow import Flow
from tf_fused_bn._trace.whole_graph.traced import Traced


def save_memory(traced: Traced) -> Iterator[Edit]:
    if not traced.backward:
        return
    flow = Flow(traced)
    memory = budget.of(flow)
    shortfall = memory.shortfall
    if memory.batch is None:
        tracing.limit_batch(traced.graph, memory.largest_batch)
    if traced.recomputes or shortfall:
        plan = recipes.lean_plan(flow, math.inf if traced.recomputes else shortfall)
        yield from rewrite.edits(flow, plan, keeps_order=True)
        freed = recipes.freed_per_sample(plan)
        report.log_recomputed(traced.graph.name, len(plan), freed, is_to_fit=bool(shortfall))
    elif traced.target.is_xla:
        yield from rewrite.edits(flow, recipes.plan(flow, recipes.as_stock_xla), keeps_order=False)
