"""GroupNormalization under enable(), against stock. Runs under each Keras."""

import contextlib
import logging

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tf_fused_bn
from tests import random_models
from tests.models import L
from tests.support import (
    DTYPES,
    RUNNERS,
    TOLERANCE,
    assert_close,
    assert_each_close,
    fusions,
    live_ops,
    nodes,
    run_python,
)
from tf_fused_bn import enable
from tf_fused_bn._keras import IS_LEGACY, keras
from tf_fused_bn._ops import groups, operands, private
from tf_fused_bn._ops.target import Target

each_runner = pytest.mark.parametrize("runner", RUNNERS)
with_and_without_xla = pytest.mark.parametrize("compiles", [False, True])
SHAPE = (3, 5, 4, 6)


@pytest.fixture(autouse=True)
def at_any_size(request, monkeypatch):
    if request.node.originalname != "test_stock_keeps_what_it_does_faster":
        monkeypatch.setattr(groups, "is_faster", lambda *_: True)


def random(*shape, dtype="float32", seed=0):
    return tf.cast(np.random.default_rng([seed, *shape]).normal(0.5, 2, shape), dtype)


def built(shape=SHAPE, count=2, **settings):
    """Some scales are negative, and one is 0."""
    norm = L.GroupNormalization(count, name="gn", **settings)
    norm.build(tf.TensorShape(shape))
    for weight, values in zip(norm.weights, ([1.5, -2, 0, 3], [0.5, 1, -1]), strict=False):
        weight.assign(np.resize(values, weight.shape))
    return norm


def differentiated(function, norm):
    def step(*values):
        with tf.GradientTape() as tape:
            tape.watch(values)
            y = function(norm, *values)
            loss = tf.sin(tf.cast(y, "float64") + 0.5)
        return y, tape.gradient(loss, [*values, *norm.weights], unconnected_gradients="zero")

    return step


def compare(function, values, wanted, norm=None, specs=None, recompute=False, **options):
    """`function(norm, *values)` and its gradients. Returns the graph."""
    step = differentiated(function, norm or built(values[0].shape))
    with enable(recompute=recompute):
        traced = tf.function(step, autograph=False, **options)
        traced = traced.get_concrete_function(*(specs or values))
    assert fusions(traced.graph) == wanted
    (y, gradients), (stock_y, stock_gradients) = traced(*values), step(*values)
    assert_close(y, stock_y, 1e-5)
    assert_each_close(gradients, stock_gradients, 5e-5)
    return traced.graph


