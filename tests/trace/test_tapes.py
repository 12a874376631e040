"""Each way that TensorFlow uses a tape or an accumulator, under enable(). Runs under each Keras."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import record

from tests.models import L
from tests.support import assert_close, fusions, live_ops
from tests.traced import Unit, X, compare, exact_second_order
from tf_fused_bn import disable, enable


def physics_informed(w):
    with tf.GradientTape(persistent=True) as tape:
        loss = w**3
        penalty = tape.gradient(loss, w) ** 2
    return tape.gradient([loss, penalty], w)


@pytest.mark.stays_stock
def test_a_gradient_inside_the_block_of_a_persistent_tape_with_no_norm():
    with enable():
        assert tf.function(physics_informed)(tf.Variable(2.0)) == 300


@pytest.mark.stays_stock
def test_a_graph_with_no_norm_is_stocks():
    def traced(context):
        with context():
            graph = tf.function(physics_informed).get_concrete_function(tf.Variable(2.0)).graph
        return [op.node_def for op in graph.get_operations()]

    assert traced(enable) == traced(contextlib.nullcontext)


@exact_second_order
@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_inside_the_block(training):
    def function(layer, x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            loss = tf.sin(layer(x, training=training))
            penalty = tape.gradient(loss, x) ** 2
        return tape.gradient([loss, penalty], [layer.conv.kernel, layer.norm.gamma])

    compare(function)


@exact_second_order
def test_a_tape_that_is_entered_again():
    def function(layer, x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            loss = tf.sin(layer(x, training=True))
        first = tape.gradient(loss, x)
        with tape:
            penalty = tape.gradient(loss, x) ** 2
        return first, tape.gradient([loss, penalty], layer.conv.kernel)

    compare(function)


def test_a_gradient_while_all_recording_is_stopped():
    def function(layer, x):
        with tf.GradientTape(persistent=True) as tape:
            y = layer(x, training=True)
            with record.stop_recording():
                first = tape.gradient(y, layer.norm.gamma)
            loss = tf.sin(y)
        return first, tape.gradient(loss, layer.norm.gamma)

    compare(function)


@pytest.mark.parametrize("is_source", [False, True])
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_watched_constant_in_an_activation(is_captured, is_source):
    outside = tf.constant(0.25)

    def function(layer, x):
        with tf.GradientTape(persistent=True) as tape:
            slope = outside if is_captured else tf.constant(0.25)
            tape.watch(slope)
            v = layer.norm(x, training=True)
            loss = tf.sin(tf.where(v > 0, v, slope * v))
        first = [] if is_source else tape.gradient(loss, layer.norm.gamma)
        return first, tape.gradient(loss, slope)

    compare(function)


def test_a_constant_that_is_captured_after_an_earlier_use_on_another_tape():
    slope = tf.constant(0.25)

    def function(layer, x):
        with tf.GradientTape() as second:
            second.watch(slope)
            with tf.GradientTape() as first:
                v = layer.norm(x, training=True)
                loss = tf.sin(tf.where(v > 0, v, slope * v))
        return first.gradient(loss, layer.norm.gamma), second.gradient(loss, slope)

    compare(function)


def test_watched_weights_before_a_frozen_norm_under_xla():
    def function(layer, x):
        with tf.GradientTape() as tape:
            tape.watch(weights := tf.identity(layer.conv.kernel))
            loss = tf.sin(layer.norm(tf.nn.conv2d(x, weights, 1, "SAME"), training=False))
        return tape.gradient(loss, weights)

    compare(function, [], jit_compile=True)


def in_function(call):
    return tf.function(call, autograph=False)


def in_cond(call):
    return lambda x: tf.cond(x[0, 0, 0, 0] < 9, lambda: call(x), lambda: x)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("around", [in_function, in_cond, lambda call: call])
@pytest.mark.parametrize("activation", [tf.nn.elu, tf.nn.relu])
def test_forward_mode(around, activation, training):
    """Against stock with nothing around it: inside a function, tf_keras' own tangent is wrong."""
    layer = Unit()
    layer(X)

    def tangent(around, x):
        call = around(lambda v: activation(layer.norm(layer.conv(v), training=training) + v))
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            y = call(x)
        return accumulator.jvp(y)

    with enable():
        traced = tf.function(tangent).get_concrete_function(around, X)
        found = traced(around, X), tangent(around, X)
    assert fusions(traced.graph)
    for one in found:
        assert_close(one, tangent(lambda call: call, X), 3e-5)


