"""`python -m tf_fused_bn model.keras`."""

import contextlib
import dataclasses
import importlib

import numpy as np
import pytest
import tensorflow as tf
from absl import flags

from tests.models import L, residual_network
from tests.support import ROOT, numbers_after, path_starting_with, run_module, run_python
from tf_fused_bn import __main__, report
from tf_fused_bn._cli import loading
from tf_fused_bn._keras import compute_dtypes, keras
from tf_fused_bn._report import comparison
from tf_fused_bn._report.failure import Failure, gist


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(comparison, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(comparison, "_ROUNDS", 1)


@pytest.mark.slow
def test_model_report(tmp_path):
    (tmp_path / "my_layers.py").write_text(
        "import keras\n"
        "@keras.saving.register_keras_serializable()\n"
        "class Norm(keras.layers.BatchNormalization): pass\n"
    )
    search = path_starting_with(tmp_path)
    run_python(
        """
        import sys, keras, my_layers
        layers = [keras.Input((None, None, 3)), my_layers.Norm(), keras.layers.ReLU()]
        keras.Sequential(layers).save(sys.argv[1])
    """,
        path := tmp_path / "m.keras",
        PYTHONPATH=search,
    )
    arguments = (
        "--steps=2",
        "--import=my_layers",
        "--input_shape=5,4,3",
        "--batch_size=3",
        "--policy=mixed_bfloat16",
    )
    # Without oneDNN, as on AMD's processors, TensorFlow cannot count the CPU's memory.
    printed = run_module(
        "tf_fused_bn", path, *arguments, PYTHONPATH=search, TF_ENABLE_ONEDNN_OPTS="0"
    )
    assert "fused 1 of 1 norms: 1 norm + relu" in printed
    assert len(numbers_after(r"\n(?:stock|enable\(\)|recompute=True)", printed)) == 3
    assert printed.count("outputs agree") == printed.count("statistics agree") == 2
    assert "in mixed_bfloat16, at batch 3" in printed and "\nWhat would help most: " in printed
    assert printed.count("fused 1 of 1") == 1 and "recomputes" in printed
    printed = run_module("tf_fused_bn", path, status=1)
    assert "--import=MODULE" in printed and "Traceback" not in printed


@pytest.mark.parametrize("text", ["6,6,3", "6x6x3", " (6, 6, 3,) ", "[6,6,3]"])
def test_input_shapes(text):
    assert loading.parse_shape(text) == [6, 6, 3]


@pytest.mark.parametrize(
    "shapes, modules, message",
    [
        (["None,6,3"], [], "give sizes without the batch"),
        (["0"], [], "give sizes without the batch"),
        (["6,6,4"], [], "give one that fits it"),
        (["6,6,3"] * 2, [], "one for each of the 1 inputs"),
        ([], ["no_such_module"], "--import is 'no_such_module'"),
    ],
)
def test_model_report_refuses(shapes, modules, message, tmp_path):
    residual_network().save(path := str(tmp_path / "m.keras"))
    with pytest.raises(Failure, match=message):
        parsed = list(map(loading.parse_shape, shapes))
        loading.load(loading.Request(path, 2, parsed, modules))


def test_model_report_on_a_damaged_file(tmp_path):
    residual_network().save(path := tmp_path / "m.keras")
    whole = path.read_bytes()
    for place in np.linspace(60, len(whole) - 2000, 6, dtype=int):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        with contextlib.suppress(Failure):
            assert loading.load(loading.Request(str(path), 2, [], []))[0].layers
    path.write_bytes(whole[:400] + bytes([whole[400] ^ 0xFF]) + whole[401:])
    with pytest.raises(Failure, match="cannot be loaded"):
        loading.load(loading.Request(str(path), 2, [], []))


def test_model_report_on_a_model_of_text(tmp_path):
    words = L.TextVectorization(vocabulary=["text"], output_sequence_length=2)
    layers = [keras.Input((1,), dtype="string"), words, L.Embedding(3, 3), L.BatchNormalization()]
    keras.Sequential(layers).save(path := str(tmp_path / "m.keras"))
    assert report(*loading.load(loading.Request(path, 2, [], [])), steps=1).speedup > 0


def saved(tmp_path, model, name="m.keras", **settings):
    model.save(path := str(tmp_path / name))
    return loading.Request(path, 8, [], settings.pop("modules", []), **settings)


@pytest.mark.parametrize(
    "pack", [lambda a, b: [a], lambda a, b: [a, b], lambda a, b: dict(a=a, b=b)]
)
def test_several_inputs_and_token_ids(pack, tmp_path):
    a, b = keras.Input((5,), name="a", dtype="int32"), keras.Input((1, 4), name="b")
    inputs, x = pack(a, b), L.Embedding(50, 4)(a)
    y = L.ReLU()(L.BatchNormalization()(L.Add()([x, b]) if len(inputs) > 1 else x))
    request = saved(tmp_path, keras.Model(inputs, y))
    ids = tf.nest.flatten(loading.load(request)[1])[0].numpy()
    assert len(np.unique(ids)) > 10 and ids.max() < 50
    assert report(*loading.load(request), steps=1).agrees


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_code_in_a_file_runs_only_if_allowed(name, tmp_path):
    doubled = L.Lambda(lambda x: 2 * x, output_shape=(2,))
    request = saved(tmp_path, keras.Sequential([keras.Input((2,)), doubled]), name)
    with pytest.raises(Failure, match="add --allow_code"):
        loading.load(request)
    model, batch = loading.load(dataclasses.replace(request, allows_code=True, policy="float32"))
    assert np.array_equal(model(batch), 2 * batch)


def test_a_layer_that_is_not_registered(tmp_path, monkeypatch):
    (tmp_path / "unregistered.py").write_text(
        "import tensorflow as tf\nclass Own(tf.keras.layers.ReLU): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    layer = importlib.import_module("unregistered").Own()
    request = saved(tmp_path, keras.Sequential([keras.Input((2,)), layer]), policy="float32")
    with pytest.raises(Failure, match="--import=MODULE"):
        loading.load(request)
    model, _ = loading.load(dataclasses.replace(request, modules=["unregistered"]))
    assert type(model.layers[0]) is type(layer)


def test_a_file_from_tf_keras():
    path = next((ROOT / "tests/stored/0.3-rewritten/tf_keras").glob("nested.keras"))
    with pytest.raises(Failure, match="TF_USE_LEGACY_KERAS=1"):
        loading.load(loading.Request(str(path), 2, [], []))


@pytest.mark.parametrize("compiles", [False, True])
def test_the_file_decides_on_xla_and_the_results_on_the_status(compiles, tmp_path, monkeypatch):
    (model := residual_network()).compile("sgd", "mse", jit_compile=compiles)
    given = {}

    def differing(*_, **options):
        given.update(options)
        return comparison.Figures(agrees=compiles)

    monkeypatch.setattr(__main__, "report", differing)
    flags.FLAGS.mark_as_parsed()
    assert __main__._main(["", saved(tmp_path, model).path]) == (not compiles)
    assert given["jit_compile"] is compiles


def test_the_policy_reaches_every_layer_and_keeps_the_weights(tmp_path):
    inner = keras.Sequential([L.Conv2D(4, 3), L.BatchNormalization()])
    model = keras.Sequential([keras.Input((6, 6, 4)), inner])
    request = saved(tmp_path, model, policy="mixed_float16")
    model, batch = loading.load(request)
    assert model(batch).dtype == "float16" and compute_dtypes(model.layers[0].layers[0]) == {
        "float16"
    }
    stored = keras.models.load_model(request.path).get_weights()
    assert all(map(np.array_equal, model.get_weights(), stored))
    assert keras.mixed_precision.global_policy().name == "float32"


def test_an_error_shows_its_cause():
    with pytest.raises(ValueError) as caught:
        keras.Sequential([L.Lambda(lambda x: int("the cause"))])(np.ones((1, 1)))
    assert "the cause" in gist(caught.value)
