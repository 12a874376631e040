"""A graph is changed whole, or not at all."""

import itertools

import pytest
import tensorflow as tf

from tests.models import L
from tests.support import assert_close, fusions
from tests.trace.test_recompute import model_of, normalized, step
from tests.traced import X
from tf_fused_bn import _tensorflow, enable
from tf_fused_bn._ops import replicas
from tf_fused_bn._ops.target import Target
from tf_fused_bn._trace import edits, whole_graph
from tf_fused_bn._trace.edits import Redirect, Replace


def wiring(ops):
    return [([v.name for v in op.inputs], _tensorflow._HIDDEN in op.node_def.attr) for op in ops]


def network(x):
    """It has work for every step."""
    for activation in ("relu", tf.nn.relu6, "relu", tf.nn.relu6):
        x = normalized(L.Conv2D(8, 1)(x))
        x = L.Activation(activation)(L.BatchNormalization(trainable=False)(L.Conv2D(4, 1)(x)))
    return x


@pytest.mark.parametrize("index", range(len(whole_graph.STEPS)))
def test_a_step_that_raises_halfway(index, monkeypatch, caplog):
    (name, whole), seen = whole_graph.STEPS[index], []

    def faulty(traced):
        ops = traced.graph.get_operations()
        seen.extend([ops, wiring(ops)])
        proposal = list(whole(traced))
        assert len(proposal) > 1
        yield from itertools.islice(proposal, len(proposal) // 2)
        raise KeyError("halfway")

    monkeypatch.setattr(whole_graph, "STEPS", (*whole_graph.STEPS[:index], (name, faulty)))
    monkeypatch.setattr(Target, "has_gpu", True)
    monkeypatch.setattr(replicas, "share_devices", lambda: True)
    monkeypatch.delenv("FUSED_BN_STRICT")
    stock, model = model_of(network), model_of(network)
    with enable(recompute=True):
        function = tf.function(lambda x: step(model, x), jit_compile=name == "launches")
        traced = function.get_concrete_function(X)
    assert f"Skipped {name}" in caplog.text and "halfway" in caplog.text
    assert fusions(traced.graph) and wiring(seen[0]) == seen[1]
    found, wanted = (
        [run, m.get_weights()] for run, m in [(traced(X), model), (step(stock, X), stock)]
    )
    for a, b in zip(tf.nest.flatten(found), tf.nest.flatten(wanted), strict=True):
        assert_close(a, b, 1e-4, 1)


@pytest.mark.parametrize(
    "propose, cause",
    [
        (lambda a, b, v: Replace(b.op, a, tf.cast(a, "float64")), "is unlike"),
        (lambda a, b, v: Replace(b.op, a, a[:1]), "is unlike"),
        (lambda a, b, v: Redirect(a, a + 1), "would wait for itself"),
        (lambda a, b, v: Replace(a.op, a.op.inputs[0], b), "would wait for itself"),
        (lambda a, b, v: Replace(b.op, a, tf.random.normal([2])), "stateful"),
        (lambda a, b, v: Replace(b.op, a, _tensorflow.repeat(v.op, v.op.inputs)[0]), "stateful"),
        (lambda a, b, v: Redirect(v.op.inputs[0], tf.identity(v.op.inputs[0])), "is a handle"),
    ],
)
def test_what_is_rejected(propose, cause):
    variable = tf.Variable([1.0, 2])

    def function(x):
        v = variable.read_value().op.inputs[0]
        b = tf.cos(a := tf.sin(x))
        c = b + v
        ops = x.graph.get_operations()
        before = wiring(ops)

        def proposal():
            yield Replace(c.op, b, x)
            yield propose(a, b, v)

        with pytest.raises((edits.Rejected, ValueError), match=cause):
            edits.apply(x.graph, proposal())
        assert wiring(ops) == before

    tf.function(function, autograph=False).get_concrete_function(tf.ones(2))


def test_an_error_while_applying_is_undone(monkeypatch):
    calls, set_input = itertools.count(), _tensorflow.set_input

    def fails_once(*arguments):
        if next(calls) == 1:
            raise KeyError
        set_input(*arguments)

    def function(x):
        a = tf.sin(x)
        readers = [tf.cos(a).op, tf.tan(a).op]
        with pytest.raises(KeyError):
            edits.apply(x.graph, [Redirect(a, x)])
        assert all(op.inputs[0] is a for op in readers)

    monkeypatch.setattr(_tensorflow, "set_input", fails_once)
    tf.function(function, autograph=False).get_concrete_function(tf.ones(2))
