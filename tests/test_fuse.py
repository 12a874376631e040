"""Runs under Keras 3, and again under tf_keras."""

import logging

import numpy as np
import pytest
import tensorflow as tf

from tests.models import (
    Block,
    L,
    assert_same_behaviour,
    batch_for,
    check_fuse,
    fused_layers,
    graph_ops,
    randomize,
    residual_network,
)
from tests.support import ACTIVATIONS, assert_close
from tf_fused_bn import FusedBatchNormalization, fuse, unfuse
from tf_fused_bn._keras import IS_LEGACY, keras

ops = tf.nn if IS_LEGACY else keras.ops


def around(tail, **arguments):
    """A model of a batch norm named "bn", followed by tail(its output, the input)."""
    x = keras.Input((3, 4))
    return keras.Model(x, tail(L.BatchNormalization(name="bn", **arguments)(L.Dense(4)(x)), x))


def pattern(model, name="bn"):
    layer = model.get_layer(name)
    return layer.activation, sum(v.dtype != "bool" for v in tf.nest.flatten(layer.input)) == 2


def test_residual_network(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "tf_fused_bn"):
        fused = check_fuse(residual_network(), tmp_path=tmp_path)
    assert "Fused 5 of 5" in caplog.text and "2 BN + add + relu" in caplog.text
    assert [pattern(fused, f"{n}_bn") for n in ("projection", "a0", "b0")] == [
        (None, False),
        ("relu", False),
        ("relu", True),
    ]
    assert not {"Relu", "AddV2"} & set(graph_ops(fused, batch_for(fused)))


@pytest.mark.parametrize(
    "tail, wanted",
    [
        (lambda y, x: L.Activation("swish")(y), ("silu", False)),
        (lambda y, x: L.ReLU(6.0)(y), ("relu6", False)),
        (lambda y, x: L.ReLU(negative_slope=0.1)(y), ("leaky_relu", False)),
        (lambda y, x: L.LeakyReLU(0.05)(y + x), ("leaky_relu", True)),
        (lambda y, x: L.LeakyReLU()(y), ("leaky_relu", False)),
        (lambda y, x: ops.relu(x + y), ("relu", True)),
        (lambda y, x: ops.relu6(y), ("relu6", False)),
        (lambda y, x: ops.silu(y), ("silu", False)),
        (lambda y, x: ops.leaky_relu(y, 0.4), ("leaky_relu", False)),
        (lambda y, x: keras.activations.relu(y), ("relu", False)),
        (lambda y, x: L.Add()([y, x]), (None, True)),
        # What stays apart.
        (lambda y, x: L.Add()([L.ReLU()(y), x]), ("relu", False)),
        (lambda y, x: [L.ReLU()(y), y], (None, False)),
        (lambda y, x: L.ReLU()(y) * y, (None, False)),
        (lambda y, x: L.ReLU()(s := L.Add()([x, y])) * s, (None, True)),
        (lambda y, x: L.ReLU()(L.Add()([y, x[:, :1]])), (None, False)),
        (lambda y, x: L.ReLU()(L.Add()([y, x, x])), (None, False)),
        (lambda y, x: y + y, (None, False)),
        (lambda y, x: y + 1.0, (None, False)),
        (lambda y, x: L.ReLU(threshold=0.5)(y), (None, False)),
        (lambda y, x: L.ReLU(5.0)(y), (None, False)),
        (lambda y, x: L.ReLU(dtype="float64")(y), (None, False)),
        (lambda y, x: L.ReLU(activity_regularizer="l2")(y), (None, False)),
        (lambda y, x: L.Activation("gelu")(y), (None, False)),
        (lambda y, x: (relu := L.ReLU())(y) * relu(x), (None, False)),
    ],
)
def test_spellings(tail, wanted, tmp_path):
    model = around(tail)
    stores = not IS_LEGACY or not any(
        type(layer).__name__ == "SlicingOpLambda" for layer in model.layers
    )
    assert pattern(check_fuse(model, tmp_path=tmp_path if stores else None)) == wanted


