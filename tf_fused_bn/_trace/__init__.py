"""`enable()`: stock norms run our op, and a pass over each traced graph fuses its neighbours.

    switch      lists the hooks, and says when each is installed
    stock       turns a stock batch or group norm's call into our op, with no neighbours yet
    hooks       starts the pass before a tape gives a gradient, and when a graph is complete
    fusion      is the pass: it asks `patterns` for steps, `proofs` whether each is safe, and
                `builder` for the ops that replace a chain of them
    tapes       sends a tape's gradient through those ops
    whole_graph improves the complete graph, backward included
                `inner_functions` and `large_batches` trace again, so that it can save memory
    edits       checks every change to a graph, and applies it
    exports     writes stock ops wherever a graph leaves the process

docs/architecture.md follows one block through them.
"""

from tf_fused_bn._trace.switch import disable, enable

__all__ = ["disable", "enable"]
