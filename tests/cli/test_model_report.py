"""`python -m tf_fused_bn model.keras`."""

import contextlib
import dataclasses
import importlib

import numpy as np
import pytest
import tensorflow as tf

from tests.models import L, residual_network
from tests.support import ROOT, numbers_after, path_starting_with, run_module, run_python
from tf_fused_bn._cli import agreement, comparison, loading, model_report
from tf_fused_bn._cli.comparison import Measured
from tf_fused_bn._cli.variant import LEAN, PLAIN, STOCK, Variant
from tf_fused_bn._keras import compute_dtypes, keras, loop
from tf_fused_bn._trace import builder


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
    with pytest.raises(loading.Failure, match=message):
        parsed = list(map(loading.parse_shape, shapes))
        loading.load(loading.Request(path, 2, 1, parsed, modules))


def test_model_report_on_a_damaged_file(tmp_path):
    residual_network().save(path := tmp_path / "m.keras")
    whole = path.read_bytes()
    for place in np.linspace(60, len(whole) - 2000, 6, dtype=int):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        with contextlib.suppress(loading.Failure):
            assert loading.load(loading.Request(str(path), 2, 1, [], []))[0].layers
    path.write_bytes(whole[:400] + bytes([whole[400] ^ 0xFF]) + whole[401:])
    with pytest.raises(loading.Failure, match="cannot be loaded"):
        loading.load(loading.Request(str(path), 2, 1, [], []))


def test_model_report_on_a_model_of_text(tmp_path):
    words = L.TextVectorization(vocabulary=["text"], output_sequence_length=2)
    layers = [keras.Input((1,), dtype="string"), words, L.Embedding(3, 3), L.BatchNormalization()]
    keras.Sequential(layers).save(path := str(tmp_path / "m.keras"))
    assert Variant(PLAIN, loading.Request(path, 2, 1, [], [])).seconds_per_step(1) > 0


def request_for(tmp_path, *layers, **settings):
    keras.Sequential([keras.Input((6, 6, 4)), *layers]).save(path := str(tmp_path / "m.keras"))
    return loading.Request(path, 8, 1, [], [], **settings)


def block():
    return L.Conv2D(4, 3), L.BatchNormalization(), L.ReLU(), L.Dropout(0.5), L.Conv2D(4, 1)


@pytest.mark.stays_stock
def test_a_model_without_batch_norms_gets_no_ratio(tmp_path, capsys):
    assert model_report.report(request_for(tmp_path, L.Conv2D(4, 1)))
    printed = capsys.readouterr().out
    assert "has no batch norm" in printed and "speed" not in printed


@pytest.mark.parametrize(
    "change, what",
    [
        ({"activation": "leaky_relu", "negative_slope": 0.01}, "outputs"),
        ({"exponential_avg_factor": 0.49}, "statistics"),
    ],
)
def test_a_wrong_result_is_noticed(change, what, tmp_path, monkeypatch):
    request, right = (
        request_for(tmp_path, L.BatchNormalization(momentum=0.5), *block()[2:]),
        builder._arguments,
    )
    yardstick = agreement.Yardstick(Variant(STOCK, request))
    assert all(verdict.agrees for verdict in yardstick.judge(Variant(PLAIN, request).results()))
    monkeypatch.setattr(builder, "_arguments", lambda chain: right(chain) | change)
    verdicts = yardstick.judge(Variant(PLAIN, request).results())
    assert what in [verdict.what for verdict in verdicts if not verdict.agrees]


def test_a_wrong_result_fails_the_report(tmp_path, monkeypatch, capsys):
    right = builder._arguments
    monkeypatch.setattr(builder, "_arguments", lambda chain: right(chain) | {"activation": "elu"})
    monkeypatch.setattr(comparison, "_ROUND_SECONDS", 0)
    assert not model_report.report(request_for(tmp_path, *block()))
    assert "gradients DIFFER" in capsys.readouterr().out


class Given:
    """Stands for stock, whose results move by `noise` when it is nudged."""

    policy = "float32"

    def __init__(self, noise, **gradients):
        self.noise, self.gradients = noise, gradients

    def results(self, nudge=0, seed=0):
        factor = 1 + bool(nudge) * self.noise
        return {"gradients": [(k, np.array(v) * factor) for k, v in self.gradients.items()]}


