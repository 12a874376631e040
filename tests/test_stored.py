"""Files that release 0.1 wrote. Never write them again: add others."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.framework import op_def_registry

import tf_fused_bn
from tests.support import ROOT, assert_close

STORED = ROOT / "tests/stored/0.1"
RESULTS = np.load(STORED / "results.npz")


def test_saved_model():
    loaded = tf.saved_model.load(str(STORED / "saved_model"))
    assert_close(loaded.serve(RESULTS["x"]), RESULTS["y"], 1e-5)


def test_keras_file_and_checkpoint():
    model = tf.keras.models.load_model(STORED / "model.keras")
    assert_close(model(RESULTS["x"]), RESULTS["y"], 1e-5)
    assert_close(tf_fused_bn.unfuse(model)(RESULTS["x"]), RESULTS["y"], 1e-5)
    assert_close(model(RESULTS["x"], training=True), RESULTS["training_y"], 1e-5)
    model.set_weights([0 * weight for weight in model.get_weights()])
    tf.train.Checkpoint(model).read(str(STORED / "checkpoint")).assert_existing_objects_matched()
    assert_close(model(RESULTS["x"]), RESULTS["y"], 1e-5)


@pytest.mark.parametrize(
    "old",
    text_format.Parse((STORED / "ops.pbtxt").read_text(), op_def_pb2.OpList()).op,
    ids=lambda op: op.name,
)
def test_ops_only_gain_attributes_with_defaults(old):
    new = op_def_registry.get(old.name)
    assert (new.input_arg, new.output_arg) == (old.input_arg, old.output_arg)
    assert all(attribute in new.attr for attribute in old.attr)
    assert all(
        attribute in old.attr or attribute.HasField("default_value") for attribute in new.attr
    )
