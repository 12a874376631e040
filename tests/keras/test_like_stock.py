"""What works with the stock layer works with ours, and under enable(). Runs under each Keras."""

import contextlib
import sys

import numpy as np
import pytest
import tensorflow as tf

import tf_fused_bn
from tests.models import L, batch_for, randomize
from tests.support import assert_close, fusions
from tf_fused_bn import FusedBatchNormalization
from tf_fused_bn._keras import IS_LEGACY, keras
from tf_fused_bn._trace import stock

only_keras_3 = pytest.mark.skipif(IS_LEGACY, reason="tf_keras lacks it")
only_tf_keras = pytest.mark.skipif(not IS_LEGACY, reason="Keras 3 lacks it")
RNG = np.random.default_rng(0)
X = tf.constant(RNG.normal(size=(8, 4)), "float32")


@pytest.fixture(params=["layer", "enable"])
def same(request):
    """Checks that `run(a class of batch norm)` gives what it gives with the stock one."""

    def check(run, tolerance=1e-5):
        wanted = run(L.BatchNormalization)
        if request.param == "layer":
            found = run(FusedBatchNormalization)
        else:
            with tf_fused_bn.enable():
                found = run(L.BatchNormalization)
        for a, b in zip(tf.nest.flatten(found), tf.nest.flatten(wanted), strict=True):
            assert a.dtype == b.dtype
            assert_close(a, b, tolerance)

    return check


@pytest.mark.parametrize("batch", [8, None])
def test_inside_cond_under_xla(same, batch):
    def run(cls):
        norm = cls()
        norm.build(X.shape)

        @tf.function(
            jit_compile=True, input_signature=[tf.TensorSpec([batch, 4]), tf.TensorSpec([], bool)]
        )
        def step(x, p):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.cond(p, lambda: tf.nn.relu(x + norm(x, training=True)), lambda: x)
                loss = tf.sin(y)
            return y, tape.gradient(loss, [x, norm.gamma])

        return step(X, True), step(X, False), norm.get_weights()

    same(run)


@pytest.mark.parametrize("batch", [8, None])
@pytest.mark.parametrize("enabled", [False, True])
def test_a_tensor_as_training_under_xla(enabled, batch):
    stock, norm = (
        L.BatchNormalization(),
        (L.BatchNormalization if enabled else FusedBatchNormalization)(),
    )
    norm.build(X.shape)

    def step(layer, x, training):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.sin(layer(x, training=training))
        return tape.gradient(loss, x)

    specs = tf.TensorSpec([batch, 4]), tf.TensorSpec([], bool)
    compiled = tf.function(lambda *given: step(norm, *given), specs, jit_compile=True)
    for training in (True, False):
        with tf_fused_bn.enable() if enabled else contextlib.nullcontext():
            found = compiled(X, training)
        assert_close(found, step(stock, X, training), 1e-5)


def test_vectorized_map_under_xla(same):
    def run(cls):
        norm = cls()
        norm.build((4, 4))

        @tf.function(jit_compile=True)
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.sin(tf.vectorized_map(lambda v: tf.nn.relu(norm(v)), x))
            return tape.gradient(loss, [x, norm.gamma])

        return step(tf.reshape(X, [2, 4, 4]))

    same(run)


@only_keras_3
@pytest.mark.parametrize(
    "x, settings",
    [
        (tf.constant(RNG.integers(50_000, 500_000, (8, 4)), "int32"), {}),
        (X * 100 + 70_000, {"autocast": False}),
        (tf.cast(X, "float64"), {"autocast": False}),
    ],
)
def test_inputs_that_float16_cannot_hold(same, x, settings):
    def run(cls):
        norm = cls(dtype="mixed_float16", **settings)
        return norm(x, training=True), norm(x), norm.get_weights()

    same(run, 1e-3)


@only_keras_3
def test_sparse_side_input():
    sparse = tf.sparse.from_dense(tf.nn.relu(X))
    s = keras.Input((4,), sparse=True)
    dense = L.Dense(4)
    model = keras.Model(s, L.ReLU()(L.Add()([L.BatchNormalization()(dense(s)), s])))
    wanted = model(sparse, training=True)
    own = keras.Model(s, FusedBatchNormalization(activation="relu")([dense(s), s]))
    assert_close(own(sparse, training=True), wanted, 1e-5)
    with tf_fused_bn.enable():
        assert_close(tf.function(lambda: model(sparse, training=True))(), wanted, 1e-5)


@pytest.mark.parametrize("name", ["momentum", "epsilon"])
def test_a_variable_that_a_callback_assigns(same, name, request):
    if name == "epsilon":
        request.applymarker(pytest.mark.stays_stock)

    def run(cls):
        norm, variable = cls(), tf.Variable(0.9, trainable=False)
        norm.build(X.shape)
        setattr(norm, name, variable)
        step = tf.function(lambda: norm(X, training=True))
        first = step()
        variable.assign(0.25)
        return first, step(), tf.identity(norm.moving_mean), tf.identity(norm.moving_variance)

    same(run)