@pytest.mark.parametrize(
    "stock, ours, wanted",
    [
        (Given(1e-3, w=[9.0] * 99, b=[0.2]), Given(0, w=[9.0] * 99, b=[0.2]), "agree"),
        (Given(1e-3, w=[9.0] * 99, b=[0.2]), Given(0, w=[9.0] * 99, b=[0.0]), "in b, where"),
        (Given(1e-6, w=[9.0], cancelled=[1e-7]), Given(0, w=[9.0], cancelled=[-1e-7]), "agree"),
        (Given(0, w=[9.0]), Given(0, w=[np.nan]), "DIFFER"),
        (Given(1, w=[9.0]), Given(0, w=[8.0]), "rounding alone"),
        (Given(0, w=[0.0]), Given(0, w=[0.0]), "are all 0"),
        (Given(0), Given(0), "there are none"),
    ],
)
def test_each_weight_is_judged_by_itself(stock, ours, wanted):
    (verdict,) = agreement.Yardstick(stock).judge(ours.results())
    assert wanted in str(verdict)


def saved(tmp_path, model, name="m.keras", **settings):
    model.save(path := str(tmp_path / name))
    return loading.Request(path, 8, 1, [], settings.pop("modules", []), **settings)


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
    ours = Variant(PLAIN, request)
    verdicts = agreement.Yardstick(Variant(STOCK, request)).judge(ours.results())
    assert all(" agree " in str(verdict) for verdict in verdicts) and ours.seconds_per_step(1) > 0


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_code_in_a_file_runs_only_if_allowed(name, tmp_path):
    doubled = L.Lambda(lambda x: 2 * x, output_shape=(2,))
    request = saved(tmp_path, keras.Sequential([keras.Input((2,)), doubled]), name)
    with pytest.raises(loading.Failure, match="add --allow_code"):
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
    with pytest.raises(loading.Failure, match="--import=MODULE"):
        loading.load(request)
    model, _ = loading.load(dataclasses.replace(request, modules=["unregistered"]))
    assert type(model.layers[0]) is type(layer)


def test_a_file_from_tf_keras():
    path = next((ROOT / "tests/stored/0.3-rewritten/tf_keras").glob("nested.keras"))
    with pytest.raises(loading.Failure, match="TF_USE_LEGACY_KERAS=1"):
        loading.load(loading.Request(str(path), 2, 1, [], []))


@pytest.mark.stays_stock
@pytest.mark.parametrize("compiles", [False, True])
def test_the_file_decides_on_xla(compiles, tmp_path):
    (model := residual_network()).compile("sgd", "mse", jit_compile=compiles)
    assert Variant(STOCK, saved(tmp_path, model)).compiles == compiles


def test_on_a_gpu_fusing_is_also_timed_without_the_loop(tmp_path, monkeypatch, capsys):
    late = []
    monkeypatch.setattr(model_report, "_has_gpu", lambda: True)
    monkeypatch.setattr(comparison, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(loop, "gpu_of", lambda model: model.weights[0].value.device)
    monkeypatch.setattr(loop.batches, "spare_bytes", lambda device: 0)
    monkeypatch.setattr(loop.logs.LateLogs, "add", lambda *_: late.append(1))
    request = request_for(tmp_path, *block())
    (ours := Variant(PLAIN, request)).seconds_per_step(3)
    ours.in_keras_loop().seconds_per_step(3)
    assert len(late) == 2
    assert model_report.report(request) and "\nfusing alone " in capsys.readouterr().out


def test_the_policy_reaches_every_layer_and_keeps_the_weights(tmp_path):
    request = request_for(tmp_path, keras.Sequential(block()), policy="mixed_float16")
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
    assert "the cause" in loading.gist(caught.value)


def test_noise_is_called_noise():
    results = {
        STOCK: Measured([1, 1.2], 9),
        PLAIN: Measured([0.9, 1.1], 9),
        LEAN: Measured([0.8, 0.9], 5),
    }
    assert ["within noise" in line for line in comparison.table(results)[1:4]] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    "seconds, peaks, policy, wanted",
    [
        (0.1, {LEAN: 5}, "float32", "does not fit"),
        (0.005, {PLAIN: 9, LEAN: 5}, "float32", "a larger batch"),
        (0.1, {PLAIN: 9, LEAN: 5}, "float32", "mixed precision"),
        (0.1, {PLAIN: 10, LEAN: 5}, "mixed_float16", "takes 50%"),
        (0.1, {STOCK: 9, PLAIN: 9, LEAN: 9}, "mixed_float16", "none of our settings"),
    ],
)
def test_the_advice(seconds, peaks, policy, wanted):
    results = {name: Measured([seconds], peak) for name, peak in peaks.items()}
    assert wanted in comparison.advice(results, policy, is_on_gpu=True)
