"""Plain enable() recomputes as much as a step needs in order to fit. Here the test sets the memory."""

import logging
import re

import numpy as np
import pytest
import tensorflow as tf

from tests.support import assert_close, assert_each_close, fusions, live_ops
from tests.trace.test_recompute import count, mobile, model_of, step, under_xla_too
from tests.traced import X
from tf_fused_bn import enable
from tf_fused_bn._keras import IS_LEGACY, loop
from tf_fused_bn._keras.loop import batches
from tf_fused_bn._ops import names
from tf_fused_bn._ops.target import Target


@pytest.fixture
def freed_with(monkeypatch, caplog):
    """The bytes for each sample that the log says were freed, as `action` ran in that much memory."""

    def run(memory, action):
        monkeypatch.setattr(Target, "free_bytes", lambda *_: memory)
        caplog.clear()
        with enable(), caplog.at_level(logging.INFO, "tf_fused_bn"):
            action()
        found = re.findall(r"to fit in memory, which frees ([\d,]+) bytes", caplog.text)
        return [int(number.replace(",", "")) for number in found]

    return run


@under_xla_too
def test_less_memory_means_more_recomputation_and_the_same_results(compiles, freed_with):
    results = []

    def action():
        model = model_of(mobile)
        traced = tf.function(lambda x: step(model, x), jit_compile=compiles).get_concrete_function(
            X
        )
        assert count(live_ops(traced.graph), "StatelessRandomUniformV2") == 2
        results.append((traced(X)[1], model.get_weights()))

    freed = [sum(freed_with(memory, action)) for memory in (1e9, 160e3, 120e3, 0)]
    assert freed == sorted(freed) and freed[0] == 0 and len(set(freed)) > 2
    for gradients, weights in results[1:]:
        assert_each_close(gradients, results[0][0], 1e-4)
        for a, b in zip(weights, results[0][1], strict=True):
            assert_close(a, b, 1e-5, 1)


def test_it_goes_by_the_batch_size(freed_with):
    model = model_of(mobile)
    function = tf.function(lambda x: step(model, x))
    assert not freed_with(1e6, lambda: function(X))
    assert freed_with(1e6, lambda: function(tf.tile(X, [20, 1, 1, 1])))


@pytest.mark.skipif(IS_LEGACY, reason="tf_keras keeps its own loop")
def test_fit_knows_the_batch_size_where_the_trace_does_not(freed_with, monkeypatch, caplog):
    if not tf.config.list_physical_devices("GPU"):
        monkeypatch.setattr(loop, "gpu_of", lambda model: model.weights[0].value.device)
        monkeypatch.setattr(batches, "spare_bytes", lambda device: 0)
    x = np.tile(X, [30, 1, 1, 1])

    def fit(size):
        (model := model_of(mobile)).compile("sgd", "mse", jit_compile=False)
        model.fit(((x[:n], x[:n]) for n in (size, size - 1, size + 1)), verbose=0)

    assert not freed_with(1e6, lambda: fit(6))
    assert freed_with(1e6, lambda: fit(120))
    assert caplog.text.count("to fit in memory") == 2  # The second trace leaves the size open.


@pytest.mark.parametrize("make", [tf.Variable, lambda x: x])
def test_a_batch_that_is_a_variable_or_a_constant(make):
    model, batch = model_of(mobile), make(X)

    def replays(function, *arguments):
        with enable(recompute=True):
            graph = tf.function(function).get_concrete_function(*arguments).graph
        return count(live_ops(graph), names.REPLAY)

    def of_own_batch():
        return step(model, tf.identity(batch) if make is tf.Variable else tf.constant(X.numpy()))

    assert replays(of_own_batch) == replays(lambda x: step(model, x), X) > 0


def test_a_warning_says_where_it_cannot_act(caplog):
    inner = tf.function(model := model_of(mobile))

    def outer(x):
        with tf.GradientTape() as tape:
            loss = tf.sin(inner(x, training=True))
        return tape.gradient(loss, model.trainable_weights)

    with enable(recompute=True):
        assert fusions(tf.function(outer).get_concrete_function(X).graph)
    assert [r.levelname for r in caplog.records if "saves nothing" in r.message] == ["WARNING"]
