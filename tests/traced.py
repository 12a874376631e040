"""Traces a norm and its neighbours with and without enable(), and compares them."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import tf_fused_bn
from tests.models import L
from tests.support import assert_close, fusions, live_ops
from tf_fused_bn._keras import IS_LEGACY, keras

SHAPE = (3, 7, 8, 4)
X = tf.constant(np.random.default_rng(0).normal(size=(6, 5, 5, 4)), "float32")

HAS_EXACT_SECOND_ORDER = not IS_LEGACY and tf.__version__ >= "2.22"
exact_second_order = pytest.mark.skipif(
    not HAS_EXACT_SECOND_ORDER, reason="this stock layer has no exact second order"
)


class Unit(L.Layer):
    """Keeps the values in between, as code that looks inside a model does."""

    def __init__(self, norm=None, **kwargs):
        super().__init__(**kwargs)
        self.conv = L.Conv2D(4, 1, bias_initializer="ones", **kwargs)
        self.norm = norm or L.BatchNormalization(momentum=0.5, **kwargs)

    def values(self, x, training=True):
        convolved = self.conv(x)
        normalized = self.norm(convolved, training=training)
        total = normalized + x
        return [convolved, normalized, total, tf.nn.silu(total)]

    def call(self, x, training=None):
        return self.values(x, training)[-1]


def compare(function, wanted=None, make=Unit, **options):
    """`function(layer, x)`, traced with enable() and without. Returns the graph.

    That must run the `wanted` fusions, or by default any.
    """
    results = []
    for context in (contextlib.nullcontext, tf_fused_bn.enable):
        keras.utils.set_random_seed(0)
        layer = make()
        layer(X)
        with context():
            traced = tf.function(lambda x: function(layer, x), **options).get_concrete_function(X)  # noqa: B023
        results.append(tf.nest.flatten([traced(X), layer.get_weights()]))
    for wanted_value, found in zip(*results, strict=True):
        assert (found is None) == (wanted_value is None)
        if found is not None:
            assert_close(found, wanted_value, 3e-5, 3)
    assert fusions(traced.graph) if wanted is None else fusions(traced.graph) == wanted
    return traced.graph


def run(function, enabled, dtype="float32", training=True, compiles=False, shape=SHAPE, **settings):
    """`function(norm, x, z)` and its gradients. Returns the graph, and all results."""
    rng = np.random.default_rng(0)
    norm = L.BatchNormalization(momentum=0.5, dtype=dtype, name="bn", **settings)
    norm.build(shape)
    # Some scales are negative. With a scale and an offset of 0, all of a channel is on the kink.
    norm.gamma.assign(np.resize([1.5, -2, 3, 0], norm.gamma.shape))
    norm.beta.assign(np.resize([0.5, 1, -1, 0], norm.beta.shape))
    x, z = (tf.cast(rng.normal(size=shape), norm.compute_dtype) for _ in range(2))

    def step(x, z):
        with tf.GradientTape() as tape:
            tape.watch([x, z])
            y = function(lambda v: norm(v, training=training), x, z)
            loss = [tf.sin(tf.cast(v, "float64") + 0.5) for v in tf.nest.flatten(y)]
        return y, tape.gradient(loss, [x, z, norm.gamma, norm.beta], unconnected_gradients="zero")

    traced = tf.function(step, jit_compile=compiles, autograph=False)
    with tf_fused_bn.enable() if enabled else contextlib.nullcontext():
        results = traced(x, z)
    return traced.get_concrete_function(x, z).graph, tf.nest.flatten([results, norm.get_weights()])


def check(function, wanted, tolerance=2e-5, stock_compiles=False, **settings):
    graph, found = run(function, True, **settings)
    assert fusions(graph) == ([wanted] if isinstance(wanted, str) else wanted)
    # Usually not under XLA, which rounds equal values differently in places, and so breaks ties.
    stock = run(function, False, **settings | {"compiles": stock_compiles})[1]
    for a, b in zip(found, stock, strict=True):
        assert_close(a, b, tolerance, 1)
    return {op.type for op in live_ops(graph)}


def pool(v, window=3, stride=2, padding="SAME"):
    return tf.nn.max_pool2d(v, window, stride, padding)


def pad(v, top=1, bottom=1, left=1, right=1, **fill):
    return tf.pad(v, [[0, 0], [top, bottom], [left, right], [0, 0]], **fill)