@exact_second_order
@pytest.mark.parametrize("training", [True, False])
def test_forward_over_backward(training):
    def function(layer, x):
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.sin(layer(x, training=training))
            gradient = tape.gradient(loss, x)
        return gradient, accumulator.jvp(gradient)

    compare(function)


def per_example_gradients(layer, x):
    def one(image):
        with tf.GradientTape() as tape:
            loss = tf.sin(layer(image[None], training=False))
        return tape.gradient(loss, layer.trainable_weights)

    return tf.vectorized_map(one, x)


def batch_jacobian(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        means = tf.reduce_mean(tf.nn.relu(layer.norm(x, training=False)), (1, 2))
    return tape.batch_jacobian(means, x)


def jacobian_in_training(layer, x):
    with tf.GradientTape() as tape:
        means = tf.reduce_mean(tf.nn.relu(layer.values(x)[2]), (0, 1, 2))
    return tape.jacobian(means, [layer.norm.gamma, layer.conv.kernel])


@pytest.mark.parametrize("function", [per_example_gradients, batch_jacobian, jacobian_in_training])
def test_vectorizing_adds_no_loop(function):
    def loops(graph):
        return sum(op.type in ("While", "StatelessWhile") for op in live_ops(graph))

    layer = Unit()
    layer(X)
    stock = tf.function(function).get_concrete_function(layer, X).graph
    wanted = [] if function is per_example_gradients else None  # Its norm is vectorized whole.
    assert loops(compare(function, wanted)) <= loops(stock)


def test_a_pruned_function_feeds_a_value_in_between():
    norm, seen = L.BatchNormalization(), []
    norm.build((None, 1))

    def function(x):
        seen.append(norm(x, training=False))
        return tf.nn.relu(seen[0])

    with enable():
        wrapped = tf.compat.v1.wrap_function(function, [tf.TensorSpec([1, 1])])
    np.testing.assert_array_equal(
        wrapped.prune(seen[0], wrapped.outputs[0])(tf.constant([[2.0]])), [[2]]
    )


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(
    "tail",
    [
        lambda v, c: tf.where(v > 0, v, c * v),
        lambda v, c: tf.where(v > 0, v, (c + 0.1) * v),
    ],
)
def test_a_constant_from_outside_that_a_tape_watches(tail, is_inside):
    layer, constant = Unit(), tf.constant(0.0)
    layer(X)

    def forward():
        return tf.sin(tail(layer.norm(X, training=True), constant))

    def gradient(function):
        with tf.GradientTape() as tape:
            tape.watch(constant)
            loss = function()
        return tape.gradient(loss, constant)

    with enable():
        inner = forward if is_inside else tf.function(forward)
        found = tf.function(gradient)(inner) if is_inside else gradient(inner)
    assert_close(found, gradient(forward), 1e-5)


@pytest.mark.parametrize("when", ["before the first gradient", "between two"])
def test_disable_inside_a_trace(when):
    def function(layer, x):
        with tf.GradientTape(persistent=True) as tape:
            values = layer.values(x)
            loss = tf.sin(values[-1])
        first = tape.gradient(loss, layer.trainable_weights) if when == "between two" else []
        disable()
        return first, tape.gradient(loss, values[1:3])

    compare(function)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("result", [1, 2])
def test_a_loss_that_reads_only_the_statistics(result, is_traced):
    def gradients():
        sources = [X, tf.ones(4), tf.zeros(4)]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            loss = tf.compat.v1.nn.fused_batch_norm(*sources)[result]
        return tape.gradient(loss, sources)

    with enable():
        found = tf.function(gradients)() if is_traced else gradients()
    for a, b in zip(found, gradients(), strict=True):
        assert_close(a, b, 0)
