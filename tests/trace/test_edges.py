"""Values, constants and sizes at which a careless rewrite would differ from stock."""

import contextlib
import logging

import numpy as np
import pytest
import tensorflow as tf

from tests.models import L
from tests.support import assert_close, fusions
from tests.traced import check, pad, pool
from tf_fused_bn import enable
from tf_fused_bn._keras import keras
from tf_fused_bn._trace.patterns import algebra

under_xla_too = pytest.mark.parametrize("compiles", [False, True])


def both(function, *arguments, signature=None, compiles=False):
    """The results with enable() and without, and the fused graph."""
    results = []
    for context in (contextlib.nullcontext, enable):
        traced = tf.function(
            lambda *given: function(*given), signature, autograph=False, jit_compile=compiles
        )
        with context():
            results.append(tf.nest.flatten(traced(*arguments)))
            graph = traced.get_concrete_function(*(() if signature else arguments)).graph
    return results[1], results[0], graph


def assert_same(found, wanted, tolerance=2e-5):
    for a, b in zip(found, wanted, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, tolerance, tolerance)


def built_norm(channels=4, rank=4, **settings):
    norm = L.BatchNormalization(**settings)
    norm.build((*[None] * (rank - 1), channels))
    return norm


def with_gradient(function):
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return y, tape.gradient(y, x)

    return run


# An activation's edges


@pytest.mark.parametrize(
    "activation, compiles",
    [
        (tf.nn.relu, True),
        (tf.nn.relu6, True),
        (lambda v: tf.nn.relu(v + tf.ones_like(v)), True),
        (lambda v: pool(tf.nn.relu(v - 1), 2), True),
        (lambda v: tf.where(v > 0, v, 0.0), False),
        (lambda v: tf.where(v <= 0, 0.0, v), False),
    ],
)
def test_an_infinite_gradient_stops_where_the_slope_is_zero(activation, compiles):
    norm, x = built_norm(), tf.random.stateless_normal((3, 6, 6, 4), [1, 2])
    function = with_gradient(lambda x: tf.sqrt(activation(norm(x, training=True))))
    found, wanted, _ = both(function, x, compiles=compiles)
    assert np.isfinite(wanted[1]).all()
    assert_close(found[1], wanted[1], 1e-3)


@pytest.mark.parametrize(
    "activation",
    [
        lambda v: tf.where(v > 0, v, 0.0),
        lambda v: tf.where(v >= 0, v, 0.0),
        lambda v: tf.where(v <= 0, 0.0, v),
        lambda v: tf.where(v > 0, v, tf.zeros(())) * 1,
        lambda v: tf.where(v > 0, v, 0.1 * v),
        lambda v: tf.minimum(tf.nn.relu(v), 6),
        lambda v: tf.minimum(6.0, tf.nn.relu(v)),
        lambda v: tf.nn.relu(v) - tf.nn.relu(v - 6),
        lambda v: v * tf.clip_by_value(v + 3, 0, 6) / 6,
        lambda v: v * tf.clip_by_value(v / 6 + 0.5, 0, 1),
        lambda v: v * tf.minimum(tf.nn.relu(v + 3), 6) / 6,
        lambda v: v * tf.nn.relu6(v + 3) / 6,
    ],
)
def test_nan_and_every_kink(activation):
    norm = built_norm(1, 2, epsilon=0.25)
    norm.moving_variance.assign([0.75])
    x = tf.constant([-7, -3, -1, 0, 1, 3, 6, 7, np.nan])[:, None]
    found, wanted, _ = both(with_gradient(lambda x: activation(norm(x, training=False))), x)
    assert_same([found[0], found[1][:-1]], [wanted[0], wanted[1][:-1]])


# Odd constants


@pytest.mark.parametrize(
    "tail",
    [
        lambda v: v * tf.cast(tf.constant(1 + 2j), "float32"),
        lambda v: tf.minimum(tf.nn.relu(v), tf.pow(10.0, 400.0)),
        lambda v: tf.nn.relu(v) + v * 1e-13 * 1e13,
        lambda v: tf.nn.relu(v) + v * 1e-5 * 1e-5 * 1e-5 * 1e5 * 1e5 * 1e5,
        lambda v: (tf.nn.relu(v) + 12582912.0) - 12582912.0,
        lambda v: tf.nn.relu(v) * tf.cast(tf.cast(1.5, "int32"), "float32"),
        lambda v: tf.nn.relu(v) * tf.cast(tf.constant(1.0004, "float16"), "float32"),
    ],
)
def test_odd_constants(tail):
    norm, x = built_norm(), tf.random.stateless_normal((3, 2, 2, 4), [1, 2])
    assert_same(*both(lambda x: tail(norm(x, training=True)), x)[:2])


def test_repeated_squares_stay_small(monkeypatch):
    """A monomial's length, and with it the tracing time, would double with each."""
    lengths, make = [0], algebra.Function.__init__

    def measured(self, owner, terms):
        terms = list(terms)
        lengths.extend(len(monomial) for monomial, _ in terms)
        assert max(lengths) < 100
        make(self, owner, terms)

    def squares(norm, x, z):
        v = tf.sigmoid(norm(x))
        for _ in range(25):
            v = tf.square(v)
        return v

    monkeypatch.setattr(algebra.Function, "__init__", measured)
    check(squares, "norm")


