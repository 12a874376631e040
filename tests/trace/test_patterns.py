"""What the pass fuses, what it leaves and why, and that each gives TensorFlow's own results."""

import contextlib
import logging
import math

import numpy as np
import pytest
import tensorflow as tf

import tf_fused_bn
from tests.models import L
from tests.support import assert_close, fusions, live_ops
from tests.traced import SHAPE, check, pad, pool, run
from tf_fused_bn._keras import IS_LEGACY, keras

A = keras.activations


def by_hand(dtype):
    def c(value):
        return tf.constant(value, dtype)

    return [
        ("relu", lambda v: tf.maximum(c(0), v)),
        ("relu", lambda v: tf.where(v <= 0, c(0), v)),
        ("relu6", lambda v: tf.minimum(c(6), tf.nn.relu(v))),
        ("leaky_relu", lambda v: tf.maximum(0.1 * v, v)),
        ("leaky_relu", lambda v: tf.where(v <= 0, v * 0.3, v)),
        ("silu", lambda v: v * tf.sigmoid(v)),
        ("silu", lambda v: v / (1 + tf.exp(-v))),
        ("hard_silu", lambda v: v * tf.nn.relu6(v + 3) * (1 / 6)),
        ("hard_silu", lambda v: tf.nn.relu6(3 + v) / 6 * v),
        ("hard_silu", lambda v: v * tf.minimum(c(1), tf.nn.relu(v / 6 + 0.5))),
        ("gelu", lambda v: 0.5 * v * (1 + tf.math.erf(v / tf.sqrt(c(2))))),
        (
            "gelu_tanh",
            lambda v: v * 0.5 * (1 + tf.tanh(v * math.sqrt(2 / math.pi) * (1 + 0.044715 * v * v))),
        ),
        ("mish", lambda v: v * tf.tanh(tf.math.log(1 + tf.exp(v)))),
        ("elu", lambda v: tf.where(v >= 0, v, tf.exp(v) - 1)),
        ("relu", tf.nn.relu),
        ("relu6", tf.nn.relu6),
        ("leaky_relu", lambda v: tf.nn.leaky_relu(v, 0.05)),
        ("silu", tf.nn.silu),
        ("gelu", tf.nn.gelu),
        ("gelu_tanh", lambda v: tf.nn.gelu(v, True)),
        ("elu", tf.nn.elu),
    ]


@pytest.mark.parametrize("case", range(len(by_hand("float32"))))
def test_spellings(case):
    name, activation = by_hand("float32")[case]
    check(lambda norm, x, z: activation(norm(x)), name)
    dtype = ["float64", "float16", "bfloat16"][case % 3]
    policy = dtype if dtype == "float64" else f"mixed_{dtype}"
    activation = by_hand(dtype)[case][1]
    assert fusions(run(lambda norm, x, z: activation(norm(x) + z), True, policy)[0]) == [
        f"add+{name}"
    ]