@only_tf_keras
def test_a_variable_as_an_argument(same):
    def run(cls):
        norm = cls(momentum=tf.Variable(0.5, trainable=False))
        return norm(X, training=True), tf.identity(norm.moving_variance)

    same(run)


@only_tf_keras
@pytest.mark.stays_stock
def test_a_mask_of_weights(same):
    same(lambda cls: cls()(X, training=True, mask=tf.range(8.0) / 4))


@only_keras_3
@pytest.mark.parametrize("enabled", [False, True])
def test_rematerialized_activations(enabled):
    with keras.RematScope(mode="activations"):
        norm = L.BatchNormalization() if enabled else FusedBatchNormalization(activation="relu")
    with tf_fused_bn.enable() if enabled else contextlib.nullcontext():
        found = tf.nn.relu(norm(X, training=True))
    assert_close(found, tf.nn.relu(L.BatchNormalization()(X, training=True)), 1e-5)


@only_tf_keras
def test_weight_names_after_from_config(tmp_path):
    x = keras.Input((4,))
    inner = keras.Model(x, FusedBatchNormalization(name="b")(FusedBatchNormalization(name="a")(x)))
    copy = keras.Model.from_config(inner.get_config())
    assert [w.name for w in copy.weights] == [w.name for w in inner.weights]
    keras.Sequential([keras.Input((4,)), copy]).save(tmp_path / "m.h5")


@pytest.mark.parametrize("suffix", ["keras", "h5"] if IS_LEGACY else ["keras"])
def test_time_distributed_is_stored(suffix, tmp_path):
    x = keras.Input((3, 4))
    model = randomize(keras.Model(x, L.TimeDistributed(FusedBatchNormalization())(x)))
    model.save(tmp_path / f"m.{suffix}")
    loaded, batch = keras.models.load_model(tmp_path / f"m.{suffix}"), batch_for(model)
    assert_close(loaded(batch), model(batch), 1e-5)
    assert isinstance(loaded.layers[1].layer, FusedBatchNormalization)


@pytest.mark.parametrize("enabled", [False, True])
def test_a_long_mask_over_a_large_mean(enabled):
    x = tf.constant(RNG.normal(1e5, 1, (200_000, 2)), "float32")
    keeps = tf.range(len(x)) % 7 > 0
    with tf_fused_bn.enable() if enabled else contextlib.nullcontext():
        found = (L.BatchNormalization if enabled else FusedBatchNormalization)()(
            x, training=True, mask=keeps
        )
    kept = np.asarray(x, "float64")[keeps]
    assert_close(found[keeps], (kept - kept.mean(0)) / np.sqrt(kept.var(0) + 1e-3), 1e-5)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 5, 5), (3, 1, 5)),
        ((1, 5, 1), (3, 5, 5)),
        ((3, 5, 5),) * 2,
        ((1, 5, 5), (0, 5, 5)),
        ((3, 1, 5), (1, 0, 5)),
    ],
)
@pytest.mark.parametrize("way", ["eager", "fuse", "enable", "enable under XLA"])
def test_an_add_that_turns_out_to_broadcast(way, shapes):
    def run(speeds_up):
        a, b = keras.Input((None, None, 4)), keras.Input((None, None, 4))
        y = L.ReLU()(L.Add()([L.BatchNormalization(momentum=0.5)(a), b]))
        model = keras.Model([a, b], y)
        model = tf_fused_bn.fuse(model) if speeds_up and "enable" not in way else model

        def step(*inputs):
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                loss = tf.sin(model(list(inputs), training=True))
            return loss, tape.gradient(loss, [*inputs, *model.trainable_weights])

        if speeds_up and way != "eager":
            with tf_fused_bn.enable() if "enable" in way else contextlib.nullcontext():
                specs = [tf.TensorSpec([None, None, None, 4])] * 2
                step = tf.function(step, jit_compile="XLA" in way).get_concrete_function(*specs)
            assert fusions(step.graph) == ["add+relu"]
        rng = np.random.default_rng(0)
        inputs = [tf.constant(rng.normal(size=(*shape, 4)), "float32") for shape in shapes]
        return tf.nest.flatten([step(*inputs), model.get_weights()])

    for found, wanted in zip(run(True), run(False), strict=True):
        assert_close(found, wanted, 1e-5)


@only_keras_3
@pytest.mark.stays_stock
def test_another_back_end(monkeypatch):
    model = keras.Sequential([keras.Input((4,)), L.BatchNormalization()])
    wanted = model(X)
    stock._warn_once.cache_clear()
    for module in (keras.backend, sys.modules["keras"].backend):
        monkeypatch.setattr(module, "backend", lambda: "jax")
    for act in (lambda: tf_fused_bn.fuse(model), FusedBatchNormalization):
        with pytest.raises(
            RuntimeError, match="back end is 'jax', but tf_fused_bn needs TensorFlow"
        ):
            act()
    with tf_fused_bn.enable(), pytest.warns(UserWarning, match="needs TensorFlow"):
        np.testing.assert_array_equal(model(X), wanted)
