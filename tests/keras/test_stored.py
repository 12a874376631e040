"""Files that each release wrote. Never write them again: add others."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.framework import op_def_registry

import tf_fused_bn
from tests import rewritten_models
from tests.models import traced_fusions
from tests.support import ROOT, assert_close, live_ops
from tf_fused_bn._keras import IS_LEGACY

STORED = ROOT / "tests/stored"
each_release = pytest.mark.parametrize("release", ["0.1", "0.2", "0.3", "0.4"])


@pytest.fixture
def results(release):
    return np.load(STORED / release / "results.npz")


@each_release
def test_saved_model(release, results):
    loaded = tf.saved_model.load(str(STORED / release / "saved_model"))
    assert_close(loaded.serve(tf.constant(results["x"])), results["y"], 1e-5)


@each_release
def test_keras_file_and_checkpoint(release, results):
    model, x = tf.keras.models.load_model(STORED / release / "model.keras"), results["x"]
    assert_close(model(x), results["y"], 1e-5)
    assert_close(tf_fused_bn.unfuse(model)(x), results["y"], 1e-5)
    assert_close(model(x, training=True), results["training_y"], 1e-5)
    model.set_weights([0 * weight for weight in model.get_weights()])
    status = tf.train.Checkpoint(model).read(str(STORED / release / "checkpoint"))
    status.assert_existing_objects_matched()
    assert_close(model(x), results["y"], 1e-5)


@each_release
def test_pickles(release, results):
    folder = STORED / ("0.1-pickles" if release == "0.1" else release)
    model = pickle.loads((folder / "model.pickle").read_bytes())
    assert_close(model(results["x"]), results["y"], 1e-5)
    names = pickle.loads((folder / "names.pickle").read_bytes())
    assert names and names == {name: getattr(tf_fused_bn, name) for name in names}


@each_release
def test_ops_only_gain_attributes_with_defaults(release):
    text = (STORED / release / "ops.pbtxt").read_text()
    for old in text_format.Parse(text, op_def_pb2.OpList()).op:
        new = op_def_registry.get(old.name)
        assert (new.input_arg, new.output_arg) == (old.input_arg, old.output_arg)
        assert all(attribute in new.attr for attribute in old.attr)
        assert all(a in old.attr or a.HasField("default_value") for a in new.attr)


@pytest.mark.parametrize("release", ["0.3", "0.4"])
def test_a_training_step_that_recomputes(release, results):
    """It was traced under enable(recompute=True), with our layers beside stock norms."""
    loaded = tf.saved_model.load(str(STORED / release / "training_step"))
    ours = [op for op in live_ops(loaded.step.graph) if op.type.startswith("FusedBatchNormEx")]
    assert "FusedBatchNormExReplay" in {op.type for op in ours}
    assert not any(op.get_attr("replaces_stock") for op in ours)
    assert_close(loaded.step(tf.constant(results["x"])), results["gradients"], 1e-4)


REWRITTEN = STORED / "0.3-rewritten" / ("tf_keras" if IS_LEGACY else "keras3")


def assert_is_the_stored(model, results):
    weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
    np.testing.assert_array_equal(weights, results["weights"])
    assert_close(model(results["x"]), results["y"], 1e-5)
    before = model.get_weights()
    assert_close(model(results["x"], training=True), results["training_y"], 1e-5)
    model.set_weights(before)


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(REWRITTEN.iterdir()) if path.suffixes in ([".keras"], [".h5"])],
    ids=lambda path: path.name,
)
def test_what_fuse_and_unfuse_saved(path, tmp_path):
    results = np.load(path.with_suffix(".npz"))
    with tf.keras.utils.custom_object_scope(rewritten_models.CUSTOM_OBJECTS):
        model = tf.keras.models.load_model(path)
        model.save(tmp_path / "again.keras")
        assert_is_the_stored(tf.keras.models.load_model(tmp_path / "again.keras"), results)
    plain = tf_fused_bn.unfuse(model)
    for each in (model, plain):
        assert_is_the_stored(each, results)
    assert {layer.name for layer in model.layers} <= {layer.name for layer in plain.layers}
    assert not traced_fusions(plain, results["x"])


@pytest.mark.parametrize("build", rewritten_models.FUSED)
def test_the_weights_that_a_fused_model_saved(build):
    fast = tf_fused_bn.fuse(build())
    fast.load_weights(str(REWRITTEN / f"{build.__name__}.weights.h5"))
    assert_is_the_stored(fast, np.load(REWRITTEN / f"{build.__name__}.npz"))
