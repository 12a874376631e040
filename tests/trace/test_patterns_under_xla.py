"""What the pass does only under XLA."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import tf_fused_bn
from tests.models import L
from tests.support import assert_close, fusions, live_ops
from tests.traced import SHAPE, check, pad, pool, run
from tf_fused_bn._keras import IS_LEGACY, keras


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("adds", [False, True])
def test_nan_passes_a_convolution_and_a_frozen_norm_under_xla(policy, adds):
    convolution, norm = L.Conv2D(16, 1, dtype=policy), L.BatchNormalization(dtype=policy)
    x = np.ones((2, 4, 4, 16), convolution.compute_dtype)
    x[0, 0, 0, 0] = np.nan
    names = "relu", "relu6", "leaky_relu", "elu"

    def function(images):
        values = [norm(convolution(x), training=False) for x in images]
        values = [v + x if adds else v for v, x in zip(values, images, strict=True)]
        return [getattr(tf.nn, name)(v) for name, v in zip(names, values, strict=True)]

    images = [tf.constant(x) for _ in names]
    function(images)
    with tf_fused_bn.enable():
        results = tf.function(function, jit_compile=True)(images)
    # Under XLA, TensorFlow 2.20's own relu6 turns NaN into 0 on the CPU.
    alone = tf.function(lambda v: [getattr(tf.nn, name)(v) for name in names], jit_compile=True)
    wanted = [16 * np.isnan(y).sum() for y in alone(images[0])]
    assert [np.isnan(y).sum() for y in results] == wanted and wanted[0] == 16


@pytest.mark.parametrize("is_called", [False, True])
def test_inference_under_xla_is_folded_however_it_is_traced(is_called):
    convolution, norm = L.Conv2D(4, 1), L.BatchNormalization()
    norm(convolution(x := tf.random.normal(SHAPE)))
    norm.gamma.assign([1, -2, 3, 4])

    def infer(x):
        return pool(tf.nn.relu(norm(convolution(x), training=False)))

    traced = tf.function(infer, jit_compile=True)
    with tf_fused_bn.enable():
        (traced if is_called else traced.get_concrete_function)(x)
    assert fusions(traced.get_concrete_function(x).graph) == []
    assert_close(traced(x), infer(x), 2e-5)


@pytest.mark.parametrize(
    "convolve, settings, is_taken",
    [
        (tf.nn.depthwise_conv2d, dict(strides=[1, 2, 2, 1], padding="VALID"), True),
        (tf.nn.conv2d, dict(strides=2, padding="VALID"), True),
        (tf.nn.conv2d, dict(strides=1, padding="VALID", dilations=2), True),
        (tf.nn.conv2d, dict(strides=2, padding="SAME"), False),
    ],
)
@pytest.mark.parametrize("zeros", [(1, 1, 0, 1), (2, 0, 1, 2), (4, 0, 0, 2)])
def test_padding_moves_into_a_convolution_under_xla(zeros, convolve, settings, is_taken):
    def function(norm, x, z):
        kernel = tf.transpose(z[:, :3, :2], [0, 1, 3, 2])
        return convolve(pad(tf.nn.relu6(norm(x)), *zeros), kernel, **settings)

    # Without oneDNN, only XLA has the gradient of a dilated convolution on a CPU.
    types = check(function, "relu6", compiles=True, stock_compiles="dilations" in settings)
    assert types.isdisjoint({"Pad", "Slice"}) == is_taken


@pytest.mark.parametrize("side, paddings", [(8, [2, 2, 2, 2]), (7, [0, 1, 0, 1])])
def test_a_strided_depthwise_convolution_pads_both_sides_alike(side, paddings):
    def function(norm, x, z):
        kernel = tf.transpose(z[:, :3, :1], [0, 1, 3, 2])
        return tf.nn.depthwise_conv2d(pad(norm(x), 0, 1, 0, 1), kernel, [1, 2, 2, 1], "VALID")

    graph, _ = run(function, True, compiles=True, shape=(3, side, side, 4))
    (convolution,) = (op for op in live_ops(graph) if op.type == "DepthwiseConv2dNative")
    assert convolution.get_attr("explicit_paddings")[2:6] == paddings


@pytest.mark.parametrize("scales_loss", [False, True])
def test_small_gradients_are_gathered_and_large_ones_only_if_they_are_kept(scales_loss):
    def train(enabled):
        keras.utils.set_random_seed(0)
        layers = [L.Dense(4), L.BatchNormalization(), L.ReLU(), L.Dense(30)]
        model, optimizer = keras.Sequential([keras.Input((3,)), *layers]), keras.optimizers.SGD(0.1)
        if scales_loss:
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
        model.compile(optimizer, "mse")
        step = tf.function(model.train_step, jit_compile=True)
        batch = tf.random.normal((9, 3)), tf.random.normal((9, 30))
        with tf_fused_bn.enable() if enabled else contextlib.nullcontext():
            step(batch)
        return model.get_weights(), live_ops(step.get_concrete_function(batch).graph)

    weights, ops = train(True)
    (barrier,) = (op for op in ops if op.type == "XlaOptimizationBarrier")
    large = [(4, 30)] * (scales_loss and not IS_LEGACY)
    assert [value.shape for value in barrier.inputs] == [(3, 4), *[(4,)] * 3, *large, (30,)]
    for found, wanted in zip(weights, train(False)[0], strict=True):
        assert_close(found, wanted, 2e-5, 1)


def test_gathering_keeps_the_order_of_updates():
    """The second call reads the statistics and the weights that the first has changed."""

    def train(enabled):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((3,)), L.Dense(4), L.BatchNormalization(momentum=0.5)]
        )
        model.layers[0].bias.assign([1, 2, 3, 4])

        @tf.function(jit_compile=True)
        def step(x):
            for _ in range(2):
                with tf.GradientTape() as tape:
                    loss = [tf.sin(model(x, training=mode)) for mode in (True, False, True)]
                weights = model.trainable_weights
                for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
                    weight.assign_sub(0.01 * gradient)

        with tf_fused_bn.enable() if enabled else contextlib.nullcontext():
            step(x := tf.random.normal((9, 3)))
        return model.get_weights(), live_ops(step.get_concrete_function(x).graph)

    weights, ops = train(True)
    assert sum(op.type == "XlaOptimizationBarrier" for op in ops) == 2
    for found, wanted in zip(weights, train(False)[0], strict=True):
        assert_close(found, wanted, 2e-5, 1)


def test_gathered_gradients_may_follow_from_each_other():
    norm = L.BatchNormalization()
    norm(x := tf.random.normal(SHAPE))

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            inner = tf.sin(x)
            loss = tf.cos(tf.nn.relu(norm(inner, training=True)))
        first, second = tape.gradient(loss, [inner, x])
        return tf.cond(x[0, 0, 0, 0] > 0, lambda: first + second, lambda: first - second)

    with tf_fused_bn.enable():
        traced = tf.function(step, jit_compile=True).get_concrete_function(x)
    assert "XlaOptimizationBarrier" in {op.type for op in live_ops(traced.graph)}
    assert_close(traced(x), step(x), 2e-5)


@pytest.mark.parametrize("compiles", [False, True])
def test_nested_concatenations_are_joined_again_under_xla(compiles, monkeypatch):
    def function(norm, x, z):
        whole = tf.concat([tf.concat([x[..., :1], z[..., :1]], 3), tf.sin(x[..., 2:])], -1)
        return tf.nn.relu(norm(whole)), whole

    monkeypatch.setenv("FUSED_BN_SKIP", "launches")  # Its barrier is not the one in question.
    assert ("XlaOptimizationBarrier" in check(function, "relu", compiles=compiles)) == compiles


@pytest.mark.parametrize("compiles", [False, True])
def test_a_gate_that_is_not_fused_keeps_only_x_under_xla(compiles, monkeypatch):
    def function(norm, x, z):
        y = tf.nn.silu(norm(x))
        return y * tf.sigmoid(tf.reduce_mean(y + z, (1, 2), keepdims=True))

    monkeypatch.setenv("FUSED_BN_SKIP", "gate")
    assert ("FusedBatchNormExReplay" in check(function, "silu", compiles=compiles)) == compiles


def test_second_order_through_joined_concatenations():
    def penalty_gradient():
        @tf.function(jit_compile=True)
        def slope(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                whole = tf.concat([tf.concat([x, x * x], 1), tf.cos(x)], 1)
                y = tf.sin(tf_fused_bn.fused_batch_norm(whole, None, None)[0])
            return tape.gradient(y, x)

        with tf.GradientTape() as outer:
            outer.watch(x := tf.random.stateless_normal((9, 2), [1, 2]))
            penalty = slope(x) ** 2
        return outer.gradient(penalty, x)

    wanted = penalty_gradient()
    with tf_fused_bn.enable():
        assert_close(penalty_gradient(), wanted, 2e-5)