@pytest.mark.skipif(IS_LEGACY, reason="tf_keras lacks them")
@pytest.mark.parametrize("name", ["hard_silu", "hard_swish", "relu6", "leaky_relu", "silu"])
def test_keras_3_activations(name):
    for function in (
        getattr(keras.ops if "hard" in name else keras.activations, name),
        L.Activation(name),
    ):
        assert pattern(check_fuse(around(lambda y, _, f=function: f(y))))[0] == name.replace(
            "swish", "silu"
        )


def test_keep():
    model = around(lambda y, x: L.ReLU()(L.Add(name="sum")([y, x])))
    assert pattern(check_fuse(model, keep=["bn"])) == (None, False)
    assert pattern(check_fuse(model, keep=["sum"])) == (None, True)
    with pytest.raises(ValueError, match=r"keep has \['nope'\]"):
        fuse(model, keep=["nope"])


@pytest.mark.parametrize("second, wanted", [(L.ReLU, "relu"), (L.LeakyReLU, None)])
def test_shared_batch_norm(second, wanted, tmp_path):
    a, b, norm = keras.Input((4,)), keras.Input((4,)), L.BatchNormalization(name="bn")
    model = keras.Model(
        [a, b], {"first": L.ReLU()(norm(a)), "second": second()(L.Add()([norm(b), a]))}
    )
    assert check_fuse(model, tmp_path=tmp_path).get_layer("bn").activation == wanted


def test_sequential_and_nested(tmp_path):
    inner = keras.Sequential(
        [keras.Input((2,)), L.Dense(4), L.BatchNormalization(name="bn"), L.ReLU()], name="inner"
    )
    assert pattern(check_fuse(inner, tmp_path=tmp_path)) == ("relu", False)
    base, x = residual_network(), keras.Input((6, 6, 3))
    model = keras.Model(x, inner(base(x, training=False)) + inner(base(x * 2)))
    assert len(fused_layers(check_fuse(model))) == 6
    check_fuse(
        keras.Sequential([keras.Input((6, 6, 3)), residual_network(), L.Dense(1)]),
        tmp_path=tmp_path,
    )


@pytest.mark.parametrize("add", [False, True])
def test_masks(add):
    ids = keras.Input((5,), dtype="int32")
    x = L.Embedding(4, 3, mask_zero=True)(ids)
    y = L.BatchNormalization(name="bn")(L.Dense(3)(x))
    y = L.GlobalAveragePooling1D()(L.ReLU()(L.Add()([x, y]) if add else y))
    fused = check_fuse(keras.Model(ids, y), np.random.default_rng(0).integers(0, 4, (6, 5)))
    assert pattern(fused) == ("relu", add)


def test_mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = around(lambda y, x: L.ReLU()(L.Add()([y, L.Dense(4)(x)])))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert pattern(check_fuse(model, tolerance=4e-3)) == ("relu", True)


def test_unfreezing_the_original_backbone():
    base, x = residual_network(), keras.Input((6, 6, 3))
    base.trainable = False
    model = keras.Model(x, L.Dense(1)(base(x)))
    fused = check_fuse(model)
    assert len(fused.trainable_weights) == 2
    base.trainable = True
    assert len(fused.trainable_weights) == len(model.trainable_weights) > 2
    assert_same_behaviour(model, fused, batch_for(model))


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


def test_weight_files(tmp_path):
    source, model = randomize(residual_network()), residual_network()
    fused, path, x = fuse(model), str(tmp_path / "stock.weights.h5"), batch_for(model)
    source.save_weights(path)
    with pytest.raises(ValueError):
        fused.load_weights(path)
    model.load_weights(path)
    assert_close(fused(x), source(x), 1e-5)


def test_checkpoints_pass_between_stock_fused_and_loaded_models(tmp_path):
    fuse(residual_network()).save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    source = randomize(residual_network())
    wanted = source.get_weights()
    for model in (
        fuse(residual_network()),
        loaded,
        unfuse(fuse(residual_network())),
        residual_network(),
    ):
        path = tf.train.Checkpoint(source).write(str(tmp_path / "checkpoint"))
        tf.train.Checkpoint(model).read(path).assert_consumed()
        tf.nest.map_structure(np.testing.assert_array_equal, model.get_weights(), wanted)
        source = model


