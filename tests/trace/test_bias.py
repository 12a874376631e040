"""A bias right before a norm in training, which cancels it. Runs under each Keras."""

import numpy as np
import pytest
import tensorflow as tf

from tests.models import L
from tests.support import live_ops, wide
from tests.traced import X, pool
from tf_fused_bn import enable
from tf_fused_bn._ops import operands

TAILS = {
    "relu": tf.nn.relu,
    "pool": lambda v: pool(tf.nn.relu(v)),
    "gate": lambda v: v * tf.sigmoid(tf.reduce_mean(v, (1, 2), keepdims=True)),
}


def block(tail, policy, compiles):
    convolution, norm = L.Conv2D(4, 1, dtype=policy), L.BatchNormalization(dtype=policy)
    norm(convolution(X))

    def step(x):
        with tf.GradientTape() as tape:
            y = TAILS[tail](norm(convolution(x), training=True))
            loss = tf.reduce_mean(tf.sin(tf.cast(y, "float32")))
        return y, tape.gradient(loss, [convolution.bias, norm.beta])

    with enable():
        traced = tf.function(step, jit_compile=compiles).get_concrete_function(X)
    assert sum("bias" in operands.steps(op) for op in live_ops(traced.graph)) == 2
    return convolution, norm, traced


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("policy", ["float32", "float64", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("tail", TAILS)
def test_its_gradient_is_rounding_noise_that_can_be_normalized(tail, policy, compiles):
    _, (dbias, dbeta) = block(tail, policy, compiles)[2](X)
    assert np.isfinite(dbias / tf.norm(dbias)).all()
    most = 1e-14 if policy == "float64" else 1e-5
    assert np.linalg.norm(wide(dbias)) < most * np.linalg.norm(wide(dbeta))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("tail", ["relu", "gate"])
def test_one_that_is_not_finite_shows_in_training(tail, value, compiles):
    convolution, norm, traced = block(tail, "float32", compiles)
    convolution.bias.assign([0, value, 0, 0])
    y, _ = traced(X)
    assert (
        np.isnan(y).all((0, 1, 2)).tolist() == np.isnan(y).any((0, 1, 2)).tolist() == [0, 1, 0, 0]
    )
    assert np.isfinite(norm.moving_mean).all()


def test_an_empty_batch_gives_it_no_gradient():
    convolution, norm = L.Dense(4), L.BatchNormalization()

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def gradient(x):
        with tf.GradientTape() as tape:
            y = norm(convolution(x), training=True)
        return tape.gradient(y, convolution.bias)

    with enable():
        np.testing.assert_array_equal(gradient(tf.zeros((0, 3))), [0] * 4)
