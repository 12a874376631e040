"""Small models, and what must hold for a model from `fuse` or `unfuse`."""

import zipfile

import numpy as np
import tensorflow as tf

import tf_fused_bn
from tests.support import assert_close, fusions
from tf_fused_bn._keras import keras

L = keras.layers


def residual_network(cls=keras.Model):
    """Its first block has a projection, so two batch norms meet in one Add."""
    x = image = keras.Input((6, 6, 3), name="image")
    for block in range(2):
        shortcut = x
        if block == 0:
            shortcut = L.BatchNormalization(name="projection_bn")(
                L.Conv2D(4, 1, name="projection")(x)
            )
        x = L.BatchNormalization(name=f"a{block}_bn", momentum=0.8)(
            L.Conv2D(4, 3, padding="same", name=f"a{block}")(x)
        )
        x = L.Activation("relu", name=f"a{block}_relu")(x)
        x = L.BatchNormalization(
            name=f"b{block}_bn", gamma_regularizer="l2", beta_constraint="non_neg"
        )(L.Conv2D(4, 1, name=f"b{block}")(x))
        x = L.ReLU(name=f"out{block}")(L.Add(name=f"add{block}")([shortcut, x]))
    return cls(
        image, L.Dense(2, name="head")(L.GlobalAveragePooling2D(name="pool")(x)), name="network"
    )


class Block(L.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.norm = L.Dense(4), L.BatchNormalization()
        self.more = [L.BatchNormalization(), L.ReLU()]
        self.by_name = {"last": L.BatchNormalization()}

    def call(self, x):
        x = self.norm(self.dense(x))
        for layer in self.more:
            x = layer(x)
        return self.by_name["last"](x)


def batch_for(model, size=8, seed=0):
    rng = np.random.default_rng(seed)
    batch = [rng.normal(size=(size, *i.shape[1:])).astype("float32") for i in model.inputs]
    return batch[0] if len(batch) == 1 else batch


def randomize(model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if any(part in weight.name for part in ("gamma", "beta", "moving")):
            weight.assign(rng.uniform(0.5, 1.5, weight.shape).astype("float32"))
    return model


def traced_fusions(model, batch):
    function = tf.function(lambda x: model(x, training=True), autograph=False)
    return fusions(function.get_concrete_function(batch).graph)


def trace(model, batch, weights):
    """The results of a training call and an inference call. Puts the weights back."""
    before = [w.numpy() for w in weights]
    trainable = [w for w in weights if any(w is t for t in model.trainable_weights)]
    with tf.GradientTape() as tape:
        outputs = tf.nest.flatten(model(batch, training=True))
        loss = sum(tf.reduce_mean(tf.sin(tf.cast(o, "float32"))) for o in outputs) + sum(
            model.losses
        )
    gradients = tape.gradient(loss, trainable)
    results = [*outputs, loss, *tf.nest.flatten(model(batch)), *(w.numpy() for w in weights)]
    if trainable:
        results.append(tf.concat([tf.reshape(tf.convert_to_tensor(g), [-1]) for g in gradients], 0))
    for weight, value in zip(weights, before, strict=True):
        weight.assign(value)
    return results


def assert_same_behaviour(model, other, batch, tolerance=2e-5):
    assert {id(w) for w in other.weights} == {id(w) for w in model.weights}
    for found, wanted in zip(
        trace(other, batch, model.weights), trace(model, batch, model.weights), strict=True
    ):
        assert_close(found, wanted, tolerance)


def check_fuse(model, batch=None, tmp_path=None, tolerance=2e-5, **arguments):
    """Fuses, unfuses, and if given a folder, stores both. Returns what was fused."""
    batch = batch_for(model) if batch is None else batch
    fast = tf_fused_bn.fuse(randomize(model), **arguments)
    plain = tf_fused_bn.unfuse(fast)
    for other in (fast, plain):
        assert_same_behaviour(model, other, batch, tolerance)
        assert list(map(id, other.layers)) == list(map(id, model.layers))
        assert list(map(id, other.weights)) == list(map(id, model.weights))
    assert type(plain) is type(model) and isinstance(fast, type(model))
    found = traced_fusions(fast, batch)
    assert not traced_fusions(model, batch) and not traced_fusions(plain, batch)
    if not arguments:
        with tf_fused_bn.enable():
            assert found == traced_fusions(model, batch)
    for stored in (fast, plain) if tmp_path else ():
        stored.save(tmp_path / "m.keras")
        assert b"tf_fused_bn" not in zipfile.ZipFile(tmp_path / "m.keras").read("config.json")
        loaded = keras.models.load_model(tmp_path / "m.keras")
        assert type(loaded) is type(model)
        tf.nest.map_structure(
            lambda a, b: assert_close(a, b, tolerance), loaded(batch), model(batch)
        )
    return found
