"""`fuse` and `unfuse`. Runs under each Keras."""

import gc
import logging
import pickle

import numpy as np
import pytest
import tensorflow as tf

from tests.models import (
    Block,
    L,
    assert_same_behaviour,
    batch_for,
    check_fuse,
    randomize,
    residual_network,
    traced_fusions,
)
from tests.rewritten_models import HandFused, sequential
from tests.support import ACTIVATIONS, assert_close, fusions, run_python
from tf_fused_bn import FusedBatchNormalization, disable, enable, fuse, unfuse
from tf_fused_bn._keras import IS_LEGACY, keras

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
WHOLE = ["add+relu", "add+relu", "norm", "relu", "relu"]


def test_residual_network(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "tf_fused_bn"):
        assert check_fuse(residual_network(), tmp_path=tmp_path) == WHOLE
    assert "fused 5 of 5" in caplog.text


@pytest.mark.parametrize(
    "keep, wanted",
    [
        (["a0_bn"], ["add+relu", "add+relu", "norm", "relu"]),
        ("a0_relu", ["add+relu", "add+relu", "norm", "norm", "relu"]),
        (["add1", "out0"], ["add", "norm", "norm", "relu", "relu"]),
        (["network"], []),
    ],
)
def test_keep(keep, wanted):
    assert check_fuse(model := residual_network(), keep=keep) == wanted
    with enable():
        assert traced_fusions(fuse(model, keep), batch_for(model)) == wanted
        assert traced_fusions(model, batch_for(model)) == WHOLE


def test_keeping_a_whole_inner_model():
    inner, image = sequential(), keras.Input((6, 6, 3))
    model = keras.Model(image, inner(residual_network()(image)))
    assert check_fuse(model, keep=[inner.name]) == WHOLE
    with pytest.raises(ValueError, match=r"keep has \['nope'\]"):
        fuse(model, keep=["nope"])


def test_no_other_model_is_affected():
    model, other = residual_network(), residual_network()
    fast = fuse(model)
    both = lambda x, training: [m(x, training=training) for m in (model, fast, other)]  # noqa: E731
    assert traced_fusions(both, batch_for(model)) == WHOLE
    with enable():
        disable()
        assert traced_fusions(fast, batch_for(model)) == WHOLE


def test_the_hooks_go_with_the_last_fused_model():
    gc.collect()
    disable()
    before = L.BatchNormalization.call
    fast = fuse(residual_network())
    assert L.BatchNormalization.call is not before
    del fast
    gc.collect()
    disable()
    assert L.BatchNormalization.call is before


def test_sequential_and_nested(tmp_path):
    assert check_fuse(sequential(), tmp_path=tmp_path) == ["leaky_relu", "relu"]
    image = keras.Input((6, 6, 3))
    outer = keras.Model(image, sequential()(fuse(residual_network())(image)))
    assert traced_fusions(outer, batch := batch_for(outer)) == WHOLE
    assert not traced_fusions(unfuse(outer), batch)
    assert_same_behaviour(outer, unfuse(outer), batch)
    outer.save(tmp_path / "outer.keras")
    assert_close(keras.models.load_model(tmp_path / "outer.keras")(batch), outer(batch), 1e-5)


def test_add_and_pop_leave_the_original_alone():
    model, head, x = randomize(sequential()), L.Dense(2), X[:, :2]
    fast, count = fuse(model), len(model.layers)
    fast.add(head)
    assert_close(fast(x), head(model(x)), 1e-5)
    fast.pop(), fast.pop()
    assert traced_fusions(fast, x) == ["norm", "relu"] and len(model.layers) == count


def test_a_layer_that_is_changed_afterwards():
    model = residual_network()
    fast = fuse(model)
    model.get_layer("a0_relu").activation = keras.activations.elu
    assert "elu" in traced_fusions(fast, batch_for(model))
    assert_same_behaviour(model, fast, batch_for(model))


@pytest.mark.parametrize("build", [residual_network, sequential])
def test_freezing_is_shared(build):
    model = build()
    model.trainable = False
    fast = fuse(model)
    assert not fast.trainable and not fast.trainable_weights
    model.trainable = True
    assert len(fast.trainable_weights) == len(model.trainable_weights) > 2
    fast.trainable = False
    assert not model.trainable


def test_compile_settings_and_optimizer_state_carry_over(tmp_path):
    models = [residual_network(), residual_network()]
    models[1].set_weights(models[0].get_weights())
    x, target = batch_for(models[0]), np.ones((8, 2), "float32")
    for model in models:
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), {"head": "mse"}, metrics=["mae"])
        model.train_on_batch(x, target)
    models[1] = fuse(models[1])
    models[1].save(tmp_path / "m.keras")
    models.append(keras.models.load_model(tmp_path / "m.keras"))
    histories = [
        model.fit(x, target, epochs=2, shuffle=False, verbose=0).history for model in models
    ]
    for model, history in zip(models[1:], histories[1:], strict=True):
        assert_close(history["mae"], histories[0]["mae"], 1e-5)
        for found, wanted in zip(model.get_weights(), models[0].get_weights(), strict=True):
            assert_close(found, wanted, 1e-4, 0.1)