@pytest.mark.parametrize(
    "name, make",
    [
        ("relu", L.ReLU),
        ("relu6", lambda: L.ReLU(6.0)),
        ("leaky_relu", L.LeakyReLU),
        ("leaky_relu", lambda: L.ReLU(negative_slope=0.1)),
        ("elu", L.ELU),
        ("silu", lambda: L.Activation("swish")),
        ("gelu", lambda: L.Activation("gelu")),
        ("mish", lambda: A.mish),
        *[("hard_silu", lambda: A.hard_silu), ("gelu_tanh", lambda: keras.ops.gelu)]
        * (not IS_LEGACY),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_keras_spellings_with_the_add_after(name, make, training):
    activation = make()
    check(lambda norm, x, z: L.Add()([z, activation(norm(x))]), f"{name}+add", training=training)


@tf.custom_gradient
def straight_through(v):
    return tf.nn.relu(v), lambda dy: dy


@tf.custom_gradient
def like_silu(v, beta):
    return v * tf.sigmoid(beta * v), lambda dy: (dy, None)


tf.RegisterGradient("GuidedRelu")(lambda op, dy: tf.nn.relu(dy))


def guided(v):
    with v.graph.gradient_override_map({"Relu": "GuidedRelu"}):
        return tf.nn.relu(v)


def after(other, function, v):
    with tf.control_dependencies([tf.identity(other)]):
        return function(v)


@pytest.mark.parametrize(
    "tail, wanted, reason",
    [
        (lambda y, z: tf.maximum(y, 0), "norm", "slope at a kink"),
        (lambda y, z: tf.clip_by_value(y, 0, 6), "norm", "slope at a kink"),
        (lambda y, z: tf.maximum(y, 0.1 * y), "norm", "slope at a kink"),
        (lambda y, z: tf.minimum(tf.nn.relu(y), 6), "relu", ""),
        (lambda y, z: y * tf.clip_by_value(y / 6 + 0.5, 0, 1), "norm", "slope at a kink"),
        (lambda y, z: tf.where(y > 0, y, 0.0), "norm", "turns NaN into a number"),
        (lambda y, z: tf.tanh(y), "norm", "not compute an activation"),
        (lambda y, z: y * tf.sigmoid(1.702 * y), "norm", ""),
        (lambda y, z: tf.nn.silu(y, 2.0), "norm", ""),
        (lambda y, z: y * tf.nn.relu6(y + 3) * 0.1667, "norm", ""),
        (lambda y, z: y * tf.sigmoid(z), "norm", ""),
        (lambda y, z: tf.minimum(tf.nn.relu(y), 5), "relu", ""),
        (lambda y, z: straight_through(y), "norm", "something else reads"),
        (lambda y, z: like_silu(y, 1.0), "norm", "something else reads"),
        (lambda y, z: guided(y), "norm", "a gradient of its own"),
        (lambda y, z: after(z, tf.nn.relu, y), "norm", "control dependencies"),
        (lambda y, z: [tf.nn.relu(y), y], "norm", "something else reads"),
        (lambda y, z: tf.nn.relu(s := y + z) * s, "add", "something else reads"),
        (lambda y, z: tf.nn.relu(y + z[:, :1]), "norm", "it broadcasts"),
        (lambda y, z: tf.nn.relu(y + y), "norm", ""),
        (lambda y, z: tf.nn.relu(y + tf.tanh(y)), "norm", "something else reads"),
        (lambda y, z: pool(tf.nn.relu(y), 3, 1), "relu", "only windows of 2 and 3"),
        (lambda y, z: pool(tf.nn.relu(y + z)), "add+relu", "not pool after an add"),
        (
            lambda y, z: [pool(v := pad(tf.nn.relu(y)), padding="VALID"), v],
            "relu",
            "something else",
        ),
        (
            lambda y, z: pool(pad(tf.nn.relu(y), constant_values=1), padding="VALID"),
            "relu",
            "padding",
        ),
        (lambda y, z: pool(pad(tf.nn.relu(y))), "relu", "padding"),
    ],
)
def test_what_stays_apart(tail, wanted, reason, caplog):
    with caplog.at_level(logging.INFO, "tf_fused_bn"):
        check(lambda norm, x, z: tail(norm(x), z), wanted)
    assert reason in caplog.text


def test_ops_that_do_nothing_do_not_block_a_match():
    dropout = L.Dropout(0.5)

    def function(norm, x, z):
        y = tf.reshape(tf.identity(dropout(norm(x), training=False)), SHAPE)
        return tf.nn.relu(tf.identity(tf.add_n([z, y])))

    assert "Relu" not in check(function, "add+relu")


def test_the_later_of_two_norms_takes_an_add_and_one_before_an_activation_comes_first():
    first, second = L.BatchNormalization(), L.BatchNormalization()
    for layer in (first, second):
        layer.build(SHAPE)
    check(lambda norm, x, z: tf.nn.relu(first(z) + norm(x)), ["add+relu", "norm"])
    check(lambda norm, x, z: tf.nn.relu(norm(x) + tf.nn.relu(second(z))), ["add+relu", "relu"])


def test_a_side_input_that_waits_for_the_statistics(caplog):
    with caplog.at_level(logging.INFO, "tf_fused_bn"):
        check(lambda norm, x, z: tf.nn.relu(norm(x) + 2 * norm(z + 1)), ["norm", "norm"])
    assert "after the statistics are updated" in caplog.text
    check(lambda norm, x, z: tf.nn.relu(norm(x) + norm(z + 1)), ["add+relu", "norm"])
    check(lambda norm, x, z: tf.nn.relu(norm(x) + tf.sin(z)), "add+relu")


POOLS = [
    lambda v: pool(v, 2, padding="VALID"),
    lambda v: pool(v, 3, padding="VALID"),
    lambda v: pool(v, 2),
    lambda v: pool(v, 3),
    lambda v: pool(pad(v), 3, padding="VALID"),
    lambda v: pool(pad(v, 0, 1, 2, 0), 2, padding="VALID"),
]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["relu", "silu", "linear"])
@pytest.mark.parametrize("case", range(len(POOLS)))
def test_pooling(case, name, training):
    """Few distinct values make ties everywhere, and zeros in the padding win against negatives."""
    wanted = "pool" if name == "linear" else f"{name}+pool"
    settings = dict(training=training, compiles=case % 2 == 1, shape=(2, 7, 8, 20))

    def function(norm, x, z):
        return POOLS[case](A.get(name)(norm(tf.grad_pass_through(tf.round)(x * 2))))

    assert "MaxPool" not in check(function, wanted, **settings)


@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16", "float32"])
def test_pooling_gives_the_bits_of_tensorflows_after_our_norm(dtype):
    """Values tie once they are rounded."""

    def function(between):
        def stem(norm, x, z):
            return pool(pad(between(tf.nn.relu(norm(x / 64 + 1)))), padding="VALID")

        return stem

    graph, found = run(function(tf.identity), True, dtype, False)
    apart, wanted = run(function(tf.abs), True, dtype, False)
    assert fusions(apart) == ["relu"]
    assert fusions(graph) == ["relu+pool"]
    np.testing.assert_array_equal(found[0], wanted[0])
    np.testing.assert_array_equal(found[1] != 0, wanted[1] != 0)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_pooling_of_nan(training, compiles):
    holes = np.where(np.random.default_rng(0).random(SHAPE) < [0.5, 0, 0.05, 0], np.nan, 0)

    def function(norm, x, z):
        return pool(norm(x + holes.astype("float32")))

    found, wanted = (
        run(function, on, training=training, compiles=compiles)[1][0] for on in (True, False)
    )
    np.testing.assert_allclose(found, wanted, 1e-5, 1e-5)


def channels_first_convolution():
    layer = L.Conv2D(4, 1, data_format="channels_first")
    # Without oneDNN a CPU has no such convolution, and only Keras 3 works around that.
    if IS_LEGACY:
        layer.convolution_op = lambda x, kernel: tf.einsum("nihw,io->nohw", x, kernel[0, 0])
    return layer


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "make, shape, axis",
    [
        (lambda: L.Conv2D(4, 3, padding="same"), SHAPE, -1),
        (lambda: L.DepthwiseConv2D(3, padding="same"), SHAPE, -1),
        (lambda: L.Dense(4), (9, 4), -1),
        (lambda: L.Conv1D(4, 1), (3, 5, 4), -1),
        (channels_first_convolution, (3, 4, 5, 6), 1),
    ],
)
def test_bias(make, shape, axis, training, compiles, caplog):
    def gradients(enabled):
        keras.utils.set_random_seed(0)
        layer, norm = make(), L.BatchNormalization(axis, momentum=0.5)
        x = tf.random.stateless_normal(shape, [1, 2])
        norm(layer(x))
        layer.bias.assign([1, -2, 3, 4])

        @tf.function(jit_compile=compiles)
        def step():
            with tf.GradientTape() as tape:
                loss = tf.sin(tf.nn.relu(norm(layer(x), training=training)))
            return loss, tape.gradient(loss, [layer.weights[0], norm.gamma, norm.beta, layer.bias])

        with tf_fused_bn.enable() if enabled else contextlib.nullcontext():
            return tf.nest.flatten([norm.get_weights(), step(), tf.identity(norm.moving_mean)])

    with caplog.at_level(logging.INFO, "tf_fused_bn"):
        found = gradients(True)
    assert "bias + norm + relu" in caplog.text
    if type(make()) is L.Conv2D and axis == -1:
        assert ("convolution + bias" in caplog.text) == (compiles and not training)
    for a, b in zip(found, gradients(False), strict=True):
        assert_close(a, b, 2e-5, 10)
    assert np.any(found[-2])


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("rows", [0, 5])
def test_a_bias_moves_no_mean_of_a_bad_batch(rows, compiles):
    norm, bias = L.BatchNormalization(momentum=0.75), tf.constant([4.0, 8])
    norm.build((None, 2))
    norm.moving_mean.assign([1, 1])
    step = tf.function(lambda x: norm(x + bias, training=True), jit_compile=compiles)
    with tf_fused_bn.enable():
        step(tf.repeat([[np.inf, 1]], rows, 0))
    assert_close(norm.moving_mean, [1, 3 if rows else 1], 1e-6)


