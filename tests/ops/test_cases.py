"""Faults that users have reported against other batch norms, each in every dtype and layout."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import (
    ACTIVATIONS,
    DTYPES,
    RUNNERS,
    TOLERANCE,
    assert_close,
    check_against_reference,
    random_inputs,
    run_python,
    wide,
    with_gradients,
)
from tf_fused_bn import _installed, fused_batch_norm

X = np.array([1.0, 2, 3, 4])
Y = np.array([-1.341104, -0.447035, 0.447035, 1.341104])
DY = np.array([1.0, 0, 0, 0])
DX = np.array([0.268542, -0.357521, -0.089514, 0.178492])


class Harness:
    """Runs columns of values as the channels of a tensor."""

    def __init__(self, runner, layout, dtype="float32"):
        self.runner, self.layout, self.dtype = runner, layout, dtype
        self.tolerance = max(TOLERANCE[dtype], 1e-6)

    def tensor(self, columns):
        columns = np.asarray(columns, "float64")
        columns = columns[:, None] if columns.ndim == 1 else columns
        return tf.cast(columns if self.layout == "NHWC" else columns.T[None], self.dtype)

    def __call__(self, x, dy=None, side_input=None, offset=0.0, mean=0.0, variance=1.0, **options):
        x = self.tensor(x)
        real = "float64" if self.dtype == "float64" else "float32"
        vectors = {"scale": 1.0, "offset": offset, "mean": mean, "variance": variance}
        inputs = {k: tf.fill(x.shape[1:2], tf.constant(v, real)) for k, v in vectors.items()}
        inputs["x"] = x
        if side_input is not None:
            inputs["side_input"] = self.tensor(side_input)
        run = with_gradients(
            lambda given: fused_batch_norm(**given, data_format=self.layout, **options)
        )
        (y, mean, variance), gradients = RUNNERS[self.runner](run)(
            inputs, tf.ones_like(x) if dy is None else self.tensor(dy)
        )
        found = {"y": y, "mean": mean, "variance": variance}
        found |= {f"d{k}": v for k, v in gradients.items() if v is not None}
        return {
            k: np.squeeze(wide(v)[0].T if v.shape.rank == 3 else wide(v)) for k, v in found.items()
        }


LAYOUTS = ["NHWC", "NCHW"]
SETTINGS = [("eager", layout, dtype) for layout in LAYOUTS for dtype in DTYPES]
SETTINGS += [("graph", "NHWC", "float32"), ("xla", "NHWC", "float16"), ("xla", "NCHW", "float32")]


@pytest.fixture(params=SETTINGS, ids="-".join)
def run(request):
    return Harness(*request.param)


@pytest.fixture(params=[(r, layout) for r in RUNNERS for layout in LAYOUTS], ids="-".join)
def run32(request):
    return Harness(*request.param)


def test_large_mean(run32):
    found = run32(X + 1e6, DY)
    assert_close(found["y"], Y, 1e-6)
    assert_close(found["dx"], DX, 2e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "kind", ["mean 1e6", "outlier first", "outlier last", "outliers", "sorted", "two clusters"]
)
def test_hard_data(kind, layout):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2_000_003, 2))
    if kind == "mean 1e6":
        x += 1e6
    elif kind == "sorted":
        x = np.sort(x, 0) + 1e3
    elif kind == "two clusters":
        x[len(x) // 2 :] += 1e5
    else:
        x[{"outlier first": 0, "outlier last": -1, "outliers": slice(0, None, 4096)}[kind]] = 1e7
    inputs = random_inputs((1, 2)) | {"x": Harness("eager", layout).tensor(x)}
    check_against_reference(inputs, axis=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_whole_float16_range(layout):
    every = np.arange(0x7C00, dtype="uint16").view("float16").astype("float64")
    x = np.stack([every, -every, np.resize([65504, -65504], len(every)), every * 0 + 65504], 1)
    inputs = random_inputs((1, 4)) | {"x": Harness("eager", layout, "float16").tensor(x)}
    check_against_reference(inputs, axis=1)


@pytest.mark.parametrize("spread, size", [(1e15, 1e-9), (1e-15, 1e9)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_wide_range(layout, spread, size):
    found = Harness("eager", layout)(X * spread, DY * size, epsilon=0)
    assert_close(found["dx"], np.array([3, -4, -1, 2]) / 10 / 1.25**0.5 * size / spread, 1e-6)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "mish", "elu"])
def test_extreme_inputs(run, activation):
    v = np.array([-np.inf, -6e4, -200, 200, 6e4, np.inf])
    found = run(v, epsilon=0, is_training=False, activation=activation)
    least = -1 if activation == "elu" else 0
    np.testing.assert_allclose(found["y"], np.where(v > 0, v, least), 2.0**-8, 1e-30)
    np.testing.assert_allclose(found["dx"], v > 0, 1e-6, 1e-30)


def test_constant_channel(run):
    found = run(np.full(1000, 12345.678), offset=0.5)
    assert (found["y"] == 0.5).all() and found["variance"] == 0


@pytest.mark.parametrize("epsilon", [1e-3, 0])
def test_one_sample(run, epsilon):
    found = run([7], offset=0.5, epsilon=epsilon)
    assert (found["y"], found["mean"], found["variance"], found["dx"]) == (0.5, 7, 0, 0)


@pytest.mark.parametrize("bessel, variance", [(True, 5 / 3), (False, 1.25)])
def test_two_variances(run, bessel, variance):
    found = run(X, DY, bessel=bessel, mean=np.nan, variance=np.nan)
    assert_close(found["variance"], np.float64(variance), 1e-6)
    assert_close(found["y"], Y, run.tolerance)
    assert_close(found["dx"], DX, 2 * run.tolerance)


def test_small_epsilon(run):
    assert_close(run([0, 1e-4], epsilon=1e-12)["y"], np.array([-0.9998, 0.9998]), run.tolerance)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_gets_through(run, activation):
    assert np.isnan(run([1, np.nan, 3, 4], activation=activation)["y"]).all()
    one = [False, True, False, False]
    for is_training in (True, False):
        found = run(
            X, side_input=np.where(one, np.nan, 0), activation=activation, is_training=is_training
        )
        assert list(np.isnan(found["y"])) == one


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_one_bad_batch(run, bad):
    found = run(np.stack([[1, 2, bad, 4], X], 1), mean=9.0, variance=8.0, activation="relu")
    assert np.isnan(found["y"][:, 0]).all()
    assert_close(found["y"][:, 1], np.maximum(Y, 0), run.tolerance)
    assert_close(found["mean"], np.array([9, 2.5]), 1e-6)
    assert_close(found["variance"], np.array([8, 5 / 3]), 1e-6)


@pytest.mark.parametrize("is_training", [True, False])
def test_empty_batch(run, is_training):
    empty = np.zeros((0, 3))
    found = run(
        empty, side_input=empty, activation="relu", mean=9.0, variance=8.0, is_training=is_training
    )
    assert found["y"].size == found["dx"].size == 0
    assert [list(found[k]) for k in ("mean", "variance", "dscale", "doffset")] == [
        [v] * 3 for v in (9, 8, 0, 0)
    ]


def test_empty_batch_without_old_statistics_gives_nan():
    y, *running = fused_batch_norm(tf.zeros([0, 4, 4, 3]), None, None)
    assert y.shape == [0, 4, 4, 3] and np.isnan(running).all()


def test_no_channels():
    assert fused_batch_norm(tf.zeros([4, 0]), tf.zeros([0]), None)[0].shape == [4, 0]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("is_training", [True, False])
def test_statistics_have_no_gradient(is_training, runner):
    run = with_gradients(
        lambda given: [sum(fused_batch_norm(**given, is_training=is_training)[1:])]
    )
    assert set(RUNNERS[runner](run)(random_inputs((4, 2)), tf.ones(2))[1].values()) == {None}


def test_frozen_gradient(run):
    found = run(X, variance=4.0, epsilon=0, is_training=False)
    assert (list(found["dx"]), found["dscale"], found["doffset"]) == ([0.5] * 4, 5, 4)


@pytest.mark.parametrize(
    "activation, function",
    [
        ("relu", tf.nn.relu),
        ("relu6", tf.nn.relu6),
        ("leaky_relu", tf.nn.leaky_relu),
        ("hard_silu", lambda v: v * tf.nn.relu6(v + 3) / 6),
    ],
)
def test_slope_at_kinks_is_tensorflows(run, activation, function):
    v = tf.constant([-3.0, 0, 3, 6])
    wanted = with_gradients(lambda v: [function(v)])(v, tf.ones(4))[1]
    assert_close(
        run(v, epsilon=0, is_training=False, activation=activation)["dx"], wanted, run.tolerance
    )


def test_xla_when_imported_after_the_first_op():
    run_python("""
        import tensorflow as tf
        tf.function(lambda v: v + 1, jit_compile=True)(tf.ones(2))
        import tf_fused_bn
        norm = tf.function(lambda x: tf_fused_bn.fused_batch_norm(x, None, None), jit_compile=True)
        assert abs(norm(tf.constant([[1.], [2], [3], [4]]))[0][0, 0] + 1.341104) < 1e-6
    """)


@pytest.mark.parametrize("is_supported", [False, True])
def test_another_tensorflow(is_supported):
    lacking = sorted({*_installed.BUILD_INFO["supported_tensorflows"]} - {*_installed.ADAPTERS})
    version = f"{lacking[0]}.1" if is_supported else "2.99.0"
    printed = run_python(f"""
        import tensorflow as tf
        tf.__version__ = "{version}"
        del tf.keras  # Nothing else may be touched first.
        try:
            import tf_fused_bn
        except ImportError as error:
            print(error)
    """)
    way_out = (
        "rebuild it with `pip install" if is_supported else "supports TensorFlow 2.20, 2.21, 2.22"
    )
    assert f"but {version} is installed" in printed and way_out in printed