# Sizes that are unknown until run time, or 0


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("tail", ["convolution", "depthwise", "pool"])
def test_padding_after_a_size_that_depends_on_values(axis, tail):
    norm, kernel = built_norm(), tf.random.stateless_normal((3, 3, 4, 2), [3, 4])
    tails = {
        "convolution": lambda v: tf.nn.conv2d(v, kernel, 1, "VALID"),
        "depthwise": lambda v: tf.nn.depthwise_conv2d(v, kernel, [1] * 4, "VALID"),
        "pool": lambda v: pool(v, padding="VALID"),
    }

    def function(x, keeps):
        kept = tf.boolean_mask(x, keeps, axis)
        return tails[tail](pad(tf.nn.relu(norm(kept, training=True))))

    x, keeps = (
        tf.random.stateless_normal((6, 6, 6, 4), [1, 2]),
        tf.constant([True, True, False] * 2),
    )
    with enable():
        found = tf.function(function, jit_compile=True)(x, keeps)
    assert_same([found], [function(x, keeps)])


@pytest.mark.parametrize("add", [tf.nn.bias_add, tf.add])
def test_a_bias_on_a_tensor_of_unknown_rank(add):
    norm = built_norm(rank=2)

    def function(x):
        v = add(x, tf.range(4.0))
        v.set_shape([None, 4])
        return tf.nn.relu(norm(v, training=True))

    x = tf.random.stateless_normal((5, 4), [1, 2])
    assert_same(*both(function, x, signature=[tf.TensorSpec(None)])[:2])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(2, 0, 5, 4), (2, 5, 0, 4), (0, 5, 5, 4), (2, 1, 1, 4)])
@pytest.mark.parametrize(
    "tail",
    [
        pool,
        lambda v: pool(pad(v, 2, 2, 2, 2), padding="VALID"),
    ],
)
def test_pooling_an_empty_image(shape, tail, training):
    norm = built_norm()
    found, wanted, _ = both(
        lambda x: tail(tf.nn.relu(norm(x, training=training))),
        tf.random.stateless_normal(shape, [1, 2]),
        signature=[tf.TensorSpec([None, None, None, 4])],
    )
    assert_same(found, wanted, 1e-4)


def test_an_image_that_no_window_fits():
    norm = built_norm()
    function = with_gradient(lambda x: pool(norm(x, training=True), 2, padding="VALID"))
    with enable():
        y, dx = tf.function(function, [tf.TensorSpec([2, None, None, 4])])(tf.ones((2, 1, 1, 4)))
    assert y.shape == (2, 0, 0, 4) and not np.any(dx)


# Folding keeps stock's range


def frozen_block(policy, mean, variance, **settings):
    convolution = L.Conv2D(4, 3, dtype=policy)
    norm = built_norm(dtype=policy, **settings)
    convolution.build((None, 8, 8, 3))
    norm.moving_mean.assign(tf.fill([4], mean))
    norm.moving_variance.assign(tf.fill([4], variance))
    return convolution, norm


@under_xla_too
def test_a_scaled_loss_keeps_a_frozen_blocks_gradients_finite(compiles):
    convolution, norm = frozen_block("mixed_float16", 100.0, 100.0**2)

    def step(x):
        with tf.GradientTape() as tape:
            y = tf.nn.relu(norm(convolution(x), training=False))
            loss = tf.reduce_mean(tf.cast(y, "float32")) * 2**15
        return tape.gradient(loss, [*convolution.trainable_weights, *norm.trainable_weights])

    found, wanted, _ = both(step, tf.random.uniform((8, 8, 8, 3), 0, 255), compiles=compiles)
    for a, b in zip(found, wanted, strict=True):
        assert np.isfinite(b).all()
        assert_close(a, b, 2e-2)


@under_xla_too
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float32"])
def test_a_channel_of_no_variance(policy, compiles):
    convolution, norm = frozen_block(policy, 0.0, 0.0, epsilon=1e-12)
    found, wanted, _ = both(
        lambda x: norm(convolution(x), training=False), tf.zeros((1, 8, 8, 3)), compiles=compiles
    )
    assert not np.any(wanted[0]) and not np.any(found[0])


@under_xla_too
@pytest.mark.parametrize("tape", ["inside", "outside", "outside, after a first call"])
def test_a_long_sum_in_bfloat16(compiles, tape, caplog):
    convolution, norm = frozen_block("mixed_bfloat16", 0.0, 1.0)

    def block(x):
        return norm(convolution(x), training=False)

    def gradient(block, x):
        with tf.GradientTape() as tape:
            y = block(x)
        return tape.gradient(y, norm.beta)

    x, trace = tf.ones((16, 10, 10, 3)), tf.function(jit_compile=compiles)
    traced = trace(block)
    with enable(), caplog.at_level(logging.INFO, "tf_fused_bn"):
        if "after" in tape:
            traced(x)
        found = trace(gradient)(block, x) if tape == "inside" else gradient(traced, x)
    np.testing.assert_array_equal(found, [1024] * 4)
    assert ("convolution + " in caplog.text) == (compiles and "after" in tape)


@pytest.mark.stays_stock
def test_a_layer_norm_under_xla_stays_stock():
    """tf_keras' calls the fused batch norm, which XLA then fuses with all around it."""
    norm, x = keras.layers.LayerNormalization(), tf.random.normal((2, 5, 8))
    norm(x)
    found, wanted, graph = both(with_gradient(norm), x, compiles=True)
    assert fusions(graph) == []
    assert_same(found, wanted)
