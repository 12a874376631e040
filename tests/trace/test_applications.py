import pytest
import tensorflow as tf

import tf_fused_bn
from tests import custom_resnet, families
from tests.models import traced_fusions
from tests.support import IS_BRIEF, fusions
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


@pytest.mark.parametrize("name", FEW[:1] if IS_BRIEF else FEW)
def test_fuse_fuses_all_that_enable_does(name):
    model, step, spec = families.build(families.application, name, "float32")
    x = tf.zeros([2, *spec.shape[1:]])
    assert traced_fusions(tf_fused_bn.fuse(model), x) == fusions(families.fused(step, spec).graph)