def test_a_bias_on_another_axis_stays():
    bias = tf.constant([1.0, 2, 3, 4])
    types = check(lambda norm, x, z: norm(tf.nn.bias_add(x, bias)), "norm", axis=1)
    assert "BiasAdd" in types


@pytest.mark.parametrize("name", ["relu", "relu6", "elu", "linear"])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_frozen_norm_does_not_keep_x(name, adds, has_bias):
    dense = L.Dense(4, use_bias=has_bias, bias_initializer="ones")
    norm = L.BatchNormalization(trainable=False)
    norm(dense(x := tf.random.normal((9, 3))))
    norm.gamma.assign([1, -2, 3, 4])

    def step():
        with tf.GradientTape() as tape:
            tape.watch(side := tf.ones((9, 4)))
            y = norm(dense(x), training=True)
            loss = tf.sin(getattr(tf.nn, name, tf.identity)(y + side if adds else y))
        return tape.gradient(loss, dense.trainable_weights + [side] * adds)

    with tf_fused_bn.enable():
        traced = tf.function(step).get_concrete_function()
    for found, wanted in zip(traced(), step(), strict=True):
        assert_close(found, wanted, 2e-5)
    live = live_ops(traced.graph)
    (forward,) = (op for op in live if op.type == "FusedBatchNormEx")
    assert [op for op in forward.inputs[0].consumers() if op in live] == [forward]
