import collections

import numpy as np
import pytest
import tensorflow as tf

import tf_fused_bn
from tests import custom_resnet, families
from tests.models import L, fused_layers
from tests.support import IS_BRIEF, assert_close, fusions
from tf_fused_bn._keras import keras
from tf_fused_bn._trace import patterns

pytestmark = pytest.mark.slow


FEW = ["ResNet50", "MobileNetV3Large", "EfficientNetB0"]


@pytest.mark.parametrize("name", FEW if IS_BRIEF else families.APPLICATIONS)
def test_enable_fuses_the_family_whole(name):
    row = families.survey(families.application, name)
    assert families.is_whole(row), row


def test_the_survey_counts_gates_and_what_else_stays_apart():
    model, step, spec = families.build(families.application, "EfficientNetB0", "float32")
    assert fusions(families.fused(step, spec).graph).count("silu+gate") == 16
    assert families.other_passes(model, spec) >= 9  # Each block that drops paths.


@pytest.mark.parametrize("name", FEW[-1:] if IS_BRIEF else families.APPLICATIONS)
def test_16_bits_fuse_what_float32_does(name):
    """Keras spells some ops differently in them."""
    found = []
    for policy in ("float32", "mixed_float16", "mixed_bfloat16"):
        _, step, spec = families.build(families.application, name, policy)
        found.append(fusions(families.fused(step, spec).graph))
    assert found[0] == found[1] == found[2]


def test_a_resnet_in_custom_layers():
    row = families.survey(lambda _: custom_resnet.build(32), "custom")
    assert families.is_whole(row) and (row["activations"], row["adds"], row["pools"]) == (49, 16, 1)


@pytest.mark.parametrize("name, count", [("MobileNetV3Large", 31), ("EfficientNetB0", 33)])
def test_the_survey_notices_a_missed_activation(name, count, monkeypatch):
    monkeypatch.setattr(patterns, "PATTERNS", ())
    model, _, spec = families.build(families.application, name, "float32")
    assert families.activations_left_apart(model, spec) == (0, count)


@pytest.mark.parametrize(
    "name",
    ["ResNet50", "MobileNetV2"]
    + ["ResNet50V2", "EfficientNetB0", "DenseNet121", "InceptionV3"] * (not IS_BRIEF),
)
def test_fuse_absorbs_every_activation(name):
    """In float64, where no value falls on the other side of a kink."""
    size = 75 if name == "InceptionV3" else 32
    keras.mixed_precision.set_global_policy("float64")
    try:
        models = []
        for _ in range(2):
            keras.utils.set_random_seed(0)
            models.append(
                getattr(keras.applications, name)(
                    weights=None, input_shape=(size, size, 3), include_top=False
                )
            )
    finally:
        keras.mixed_precision.set_global_policy("float32")
    stock, fused = models[0], tf_fused_bn.fuse(models[1])
    assert not [layer.name for layer in fused.layers if isinstance(layer, (L.Activation, L.ReLU))]
    assert [layer.name for layer in fused.layers] == [layer.name for layer in models[1].layers]
    if name == "ResNet50":
        kinds = collections.Counter(
            (layer.activation, isinstance(layer.input, list)) for layer in fused_layers(fused)
        )
        assert kinds == {("relu", False): 33, ("relu", True): 16, (None, False): 4}

    x = np.random.default_rng(0).normal(size=(4, size, size, 3))

    def flat(tensors):
        return np.concatenate([np.ravel(tensor) for tensor in tensors])

    def step(model):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = tf.reduce_mean(tf.sin(y))
        gradients = tape.gradient(loss, model.trainable_weights)
        rate = 1e-3 / np.linalg.norm(flat(gradients))
        for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
            weight.assign_sub(rate * gradient)
        return y, flat(gradients), flat(w for w in model.weights if "moving" in w.name)

    for _ in range(2):
        for found, wanted in zip(step(fused), step(stock), strict=True):
            assert_close(found, wanted, 1e-6)
