"""Runs under Keras 3, and again under tf_keras."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import ACTIVATIONS, KINKS, RUNNERS, assert_close, wide
from tf_fused_bn import FusedBatchNormalization
from tf_fused_bn._keras import IS_LEGACY, keras

X = tf.constant([[1.0], [2], [3], [4]])
Y = np.array([[-1.341104], [-0.447035], [0.447035], [1.341104]])
HAS_RENORM = hasattr(keras.layers.BatchNormalization(), "renorm")
needs_renorm = pytest.mark.skipif(not HAS_RENORM, reason="this Keras has no renorm")
POLICIES = {
    "float32": 2e-5,
    "float64": 1e-6,
    "mixed_float16": 2e-3,
    "mixed_bfloat16": 2e-2,
    "float16": 2e-3,
    "bfloat16": 2e-2,
}


def random_configuration(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    shape = (6, *rng.integers(2, 6, pick(1, 2, 3, 4)))
    config = {
        "axis": pick(-1, -1, 1),
        "momentum": pick(0.99, 0.5, 0.0),
        "epsilon": pick(1e-3, 0.1),
        "center": pick(True, True, False),
        "scale": pick(True, True, False),
        "trainable": pick(True, True, True, False),
        "dtype": pick("float32", *POLICIES),
        "synchronized": pick(False, False, True),
    }
    extra = pick(None, None, "mask", "renorm", "legacy")
    if extra == "renorm" and HAS_RENORM and not config["synchronized"]:
        config |= {"renorm": True, "renorm_clipping": {"rmax": 2.0, "dmax": 0.5}}
    if extra == "legacy" and IS_LEGACY:
        config |= pick(
            {"virtual_batch_size": 3},
            {"fused": False},
            {"axis": list(range(1, len(shape), 2))},
            {
                "adjustment": lambda shape: (
                    tf.constant(1.5, "float32"),
                    tf.constant(0.5, "float32"),
                ),
                "dtype": "float32",
            },
        )
    mask = (
        tf.constant(rng.random(shape[:-1]) < 0.7)
        if extra == "mask" and config["axis"] == -1
        else None
    )
    return shape, config, mask, pick(*ACTIVATIONS), pick(True, False)


@pytest.mark.parametrize("seed", range(80))
def test_matches_the_stock_layer(seed):
    rng = np.random.default_rng(seed)
    shape, config, mask, activation, add = random_configuration(rng)
    stock, fused = (
        keras.layers.BatchNormalization(**config),
        FusedBatchNormalization(**config, activation=activation),
    )
    x, side, dy = (tf.cast(rng.normal(1, 2, shape), stock.compute_dtype) for _ in range(3))
    stock.build(shape)
    fused.build([shape, shape] if add else shape)
    weights = [rng.uniform(0.5, 2, w.shape).astype(w.dtype) for w in stock.get_weights()]
    stock.set_weights(weights)
    fused.set_weights(weights)
    tolerance = POLICIES[config["dtype"]]

    for training in (True, True, False):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([x, side])
            before = stock(x, training=training, mask=mask) + (side if add else 0)
            wanted = ACTIVATIONS[activation](before)
            found = fused([x, side] if add else x, training=training, mask=mask)
        for kink in KINKS.get(activation, []):
            dy *= tf.cast(abs(before - kink) > 10 * tolerance, dy.dtype)
        assert found.dtype == wanted.dtype
        assert_close(found, wanted, tolerance, name="y")
        ours = tape.gradient(found, [x, *fused.trainable_weights], dy)
        theirs = tape.gradient(wanted, [x, *stock.trainable_weights], dy)
        for a, b in zip(ours + fused.get_weights(), theirs + stock.get_weights(), strict=True):
            assert_close(a, b, tolerance, np.linalg.norm(wide(dy)) if tf.is_tensor(a) else 0)


def test_add_after_activation():
    layer = FusedBatchNormalization(activation="relu", add_after_activation=True)
    assert_close(layer([X, -X], training=True), np.maximum(Y, 0) - X, 1e-6)


def test_is_a_batch_normalization():
    assert isinstance(FusedBatchNormalization(), keras.layers.BatchNormalization)


@pytest.mark.parametrize("bessel, variance", [(None, 1.25), (False, 1.25), (True, 5 / 3)])
def test_momentum_and_bessel(bessel, variance):
    layer = FusedBatchNormalization(momentum=0.9, bessel=bessel)
    assert_close(layer(X, training=True), Y, 1e-6)
    np.testing.assert_allclose(layer.get_weights()[2:], [[0.25], [0.9 + 0.1 * variance]], 1e-6)


def test_frozen_layer_infers():
    layer = FusedBatchNormalization(epsilon=0)
    layer.trainable = False
    np.testing.assert_array_equal(layer(X, training=True), X)
    np.testing.assert_array_equal(layer.get_weights()[2:], [[0], [1]])


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("hidden", [100, np.nan])
def test_mask(hidden, runner):
    layer = FusedBatchNormalization(momentum=0)
    layer.build((5, 1))
    call = RUNNERS[runner](lambda x, mask: layer(x, training=True, mask=mask))
    x = tf.concat([X, [[hidden]]], 0)
    assert_close(call(x, tf.range(5) < 4)[:4], Y, 1e-6)
    call(x, tf.range(5) < 0)
    np.testing.assert_allclose(layer.get_weights()[2:], [[2.5], [1.25]])


def test_mask_with_a_large_mean():
    x = tf.constant([[1.0], [2], [4], [100]])
    found, wanted = (
        FusedBatchNormalization()(v, training=True, mask=tf.range(4) < 3) for v in (x + 1e6, x)
    )
    assert_close(found[:3], wanted[:3], 1e-6)


@pytest.mark.parametrize("masked", [(True, True), (True, False), (False, True)])
def test_output_mask_is_adds(masked):
    ids = [tf.constant([[1, 0, 0]]), tf.constant([[0, 2, 0]])]
    inputs = [
        keras.layers.Embedding(3, 2, mask_zero=m)(i) for i, m in zip(ids, masked, strict=True)
    ]
    found, wanted = (
        getattr(layer(inputs), "_keras_mask", None)
        for layer in (FusedBatchNormalization(), keras.layers.Add())
    )
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("settings", [{}, pytest.param({"renorm": True}, marks=needs_renorm)])
def test_bad_batch_leaves_statistics(settings):
    layer = FusedBatchNormalization(**settings)
    layer.build((2, 2))
    before = np.array(layer.get_weights()[2:])
    layer(tf.constant([[np.inf, 1], [1, 5]]), training=True)
    changed = np.array(layer.get_weights()[2:]) != before
    assert not changed[:, 0].any() and changed[:, 1].all()


def test_training_as_a_tensor():
    layer = FusedBatchNormalization(epsilon=0.001)
    layer.build(X.shape)
    call = tf.function(lambda training: layer(X, training=training))
    assert_close(call(tf.constant(False)), X / 1.001**0.5, 1e-6)
    assert_close(call(tf.constant(True)), Y, 1e-6)


class Residual(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.head = keras.layers.Dense(4), keras.layers.Dense(1)
        self.norm = FusedBatchNormalization(activation="relu", momentum=0.8)

    def call(self, x):
        return self.head(self.norm([self.dense(x), x]))


def functional():
    x = keras.Input((4,))
    y = FusedBatchNormalization(activation="relu", momentum=0.8)([keras.layers.Dense(4)(x), x])
    return keras.Model(x, keras.layers.Dense(1)(y))


def sequential():
    return keras.Sequential(
        [
            keras.layers.Dense(4),
            FusedBatchNormalization(activation="silu", momentum=0.8),
            keras.layers.Dense(1),
        ]
    )


DATA = np.random.default_rng(0).normal(size=(250, 4)).astype("float32")
TARGET = np.maximum(DATA[:, :1], 0) * 2


@pytest.mark.parametrize(
    "build, policy, jit",
    [
        (sequential, "float32", False),
        (functional, "mixed_float16", True),
        (Residual, "mixed_bfloat16", False),
        (Residual, "float32", True),
    ],
)
def test_trains_and_is_stored(build, policy, jit, tmp_path):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    try:
        model, fresh = build(), build()
        model.compile(keras.optimizers.Adam(0.03), "mse", jit_compile=jit)
        losses = model.fit(DATA, TARGET, epochs=15, verbose=0).history["loss"]
        assert model.jit_compile == jit and model.evaluate(DATA, TARGET, verbose=0) < losses[0] / 3
        model.save(tmp_path / "m.keras")
        loaded = keras.models.load_model(tmp_path / "m.keras", {"Residual": Residual})
        fresh(DATA)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    tf.train.Checkpoint(fresh).read(
        tf.train.Checkpoint(model).write(str(tmp_path / "c"))
    ).expect_partial()
    for restored in (loaded, fresh):
        np.testing.assert_array_equal(restored(DATA), model(DATA))


def test_every_argument_is_saved(tmp_path):
    arguments = dict(
        axis=1,
        momentum=0.5,
        epsilon=0.25,
        center=False,
        scale=False,
        beta_initializer="ones",
        gamma_initializer="zeros",
        moving_mean_initializer="ones",
        moving_variance_initializer=keras.initializers.Constant(3.0),
        beta_regularizer="l1",
        gamma_regularizer="l2",
        beta_constraint="non_neg",
        gamma_constraint="max_norm",
        synchronized=True,
        trainable=False,
        dtype="float64",
        name="n",
        activation="leaky_relu",
        negative_slope=0.5,
        add_after_activation=True,
        bessel=True,
        backend="cpu",
    )
    model = keras.Sequential([keras.Input((4, 2)), FusedBatchNormalization(**arguments)])
    model.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    config, default = loaded.layers[0].get_config(), FusedBatchNormalization().get_config()
    assert config == model.layers[0].get_config()
    assert all(config[name] != default[name] for name in arguments)
    with tf.device("CPU"):
        np.testing.assert_array_equal(loaded(DATA.reshape(-1, 4, 2)), model(DATA.reshape(-1, 4, 2)))


def test_cudnn_turns_xla_off():
    assert FusedBatchNormalization().supports_jit
    assert not FusedBatchNormalization(backend="cudnn").supports_jit


@pytest.mark.parametrize(
    "act, message",
    [
        (lambda: FusedBatchNormalization(activation="tanh"), "activation is 'tanh'"),
        (lambda: FusedBatchNormalization(epsilon=-1), "epsilon is -1"),
        (lambda: FusedBatchNormalization(backend="x"), "backend is 'x'"),
        pytest.param(
            lambda: FusedBatchNormalization(renorm=True, bessel=True),
            "bessel is True",
            marks=needs_renorm,
        ),
        (lambda: FusedBatchNormalization()([X, X, X]), "inputs has 3 entries"),
        (
            lambda: FusedBatchNormalization()([keras.Input((3, 2)), keras.Input((1, 2))]),
            r"side_input has shape \(None, 1, 2\)",
        ),
        (lambda: FusedBatchNormalization(axis=2)(X), "axis is 2"),
        (lambda: FusedBatchNormalization()(keras.Input((None,))), "a known size"),
    ],
)
def test_errors(act, message):
    with pytest.raises(ValueError, match=message):
        act()


def test_other_channels_than_it_was_built_for():
    layer = FusedBatchNormalization()
    layer(X)
    for other in (tf.ones([4, 2]), keras.Input((2,))):
        with pytest.raises(ValueError, match=r"shape \(\w+, 2\)"):
            layer(other, training=True)
    np.testing.assert_array_equal(layer.get_weights()[2:], [[0], [1]])