def test_files_pass_between_the_two(tmp_path):
    source, path = fuse(randomize(residual_network())), str(tmp_path / "m.weights.h5")
    wanted = source.get_weights()
    for target in (residual_network(), fuse(residual_network())):
        source.save_weights(path)
        target.load_weights(path)
        tf.nest.map_structure(np.testing.assert_array_equal, target.get_weights(), wanted)
        target.set_weights([0 * weight for weight in wanted])
        stored = tf.train.Checkpoint(source).write(str(tmp_path / "checkpoint"))
        tf.train.Checkpoint(target).read(stored).assert_consumed()
        tf.nest.map_structure(np.testing.assert_array_equal, target.get_weights(), wanted)
        source = target
    for copy in (pickle.loads(pickle.dumps(source)), keras.models.clone_model(source)):
        assert [w.shape for w in copy.weights] == [w.shape for w in wanted]


def test_custom_layers(tmp_path):
    x = keras.Input((4,))
    with keras.utils.custom_object_scope({"Block": Block}):
        assert check_fuse(keras.Model(x, Block()(x)), tmp_path=tmp_path) == ["norm", "norm", "relu"]


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block = Block()
        self.traced = tf.function(lambda x, training: self.block(x, training=training))

    def call(self, x, training=False):
        return self.traced(x, training)


def test_a_subclass_that_shares_a_traced_function():
    model = Subclassed()
    with pytest.raises(ValueError, match="is not built"):
        fuse(model)
    model(X)
    fast = fuse(model)
    assert traced_fusions(fast, X) == ["norm", "norm", "relu"] and not traced_fusions(model, X)


class OwnSubclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm = FusedBatchNormalization(activation="relu")

    def call(self, x):
        return self.norm([x, x])


def own_functional():
    x = keras.Input((4,))
    return keras.Model(x, FusedBatchNormalization(activation="relu")([L.Dense(4)(x), x]))


@pytest.mark.parametrize("build", [own_functional, OwnSubclassed])
@pytest.mark.parametrize("rewrite", [fuse, unfuse])
def test_a_copy_exports_before_it_is_called(rewrite, build, tmp_path):
    wanted = (model := build())(X)
    copy = rewrite(model)
    (copy.save if IS_LEGACY else copy.export)(str(tmp_path))
    (found,) = tf.saved_model.load(tmp_path).signatures["serving_default"](tf.constant(X)).values()
    assert_close(found, wanted, 1e-5)


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = sequential()

    def train_step(self, x):
        return {"score": tf.reduce_mean(self.generator(x, training=True))}


def test_a_model_with_no_call():
    model, x = Gan(), tf.constant(X[:, :2])
    step = tf.function(fuse(model).train_step).get_concrete_function(x)
    assert fusions(step.graph) == ["leaky_relu", "relu"]
    assert_close(step(x)["score"], model.train_step(x)["score"], 1e-5)


@keras.utils.register_keras_serializable("tests")
class Trainer(keras.Model):
    def train_step(self, data):
        return {**super().train_step(data), "marker": 7.0}


def test_a_subclass_of_a_functional_model(tmp_path):
    model = residual_network(Trainer)
    assert check_fuse(model, tmp_path=tmp_path) == WHOLE
    (fast := fuse(model)).compile("sgd", "mse")
    assert fast.fit(batch_for(model), np.ones((8, 2)), verbose=0).history["marker"] == [7]


@pytest.mark.skipif(not IS_LEGACY, reason="only tf_keras runs with eager execution off")
def test_the_statistics_move_once_with_eager_execution_off():
    run_python("""
        import numpy as np, tensorflow as tf, tf_fused_bn
        tf.compat.v1.disable_eager_execution()
        image, norm = tf.keras.Input((3,)), tf.keras.layers.BatchNormalization(momentum=0.5)
        model = tf_fused_bn.fuse(tf.keras.Model(image, tf.keras.layers.ReLU()(norm(image))))
        x = np.arange(24, dtype="float32").reshape(8, 3)
        model.compile(tf.keras.optimizers.legacy.SGD(0.0), "mse")
        model.fit(x, x, batch_size=8, verbose=0)
        np.testing.assert_allclose(tf.keras.backend.get_value(norm.moving_mean), x.mean(0) / 2, 1e-5)
    """)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_unfuse_of_layers_written_as_fused(activation):
    x = keras.Input((4,))
    y = keras.Sequential(
        [keras.Input((4,)), FusedBatchNormalization(activation=activation), L.Dense(4)]
    )(HandFused()(x))
    model = randomize(
        keras.Model(
            x,
            FusedBatchNormalization(
                activation=activation,
                negative_slope=0.1,
                add_after_activation=activation in ("silu", "mish"),
                name="out",
            )([y, x]),
        )
    )
    plain, batch = unfuse(model), batch_for(model)
    assert not traced_fusions(plain, batch) and plain.output_names == ["out"]
    assert_same_behaviour(model, plain, batch)


def test_unfuse_keeps_an_activity_regularizer_last():
    norm = FusedBatchNormalization(activation="relu", activity_regularizer="l2")
    model = randomize(keras.Sequential([keras.Input((4,)), norm]))
    assert_same_behaviour(model, unfuse(model), X)


class Indirect(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm = FusedBatchNormalization()
        self.apply_norm = lambda x: self.norm(x)

    def call(self, x):
        return self.apply_norm(x)


def test_unfuse_warns_of_a_layer_behind_a_lambda():
    (model := Indirect())(X)
    with pytest.warns(UserWarning, match="holds a function, such as a lambda"):
        unfuse(model)
