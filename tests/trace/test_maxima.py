"""A maximum's gradient may look for its winner by comparing values, which must then be the same bits.

On a CPU, TensorFlow's max pool does that only in second order, so the first is checked in the graph.
"""

import pytest
import tensorflow as tf

from tests.support import fusions, live_ops
from tests.trace.test_edges import built_norm
from tests.trace.test_recompute import count, with_and_without
from tests.traced import compare, exact_second_order, pad, pool
from tf_fused_bn._ops import names
from tf_fused_bn._trace.whole_graph.traced import ancestors

MAXIMA = {
    "MaxPool": lambda v: pool(v, 2),
    "MaxPoolV2": lambda v: tf.raw_ops.MaxPoolV2(
        input=v, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="SAME"
    ),
    "MaxPool3D": lambda v: tf.nn.max_pool3d(v[:, None], (1, 2, 2), 1, "VALID"),
}


def named_norm():
    return built_norm(name="norm")


def gradient_through(maximum):
    def function(norm, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            v = norm(x, training=True)
            # Grappler groups these factors by their ops' names, so a repeat rounds differently.
            loss = tf.sin(maximum(v * tf.tanh(v) / 6))
        return tape.gradient(loss, x)

    return function


def penalty_gradient(first_order):
    def function(model, x):
        inner = tf.function(lambda v: first_order(model, v), autograph=False)
        inner = inner.get_concrete_function(x)  # Under a tape, no neighbour would be fused.
        with tf.GradientTape() as tape:
            tape.watch(x)
            penalty = inner(x) ** 2
        return tape.gradient(penalty, x)

    return function


def assert_pools_match(ops):
    gradients = [op for op in ops if op.type.startswith("MaxPool") and "Grad" in op.type]
    assert gradients
    for op in gradients:
        given, pooled = op.inputs[:2]
        assert pooled.op.type in MAXIMA and pooled.op.inputs[0] is given


@pytest.mark.parametrize("kind", MAXIMA)
def test_a_recomputed_value_is_pooled_again(kind):
    ops = with_and_without(named_norm, gradient_through(MAXIMA[kind]))
    assert count(ops, names.REPLAY) and count(ops, kind) == 2
    assert_pools_match(ops)


@exact_second_order
@pytest.mark.parametrize("kind", ["MaxPool", "MaxPoolV2"])
def test_second_order_through_a_recomputed_value(kind):
    with_and_without(named_norm, penalty_gradient(gradient_through(MAXIMA[kind])))


@tf.custom_gradient
def maximum_by_hand(v):
    most = tf.reduce_max(v, (1, 2), keepdims=True)
    return most, lambda dy: tf.where(v >= most + tf.zeros(v.shape), dy, 0.0)


@pytest.mark.parametrize(
    "maximum",
    [
        maximum_by_hand,
        lambda v: tf.reduce_max(v, (1, 2)),
        lambda v: tf.math.unsorted_segment_max(v, [0, 1, 0, 1, 0, 1], 2),
        lambda v: tf.nn.fractional_max_pool(v, [1, 1.5, 1.5, 1], seed=1)[0],
    ],
)
def test_other_maxima_read_the_first_value(maximum):
    ops = with_and_without(named_norm, gradient_through(maximum))
    assert count(ops, names.REPLAY)
    for op in ops:
        if op.type in ("Equal", "GreaterEqual", "FractionalMaxPoolGrad"):
            assert not count(ancestors([op.inputs[0].op]), names.REPLAY)


def late_gradient(zeros):
    """The second gradient goes through the old ops, after the pool has been fused."""

    def function(layer, x):
        with tf.GradientTape(persistent=True) as tape:
            normalized = layer.norm(layer.conv(x), training=True)
            v = tf.nn.silu(normalized)
            loss = tf.sin(pool(pad(v), padding="VALID") if zeros else pool(v))
        tape.gradient(loss, layer.norm.gamma)
        return tape.gradient(loss, normalized)

    return function


@pytest.mark.parametrize("zeros", [False, True])
def test_a_gradient_through_the_old_ops_reads_the_old_pool(zeros):
    graph = compare(late_gradient(zeros))
    assert "silu+pool" in fusions(graph)
    assert_pools_match(live_ops(graph))


@exact_second_order
def test_second_order_through_the_old_ops():
    compare(penalty_gradient(late_gradient(zeros=False)))