@each_runner
@pytest.mark.parametrize(
    "shape, count, settings",
    [
        (SHAPE, 1, {}),
        (SHAPE, 3, {"scale": False}),
        (SHAPE, -1, {"center": False}),
        ((3, 6, 5, 4), 2, {"axis": 1, "epsilon": 1e-5}),
        ((3, 5, 6, 4), 3, {"axis": -2, "scale": False, "center": False}),
        ((5, 12), 2, {}),
        ((2, 7, 6), 3, {"axis": 2}),
        ((2, 4, 3, 2, 3), -1, {"axis": 1}),
    ],
)
def test_any_groups_rank_and_axis(shape, count, settings, runner):
    step, x = differentiated(lambda n, x: n(x), built(shape, count, **settings)), random(*shape)
    with enable():
        y, gradients = RUNNERS[runner](step)(x)
    stock_y, stock_gradients = step(x)
    assert_close(y, stock_y, 1e-5)
    assert_each_close(gradients, stock_gradients, 5e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_rounds_once(dtype):
    x, policy = random(*SHAPE, dtype=dtype), dtype if dtype[-2:] != "16" else f"mixed_{dtype}"
    with enable():
        y = built(dtype=policy)(x)
    assert y.dtype == dtype
    assert_close(y, built(dtype="float64")(tf.cast(x, "float64")), TOLERANCE[dtype])


@pytest.mark.parametrize("given, own", [("float16", "float32"), ("float32", "mixed_bfloat16")])
def test_an_input_of_another_dtype(given, own):
    norm, x = built(dtype=own), random(*SHAPE, dtype=given)
    with enable():
        y = norm(x)
    assert y.dtype == norm(x).dtype
    assert_close(y, norm(x), 0.02)


def embedded(norm, x, bias, time):
    return tf.nn.silu(norm(tf.nn.bias_add(x, bias) + time[:, None, None, :]))


@with_and_without_xla
@pytest.mark.parametrize(
    "function, others, wanted",
    [
        (lambda n, x: tf.nn.leaky_relu(n(x), 0.01), [], "groups+leaky_relu"),
        (lambda n, x, z: tf.nn.relu(n(x) + z), [SHAPE], "groups+add+relu"),
        (lambda n, x, z: tf.nn.elu(n(x)) + z, [SHAPE], "groups+elu+add"),
        (lambda n, x, b: n(x + b), [(6,)], "shift+groups"),
        (lambda n, x, t, b: n(b + (t + x)), [(3, 1, 1, 6), (1, 1, 6)], "shift+groups"),
        (embedded, [(6,), (3, 6)], "shift+groups+silu"),
        (lambda n, x, t: n(x + t), [(3, 5, 1, 6)], "groups"),
        (lambda n, x, t: n(y := x + t) * y, [(3, 1, 1, 6)], "groups"),
        (
            lambda n, x: tf.nn.max_pool2d(tf.nn.relu(n(tf.nn.elu(x))), 2, 2, "SAME"),
            [],
            "groups+relu",
        ),
    ],
)
def test_neighbours(function, others, wanted, compiles):
    values = [random(*shape, seed=seed) for seed, shape in enumerate([SHAPE, *others])]
    compare(function, values, [wanted], jit_compile=compiles)


@with_and_without_xla
@pytest.mark.parametrize("images, times, sides", [(3, 3, 3), (1, 3, 1), (3, 1, 3), (1, 1, 3)])
def test_batches_of_unknown_size_may_broadcast(images, times, sides, compiles):
    values = random(images, 5, 4, 6), random(6), random(times, 6), random(sides, 5, 4, 6, seed=1)
    specs = [tf.TensorSpec([None, *v.shape[1:]] if v.ndim > 1 else v.shape) for v in values]

    def function(norm, x, bias, time, side):
        return embedded(norm, x, bias, time) + side

    compare(function, values, ["shift+groups+silu+add"], specs=specs, jit_compile=compiles)


def test_a_batch_whose_size_depends_on_values():
    def function(norm, x, bias, time):
        kept = tf.where(time[:, 0] > tf.reduce_min(time[:, 0]))[:, 0]
        return embedded(norm, tf.gather(x, kept), bias, tf.gather(time, kept))

    def dense(norm, *values):
        return function(norm, *(value * 1 for value in values))

    values = random(*SHAPE), random(6), random(3, 6)
    compare(dense, values, ["shift+groups+silu"], jit_compile=True)


@with_and_without_xla
@pytest.mark.parametrize("shape", [(0, 5, 4, 6), (2, 0, 4, 6)])
def test_empty_batches(shape, compiles):
    step = tf.function(differentiated(embedded, built()), jit_compile=compiles)
    with enable():
        y, (dx, *others) = step(tf.ones(shape), tf.ones(6), tf.ones([shape[0], 6]))
    assert y.shape == dx.shape == shape and not any(np.any(gradient) for gradient in others)


def test_nan_stays_in_its_group():
    x = random(*SHAPE).numpy()
    x[1, 2, 3, 4] = np.nan
    with enable():
        y = built()(tf.constant(x))
    assert (
        np.array_equal(np.isnan(y), np.isnan(built()(tf.constant(x)))) and np.isnan(y).sum() == 60
    )


@pytest.mark.parametrize("count, axis", [(2, -1), (6, -1), (1, 1)])
def test_a_mean_of_a_million_deviations(count, axis):
    x, dy = random(2, 6, 40, 6) + 2e6, random(2, 6, 40, 6, seed=1)

    def results(norm, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = norm(x)
        return y, *tape.gradient(y, [x, norm.gamma], tf.cast(dy, y.dtype))

    with enable():
        found = results(built(x.shape, count, axis=axis), x)
    exact = built(x.shape, count, axis=axis, dtype="float64")
    for a, b in zip(found, results(exact, tf.cast(x, "float64") - 2e6), strict=True):
        assert_close(a, b, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_a_bias_that_cancels_has_a_gradient_of_noise(dtype):
    """An optimizer that divides it by its norm would turn exact zeros into NaN."""
    real = "float64" if dtype == "float64" else "float32"
    norm = L.GroupNormalization(-1, dtype=dtype if dtype == real else f"mixed_{dtype}")
    x, bias = random(2, 4, 4, 6, dtype=dtype), random(6, dtype=real)
    norm(x)
    step = differentiated(lambda n, x, b: n(x + tf.cast(b, dtype)), norm)
    with enable():
        traced = tf.function(step).get_concrete_function(x, bias)
    assert fusions(traced.graph) == ["shift+groups"]
    assert 0 < np.linalg.norm(traced(x, bias)[1][1]) < 1e-4


def blocks(norm, x, bias, time):
    for _ in range(3):
        y = tf.nn.conv2d(embedded(norm, x, bias, time), random(3, 3, 6, 6) / 9, 1, "SAME")
        x = tf.nn.relu(norm(y) + x)
    return x


@with_and_without_xla
def test_recomputation(compiles):
    values, wanted = (random(*SHAPE), random(6), random(3, 6)), ["groups+add+relu"] * 3
    wanted += ["shift+groups+silu"] * 3
    graph = compare(blocks, values, wanted, recompute=True, jit_compile=compiles)
    assert sum("replay" in operands.steps(op) for op in live_ops(graph)) >= 3


@pytest.mark.parametrize("seed", range(400, 412))
def test_random_models(seed):
    def speed_up(model, batch):
        function = tf.function(lambda x: random_models.step(model, x), jit_compile=seed % 4 == 0)
        spec = tf.TensorSpec([None if seed % 2 else len(batch), *batch.shape[1:]], batch.dtype)
        with enable(recompute=seed % 3 == 0):
            traced = function.get_concrete_function(spec)
        has_any = any(isinstance(one, L.GroupNormalization) for one in model._flatten_layers())
        assert any("groups" in kind for kind in fusions(traced.graph)) == has_any
        return model, traced(batch)

    policy = "float32" if IS_LEGACY else None  # In 16 bits, its own layer is too rough.
    random_models.assert_matches_stock(
        seed, speed_up, blocks=3, kind="images", has_groups=True, policy=policy
    )


def test_the_same_bits_with_any_number_of_threads():
    """Two threads share out the three samples, and five share each of them."""
    printed = run_python("""
        import hashlib
        from benchbn import memory, problems, timing

        timing.copies_to_defeat_cache = lambda _: 1
        for threads in (1, 2, 5):
            problem = problems.parse("mb3ic64ih80,groups8,silu")
            (step,) = timing.filled_steps(memory.Device("cpu", threads), problem)
            step.forward(), step.backward()
            results = [step.buffers[name].array for name in ("y", "dx", "dscale", "dshift")]
            print(hashlib.sha256(b"".join(values.tobytes() for values in results)).hexdigest())
    """)
    assert len(printed.split()) == 3 and len(set(printed.split())) == 1


def exact_norm(x, scale, offset):
    grouped = tf.reshape(x, [3, -1, 2, 3])
    centered = grouped - tf.reduce_mean(grouped, (1, 3), keepdims=True)
    unit = centered / tf.sqrt(tf.reduce_mean(centered**2, (1, 3), keepdims=True) + 1e-3)
    return tf.reshape(unit, x.shape) * scale + offset


def gradient_of(function):
    def outer(*values):
        with tf.GradientTape() as tape:
            tape.watch(values)
            total = sum(tf.reduce_sum(tf.sin(v)) for v in tf.nest.flatten(function(*values)))
        return tape.gradient(total, values)

    return outer


def forward_mode(function):
    def outer(*values):
        with tf.autodiff.ForwardAccumulator(values, values) as accumulator:
            y = function(*values)
        return [accumulator.jvp(y)]

    return outer


def jacobian(function):
    def outer(*values):
        with tf.GradientTape() as tape:
            tape.watch(values)
            y = function(*values)[:, 0, 0]
        return tape.jacobian(y, values)

    return outer


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f: gradient_of(gradient_of(f)),
        lambda f: gradient_of(gradient_of(gradient_of(f))),
        lambda f: gradient_of(tf.function(gradient_of(f))),
        forward_mode,
        jacobian,
    ],
    ids=["second", "third", "through_a_fused_gradient", "forward", "jacobian"],
)
def test_other_ways_to_differentiate(differentiate):
    shapes = (3, 2, 2, 6), (3, 1, 1, 6), (6,), (6,)
    values = [random(*s, dtype="float64", seed=i) / 4 for i, s in enumerate(shapes)]

    def block(norm):
        def function(x, time, scale, offset):
            y = tf.nn.relu(norm(x + time, scale, offset) + x)
            return tf.nn.conv2d(y, tf.ones([1, 1, 6, 2], "float64") * scale[0], 1, "SAME")

        return differentiate(function)

    with enable(recompute=True):
        found = tf.function(block(lambda *given: groups.normalize(*given, -1, 2, 1e-3)))(*values)
    assert_each_close(found, block(exact_norm)(*values), 1e-9)


def small_model():
    keras.utils.set_random_seed(0)
    image, time = keras.Input((6, 6, 3)), keras.Input((2,))
    x = L.Add()([L.Conv2D(8, 3)(image), L.Reshape((1, 1, 8))(L.Dense(8)(time))])
    x = L.Conv2D(4, 1)(L.Activation("swish")(L.GroupNormalization(2)(x)))
    return keras.Model([image, time], L.LeakyReLU(0.1)(L.GroupNormalization(2)(x)))


@with_and_without_xla
def test_fit_gives_stocks_weights(compiles, caplog):
    changes = []
    for context in (contextlib.nullcontext, enable):
        (model := small_model()).compile(keras.optimizers.SGD(0.5), "mse", jit_compile=compiles)
        before = model.get_weights()
        with context(), caplog.at_level(logging.INFO, "tf_fused_bn"):
            x = random(10, 6, 6, 3).numpy(), random(10, 2).numpy()
            model.fit(x, random(10, 4, 4, 4).numpy(), 4, shuffle=False, verbose=0)
        changes.append([a - b for a, b in zip(model.get_weights(), before, strict=True)])
    assert_each_close(changes[1], changes[0], 1e-4)
    assert (
        "fused 2 of 2 norms" in caplog.text
        and "bias + embedding + group norm + silu" in caplog.text
    )


@pytest.mark.parametrize("trains", [False, True])
def test_exports_hold_stock_ops(trains, tmp_path):
    model, x = small_model(), [random(2, 6, 6, 3), random(2, 2)]

    def function(image, time):
        with tf.GradientTape() as tape:
            y = model([image, time])
        return tape.gradient(y, model.trainable_weights) if trains else [y]

    module = tf.Module()
    module.weights = [getattr(weight, "value", weight) for weight in model.weights if not IS_LEGACY]
    module.model = model if IS_LEGACY else None
    module.run = tf.function(function, [tf.TensorSpec([None, *v.shape[1:]]) for v in x])
    with enable(recompute=True):
        assert len(fusions(module.run.get_concrete_function().graph)) == 2
        tf.saved_model.save(module, str(tmp_path))
    saved = saved_model_pb2.SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    assert not [node for node in nodes(saved.meta_graphs[0].graph_def) if "Fused" in node.op]
    loaded = tf.saved_model.load(str(tmp_path))
    assert_each_close(loaded.run(*x), function(*x), 1e-4)


def test_litert_needs_no_flex():
    from ai_edge_litert.interpreter import Interpreter

    model = keras.Sequential([keras.Input((3, 4, 2, 6)), L.GroupNormalization(2), L.ReLU()])
    with enable():
        runner = Interpreter(
            model_content=tf.lite.TFLiteConverter.from_keras_model(model).convert()
        )
    runner.allocate_tensors()
    runner.set_tensor(runner.get_input_details()[0]["index"], x := random(1, 3, 4, 2, 6))
    runner.invoke()
    assert_close(runner.get_tensor(runner.get_output_details()[0]["index"]), model(x), 1e-5)


def test_fuse_and_keep():
    model, x = small_model(), [random(2, 6, 6, 3), random(2, 2)]
    kept = [layer.name for layer in model.layers if isinstance(layer, L.GroupNormalization)][:1]
    traced = tf.function(tf_fused_bn.fuse(model, keep=kept)).get_concrete_function(x)
    assert fusions(traced.graph) == ["shift+groups+leaky_relu"]
    assert_close(traced(x), model(x), 1e-5)


class OwnStatistics(L.GroupNormalization):
    def _reshape_into_groups(self, inputs):
        return super()._reshape_into_groups(inputs) ** 2


@pytest.mark.stays_stock
@pytest.mark.parametrize("case", ["helper", "padded", *["mask"] * IS_LEGACY])
def test_what_stays_stock_is_logged(case, caplog):
    norm = OwnStatistics(2, name="gn") if case == "helper" else built()
    norm(tf.ones(SHAPE))
    mask = {"mask": tf.ones([3, 5, 4, 1])} if case == "mask" else {}
    function = tf.function(lambda x: norm(x, **mask), jit_compile=case == "padded")
    with enable(), caplog.at_level(logging.INFO, "tf_fused_bn"):
        graph = function.get_concrete_function(tf.TensorSpec([3, None, 4, 6])).graph
    assert not [node for node in nodes(graph.as_graph_def()) if "Fused" in node.op]
    reason = {
        "helper": "overrides _reshape",
        "padded": "may pad",
        "mask": "a mask",
    }
    assert "Left gn stock" in caplog.text and reason[case] in caplog.text


@pytest.mark.parametrize(
    "shape, axis, compiles, is_ours_on",
    [
        ((None, 6), -1, False, ""),
        ((2, 6, 6, 6), -1, False, "cpu gpu"),
        ((2, 6, 6, 6), -1, True, ""),
        ((2, 12, 12, 6), -1, True, "cpu"),
        ((2, 16, 16, 6), -1, True, "cpu gpu"),
        ((2, None, None, 6), -1, False, "cpu gpu"),
        ((2, 6, 12, 12), 1, False, "gpu"),
        ((2, 6, 32, 32), 1, True, "cpu gpu"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_stock_keeps_what_it_does_faster(shape, axis, compiles, is_ours_on, device, monkeypatch):
    """Unless memory is what the user asks for."""
    monkeypatch.setattr(Target, "has_gpu", device == "gpu")
    norm = built(shape, axis=axis)
    for recompute in (False, True):
        with enable(recompute=recompute):
            function = tf.function(lambda x: norm(x), jit_compile=compiles)
            graph = function.get_concrete_function(tf.TensorSpec(shape)).graph
        assert bool(fusions(graph)) == (device in is_ours_on or recompute)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"groups": 4}, "whose size the groups divide"),
        ({"groups": -1}, "needs at least 1"),
        ({"axis": [0], "groups": 3}, "one axis after the first"),
        ({"is_training": False}, "needs is_training"),
        ({"shift": tf.ones([1, 6])}, "shift has shape"),
        ({"groups": 0}, "needs at least 1"),
    ],
)
def test_the_op_refuses(change, message):
    given = dict.fromkeys(("scale", "offset", "mean", "variance"), tf.zeros([0]))
    given |= {"x": tf.ones(SHAPE), "side_input": [], "groups": 2, "shift": tf.ones([3, 6])}
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        private.forward(["norm", "groups", "shift"], **given | change)