@pytest.mark.parametrize("step", [1, -1])
def test_a_model_built_around_the_fused_graph_has_the_same_order_of_weights(step):
    x = keras.Input((4,))
    branches = [L.BatchNormalization()(L.Dense(4)(v)) for v in (L.Dense(4)(x), x)]
    fused = fuse(keras.Model(x, L.ReLU()(L.Add()(branches[::step]))))
    around = keras.Model(fused.input, fused.output)
    for kind in (L.Dense, L.BatchNormalization):
        found, wanted = ([o.name for o in m.layers if isinstance(o, kind)] for m in (around, fused))
        assert found == wanted


def test_weight_files_where_some_layers_were_fused_by_hand(tmp_path):
    def build():
        return keras.Sequential(
            [keras.Input((4,)), L.BatchNormalization(), L.ReLU(), FusedBatchNormalization()]
        )

    source, fused, path = randomize(build()), fuse(build()), str(tmp_path / "m.weights.h5")
    source.save_weights(path)
    fused.load_weights(path, skip_mismatch=True)
    np.testing.assert_array_equal(fused.get_weights(), source.get_weights())


def test_custom_layers(tmp_path, caplog):
    x = keras.Input((4,))
    model = keras.Model(x, Block()(Block()(x)))
    with (
        caplog.at_level(logging.INFO, "tf_fused_bn"),
        keras.utils.custom_object_scope({"Block": Block}),
    ):
        fused = check_fuse(model, tmp_path=tmp_path)
    assert graph_ops(fused, batch_for(model)).count("FusedBatchNormEx") == 6
    assert "6 lie inside custom layers" in caplog.text and "self.bn([x, shortcut])" in caplog.text


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block, self.body = Block(), keras.Sequential([L.BatchNormalization(), L.ReLU()])

    def call(self, x):
        return self.body(self.block(x))


def test_subclassed_model():
    model, x = Subclassed(), np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
    with pytest.raises(ValueError, match="is not built"):
        fuse(model)
    model(x)
    fused = check_fuse(model, x)
    assert type(fused) is Subclassed and len(fused_layers(fused)) == 4


class Trainer(keras.Model):
    def train_step(self, data):
        return {**super().train_step(data), "marker": 7.0}


class Backbone(Trainer):
    def __init__(self, width=4, **kwargs):
        network = residual_network()
        super().__init__(inputs=network.input, outputs=network.output, **kwargs)
        self.width, self.last_norm = width, network.get_layer("b1_bn")

    def get_config(self):
        return {"width": self.width, "name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


@pytest.mark.parametrize("build", [lambda: residual_network(Trainer), Backbone])
def test_subclasses_of_functional_models(build, tmp_path):
    model = build()
    with keras.utils.custom_object_scope({"Trainer": Trainer, "Backbone": Backbone}):
        fused = check_fuse(model, tmp_path=tmp_path)
    assert type(fused) is type(model) and pattern(fused, "b1_bn") == ("relu", True)
    if build is Backbone:
        assert fused.last_norm is fused.get_layer("b1_bn")
    fused.compile("sgd", "mse")
    assert fused.fit(batch_for(model), np.ones((8, 2)), verbose=0).history["marker"] == [7]


def test_subclasses_of_batch_norm_are_left():
    class Own(L.BatchNormalization):
        pass

    with pytest.warns(UserWarning, match=r"(?s)Nothing was fused.*0 of 1.*Own is a subclass"):
        assert not fused_layers(fuse(keras.Sequential([keras.Input((4,)), Own(), L.ReLU()])))


@pytest.mark.skipif(not IS_LEGACY, reason="Keras 3 has no symbolic losses")
def test_added_losses():
    model = around(lambda y, _: L.ReLU()(y))
    model.add_loss(tf.reduce_mean(model.output**2))
    assert_same_behaviour(model, fuse(model), batch_for(model))


class HandFused(L.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm = FusedBatchNormalization(activation="relu6")

    def call(self, x):
        return self.norm([x * 2, x])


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
    assert "FusedBatchNormEx" not in graph_ops(plain, batch) and plain.output_names == ["out"]
    assert_same_behaviour(model, plain, batch)
