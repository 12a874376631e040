"""What TensorFlow runs once it has rewritten our graph, in float32, one weight at a time.

oneDNN rewrites only float32 and bfloat16, and a process cannot turn it on or off.
"""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import tf_fused_bn
from tests import families, random_models
from tests.models import L
from tests.support import IS_BRIEF, assert_close, assert_each_close, fusions, run_python, wide
from tf_fused_bn._keras import keras

with_and_without_onednn = pytest.mark.parametrize("onednn", ["1", "0"])


def in_a_process(check, onednn, *arguments):
    code = f"""
        from tests.trace import test_executed as t
        t.tf.config.experimental.enable_tensor_float_32_execution(False)
        t.{check.__name__}(*{arguments!r})
    """
    run_python(code, TF_ENABLE_ONEDNN_OPTS=onednn)


def check_random_models(seeds):
    for seed in seeds:

        def speed_up(model, batch, seed=seed):
            function = tf.function(
                lambda x: random_models.step(model, x), jit_compile=seed % 4 == 0
            )
            with tf_fused_bn.enable(recompute=seed % 3 == 0):
                traced = function.get_concrete_function(batch)
            assert fusions(traced.graph) or seed % 4 == 0
            return model, traced(batch)

        print("seed", seed)
        settings = {"only": "residual", "blocks": 5} if seed % 2 else {}
        random_models.assert_matches_stock(
            seed, speed_up, policy="float32", kind="images", **settings
        )


@with_and_without_onednn
def test_random_models(onednn):
    in_a_process(check_random_models, onednn, list(range(300, 316)))


def shortcuts(norm):
    """MLPerf Tiny's ResNet is built so. `norm(main, shortcut)` ends a block."""
    keras.utils.set_random_seed(0)
    image = x = keras.Input((6, 6, 3))
    for _ in range(3):
        x = norm(L.Conv2D(8, 3, padding="same")(x), L.Conv2D(8, 1)(x))
    return keras.Model(image, x)


def stock_block(main, shortcut):
    return L.ReLU()(L.Add()([shortcut, L.BatchNormalization()(main)]))


def own_block(main, shortcut):
    return tf_fused_bn.FusedBatchNormalization(activation="relu")([main, shortcut])


def check_biased_shortcuts():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(4, 6, 6, 3)), rng.normal(size=(4, 6, 6, 8))

    def changes(block, context, compiles):
        model = shortcuts(block)
        model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=compiles)
        weights = model.weights
        before = [wide(weight) for weight in weights]
        with context():
            model.fit(x, y, verbose=0, shuffle=False)
        return model, [wide(weight) - old for weight, old in zip(weights, before, strict=True)]

    def of_convolutions(model):
        layers = [layer for layer in model.layers if isinstance(layer, L.Conv2D)]
        return [layer.bias for layer in layers if layer.kernel_size == (1, 1)]

    stock, wanted = changes(stock_block, contextlib.nullcontext, False)
    for compiles in (False, True):
        model, found = changes(stock_block, tf_fused_bn.enable, compiles)
        assert_each_close(found, wanted, 2e-4)
        assert compiles or tf_fused_bn._keras.loop.runs_our_op(model)
    own, _ = changes(own_block, contextlib.nullcontext, False)
    for found, right in zip(of_convolutions(own), of_convolutions(stock), strict=True):
        assert_close(found, right, 2e-4)


@with_and_without_onednn
def test_a_biased_shortcut_trains(onednn):
    in_a_process(check_biased_shortcuts, onednn)


def check_published_network(name, compiles):
    """Rounding grows from norm to norm, so each weight may err by twice as much as stock's does.

    Most of that is from the few values that fall on the other side of a kink, which is chance. A
    fault shows with every batch, so each weight is judged by its best.
    """
    side = 139 if name.startswith("Inception") else 96  # Their last norms then have 3 x 3 pixels.
    make = lambda name: families.application(name, side)  # noqa: E731
    exact, exact_step, _ = families.build(make, name, "float64")
    model, step, _ = families.build(make, name, "float32")
    model.set_weights(exact.get_weights())
    for layer in [*exact.layers, *model.layers]:
        layer.rate = 0  # Of Dropout, which draws other numbers in another dtype.
    batches = tf.cast(np.random.default_rng(0).normal(size=(12, 4, side, side, 3)), "float32")
    with tf_fused_bn.enable():
        function = tf.function(step, jit_compile=compiles, autograph=False)
        traced = function.get_concrete_function(batches[0])
    assert fusions(traced.graph)

    def distances(x):
        """From each weight's exact gradient: to 0, to stock's and to ours."""
        wanted = exact_step(tf.cast(x, "float64"))[1]
        return [
            [np.linalg.norm(wide(a) - wide(b)) for a, b in zip(wanted, other, strict=True)]
            for other in ([0 * g for g in wanted], step(x)[1], traced(x)[1])
        ]

    found = []
    for x in batches:
        found.append(distances(x))
        (sizes, errors, _), (_, _, ours) = np.mean(found, 0), np.min(found, 0)
        typical = np.median(errors / np.maximum(sizes, errors))
        allowed = 2 * np.maximum(errors, typical * sizes) + 1e-7 * sizes.max()
        if np.all(ours <= allowed):
            break
    assert np.median(allowed / np.maximum(sizes, allowed)) < 0.25  # Or it would catch little.
    for weight, error, most in zip(model.trainable_weights, ours, allowed, strict=True):
        assert error <= most, weight.name


@pytest.mark.slow
@with_and_without_onednn
@pytest.mark.parametrize("compiles", [False] if IS_BRIEF else [False, True])
@pytest.mark.parametrize("name", ["ResNet50V2"] if IS_BRIEF else families.APPLICATIONS)
def test_published_networks(name, compiles, onednn):
    in_a_process(check_published_network, onednn, name, compiles)
