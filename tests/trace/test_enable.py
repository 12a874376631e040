"""enable(): its reach, what it must leave alone, and what it leaves behind. Runs under each Keras."""

import contextlib
import gc
import logging
import pkgutil
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import wrapt

import tf_fused_bn
from tests.models import L, batch_for, residual_network
from tests.support import assert_close, fusions, live_ops, random_inputs, run_python
from tests.traced import Unit, X, compare, exact_second_order
from tf_fused_bn import _patches, _tensorflow, disable, enable
from tf_fused_bn._keras import IS_LEGACY, keras, norms
from tf_fused_bn._trace import builder, fusion, patterns, stock, switch, tapes, whole_graph


def gradients(layer, x, forward=None):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.sin((forward or layer)(x, training=True))
    return loss, tape.gradient(loss, [x, *layer.trainable_weights])


def is_stock(layer=None):
    layer = layer or Unit()
    return not fusions(tf.function(lambda: layer(X, training=True)).get_concrete_function().graph)


# The switch


def replaced_functions():
    gc.collect()  # A model from fuse() would keep the hooks.
    places = [*switch._PASS.replacements, list(norms.STOCK_CALLS)[IS_LEGACY]]
    return [*map(pkgutil.resolve_name, places), keras.Model.make_train_function]


def test_disable_restores_everything():
    replaced_functions(), disable()
    before = replaced_functions()
    assert is_stock()
    enable()
    enable()
    assert not is_stock() and not set(before) & set(replaced_functions())
    disable()
    disable()
    assert is_stock() and replaced_functions() == before


def test_leaving_a_block_restores_the_earlier_state():
    with pytest.raises(KeyError), enable():
        with enable():
            disable()
        assert not is_stock()
        raise KeyError
    assert is_stock()


@pytest.mark.stays_stock
def test_another_librarys_patch_survives(monkeypatch):
    gc.collect()
    owner, name = _patches._find(_tensorflow.TRACE_FUNCTION)
    calls = []
    with enable():
        ours = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or ours(*a, **k))
    assert is_stock() and calls
    monkeypatch.undo()
    disable()
    assert getattr(owner, name) is ours.__wrapped__


def test_enabling_again_after_a_mock_has_put_the_stock_call_back():
    gc.collect()  # An earlier test's model from `fuse` would keep the hooks.
    owner = norms._stock_base(L.BatchNormalization())
    with mock.patch.object(owner, "call", lambda self, inputs, training=None, mask=None: inputs):
        enable()
    disable()
    with enable():
        assert not is_stock()
    assert is_stock() and norms.is_stock_code(owner.call)


@pytest.mark.stays_stock
@pytest.mark.parametrize("name", ["call", "_moments"])
def test_an_earlier_patch_of_the_stock_layer_still_runs(name, monkeypatch):
    owner, calls = norms._stock_base(L.BatchNormalization()), []
    usual = getattr(owner, name)

    @wrapt.decorator
    def counted(function, _, args, kwargs):
        calls.append(name)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted(usual))
    with enable():
        L.BatchNormalization()(X[:, 0, 0], training=True)
    assert calls


def fail(*args, **kwargs):
    raise KeyError("a fault of ours")


@pytest.mark.parametrize(
    "owner, name, value, wanted",
    [
        (patterns, "PATTERNS", (*patterns.PATTERNS, ("faulty", fail)), ["norm"]),
        (builder, "_arguments", fail, ["norm"]),
        pytest.param(
            norms,
            "normalize",
            fail,
            ["add+silu"] * IS_LEGACY,
            marks=[pytest.mark.stays_stock] * (not IS_LEGACY),
        ),
        (tapes, "_link", fail, ["add+silu", "norm"]),
        (whole_graph, "STEPS", (("faulty", fail),), ["add+silu"]),
    ],
)
def test_a_fault_in_the_pass_is_logged_and_costs_only_speed(
    owner, name, value, wanted, monkeypatch, caplog
):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises((KeyError, RuntimeError), match="a fault of ours"):
        compare(gradients)
    monkeypatch.delenv("FUSED_BN_STRICT")
    compare(gradients, wanted)
    assert "a fault of ours" in caplog.text


@pytest.mark.parametrize(
    "value, wanted",
    [("", "add+silu"), ("activation", "add"), (" Add, bias,", "norm"), ("fold,pool", "add+silu")],
)
def test_skipping_patterns(value, wanted, monkeypatch):
    monkeypatch.setenv("FUSED_BN_SKIP", value)
    types = {op.type for op in live_ops(compare(gradients, [wanted]))}
    assert ("BiasAddGrad" in types or "Sum" in types) == ("bias" in value)


def test_skipping_what_does_not_exist(monkeypatch):
    monkeypatch.setenv("FUSED_BN_SKIP", "fold,pools")
    with pytest.raises(ValueError, match="FUSED_BN_SKIP is 'fold,pools'.*no 'pools'.*pool, skip"):
        enable()
    assert is_stock()


@pytest.mark.stays_stock
def test_functions_traced_earlier_stay_as_they_were():
    layer = Unit()
    function = tf.function(lambda: layer(X, training=True))
    function()
    with enable():
        assert not fusions(function.get_concrete_function().graph)


def test_enabling_inside_a_function():
    layer = Unit()
    layer(X)

    @tf.function
    def step():
        with enable():
            return gradients(layer, X)

    assert fusions(step.get_concrete_function().graph) == ["add+silu"] and is_stock()


@pytest.mark.skipif(IS_LEGACY, reason="once is enough")
def test_a_keras_that_is_imported_later():
    run_python("""
        import tensorflow as tf, tf_fused_bn
        from tests.support import fusions
        tf_fused_bn.enable()
        import tf_keras
        norm = tf_keras.layers.BatchNormalization()
        function = tf.function(lambda x: tf.nn.relu(norm(x, training=True)))
        assert fusions(function.get_concrete_function(tf.ones([4, 3])).graph) == ["relu"]
    """)


# Reach


@pytest.mark.parametrize("compiles", [False, True])
def test_custom_layers_and_loops(compiles):
    graph = compare(gradients, ["add+silu"], jit_compile=compiles)
    assert not {"BiasAdd", "Sigmoid", "BiasAddGrad"} & {op.type for op in live_ops(graph)}


def test_eagerly():
    norm, wanted = L.BatchNormalization(), L.BatchNormalization()(X, training=True)
    with enable():
        found = norm(X + 1e6, training=True)  # Which only our arithmetic survives.
    assert_close(found, L.BatchNormalization()((X + 1e6) - 1e6, training=True), 1e-5)
    assert found.dtype == wanted.dtype


@pytest.mark.parametrize("compiles", [False, True])
def test_cond_and_while_loop(compiles):
    def function(layer, x):
        def forward(x, training):
            x = tf.cond(x[0, 0, 0, 0] < 9, lambda: layer(x, training=training), lambda: x)
            return tf.while_loop(
                lambda _: True, lambda v: [layer(v, training=training)], [x], maximum_iterations=2
            )[0]

        return gradients(layer, tf.cast(x, "float64"), forward)

    # In float32, stock's gradient of the bias is more rounding noise than the comparison allows.
    graph = compare(function, make=lambda: Unit(dtype="float64"), jit_compile=compiles)
    assert set(fusions(graph)) == {"add+silu"}


def test_a_tape_outside_the_function():
    results = []
    for context in (contextlib.nullcontext, enable):
        keras.utils.set_random_seed(0)
        layer = Unit()
        layer(X)
        with context():
            results.append(tf.nest.flatten(gradients(layer, X, tf.function(layer))))
    for wanted, found in zip(*results, strict=True):
        assert_close(found, wanted, 3e-5, 3)


@pytest.mark.parametrize("is_training, factor", [(True, 1.0), (True, 0.25), (False, 1.0)])
@pytest.mark.parametrize("data_format, axis", [("NHWC", -1), ("NCHW", 1)])
def test_tensorflows_function(data_format, axis, is_training, factor):
    inputs = random_inputs(X.shape, axis)
    settings = dict(data_format=data_format, is_training=is_training, exponential_avg_factor=factor)

    def function(_, x):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y, *running = tf.compat.v1.nn.fused_batch_norm(**inputs, **settings)
            loss = tf.sin(tf.nn.relu(y + x))
        # In inference on a GPU, TensorFlow leaves those two uninitialized.
        return loss, running if is_training else [], tape.gradient(loss, inputs)

    compare(function, ["add+relu"])


@pytest.mark.parametrize("training", [True, False])
def test_our_own_layer_and_function(training):
    def function(layer, x):
        y = tf_fused_bn.fused_batch_norm(x, None, None, activation="relu")[0] + x
        return gradients(layer, y, lambda v, **_: layer(v, training=training))

    make = lambda: Unit(tf_fused_bn.FusedBatchNormalization())  # noqa: E731
    compare(function, ["add+silu", "relu+add"], make)


class Scaled(L.BatchNormalization):
    def call(self, inputs, training=None):
        return super().call(2 * inputs, training=training)


class OwnMoments(L.BatchNormalization):
    def __init__(self):
        super().__init__(**({"fused": False} if IS_LEGACY else {}))

    def _moments(self, *args, **kwargs):
        mean, variance = super()._moments(*args, **kwargs)
        return mean, 4 * variance


def test_subclasses(caplog):
    compare(gradients, ["add+silu"], lambda: Unit(Scaled()))
    with caplog.at_level(logging.INFO, "tf_fused_bn"):
        compare(gradients, [], lambda: Unit(OwnMoments()))
    assert "fused 0 of 1 norms" in caplog.text and "it overrides _moments" in caplog.text


@pytest.mark.stays_stock
def test_what_the_op_does_not_take_runs_the_stock_code():
    with tf.device("CPU"):  # On a GPU, tf_keras gives this epsilon to cuDNN, which refuses it.
        compare(gradients, [], lambda: Unit(L.BatchNormalization(epsilon=-1e-6)))
    if hasattr(L.BatchNormalization(), "renorm"):
        compare(gradients, [], lambda: Unit(L.BatchNormalization(renorm=True)))
    with enable():
        assert L.BatchNormalization()(tf.ones(3)).shape == [3]
        with tf.Graph().as_default() as graph:
            tf.compat.v1.nn.fused_batch_norm(tf.ones([2, 2, 2, 2]), [1.0, 1], [0.0, 0])
    assert "FusedBatchNormV3" in {op.type for op in graph.get_operations()}


def test_cpu_inference_that_tensorflow_merges_into_a_convolution_stays_stock():
    def function(layer, x):
        v = tf.nn.conv2d(x, layer.conv.kernel, 1, "SAME")
        vectors = layer.norm.weights
        ys = layer.norm(v), tf.compat.v1.nn.fused_batch_norm(v, *vectors, is_training=False)[0]
        return [tf.nn.relu6(y) for y in ys]

    on_gpu = bool(tf.config.list_logical_devices("GPU"))
    compare(function, ["relu6"] * (2 if on_gpu else 0 if IS_LEGACY else 1))
    compare(lambda layer, x: gradients(layer, x, lambda v, **_: function(layer, v)), ["relu6"] * 2)


@pytest.mark.stays_stock
@pytest.mark.parametrize("compiles", [False, True])
def test_a_float_mask_is_what_this_keras_makes_of_it(compiles):
    weights = tf.random.stateless_uniform((6, 5), [1, 2], 0, 3)

    def function(layer, x):
        return layer(x[:, 0], mask=weights, training=True)

    def make():
        norm = L.BatchNormalization()
        norm.build(X[:, 0].shape)
        return norm

    wanted = function(make(), X)
    with enable():
        assert_close(tf.function(function, jit_compile=compiles)(make(), X), wanted, 1e-5)


@pytest.mark.skipif(not IS_LEGACY, reason="only tf_keras has it")
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("trainable", [True, False])
def test_the_layer_of_tensorflow_1(fused, trainable):
    def make():
        cls = tf.compat.v1.keras.layers.BatchNormalization
        return Unit(cls(momentum=0.5, fused=fused, trainable=trainable))

    compare(gradients, ["add+silu"], make)


@pytest.mark.skipif(not IS_LEGACY, reason="only tf_keras runs in a Session")
@pytest.mark.parametrize("is_fed", [False, True])
def test_our_layer_in_a_session(is_fed):
    def moving_mean(cls):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            layer = cls(momentum=0.5)
            training = tf.compat.v1.placeholder_with_default(True, ()) if is_fed else True
            y = layer(tf.constant(X.numpy() + 3), training=training)
            session.run(tf.compat.v1.global_variables_initializer())
            for _ in range(2):
                session.run([y, layer.updates])
            return session.run(layer.moving_mean)

    assert_close(
        moving_mean(tf_fused_bn.FusedBatchNormalization), moving_mean(L.BatchNormalization), 1e-5
    )


@pytest.mark.stays_stock
def test_a_gpu_that_the_build_has_no_code_for(monkeypatch):
    details = {"compute_capability": (6, 0), "device_name": "Tesla P100"}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: details)
    stock._unsupported_device.cache_clear()
    try:
        with enable(), pytest.warns(UserWarning, match="no code for the Tesla P100") as caught:
            assert is_stock() and is_stock()
    finally:
        stock._unsupported_device.cache_clear()
    assert sum("P100" in str(warning.message) for warning in caught) == 1


# Never wrong


@pytest.mark.parametrize("inner", range(4))
def test_the_gradient_of_a_value_in_between(inner):
    def function(layer, x):
        with tf.GradientTape() as tape:
            values = layer.values(x)
            loss = tf.sin(values[-1])
        return tape.gradient(loss, [values[inner], *layer.trainable_weights])

    compare(function, [["add+silu"], ["norm"], ["add"], ["add+silu"]][inner])


@pytest.mark.parametrize("inner", range(3))
def test_a_persistent_tape_that_is_later_asked_for_one(inner):
    def function(layer, x):
        with tf.GradientTape(persistent=True) as tape:
            values = layer.values(x)
            loss = tf.sin(values[-1])
        sources = layer.trainable_weights, values[inner], layer.trainable_weights
        return [tape.gradient(loss, some) for some in sources]

    compare(function)


def test_a_reader_that_comes_after_the_gradient():
    def function(layer, x):
        with tf.GradientTape() as tape:
            values = layer.values(x)
            loss = tf.sin(values[-1])
        return tape.gradient(loss, layer.trainable_weights), values, tf.gradients(loss, values[1])

    compare(function)


def test_two_tapes():
    def function(layer, x):
        with tf.GradientTape() as first, tf.GradientTape() as second:
            second.watch(x)
            y = layer(x, training=True)
            losses = tf.sin(y), tf.cos(y)
        return first.gradient(losses[0], layer.trainable_weights), second.gradient(losses[1], x)

    compare(function, ["add+silu"])


@exact_second_order
@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty(training):
    def function(layer, x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                values = layer.values(x, training)
            penalty = inner.gradient(values[-1], x) ** 2
        return outer.gradient(penalty, [values[2], layer.conv.kernel, layer.norm.gamma])

    compare(function)


@exact_second_order
@pytest.mark.parametrize("training", [True, False])
def test_second_order_through_a_fused_function(training):
    def function(layer, x):
        inner = tf.function(
            lambda v: tf.nn.max_pool2d(
                tf.nn.silu(layer.norm(layer.conv(v), training=training)), 3, 2, "SAME"
            )
        )
        with tf.GradientTape() as outer:
            penalty = gradients(layer, x, lambda v, **_: inner(v))[1][0] ** 2
        return outer.gradient(penalty, layer.trainable_weights)

    compare(function)


def test_forward_mode_and_a_jacobian():
    def function(layer, x):
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            y = layer(x, training=False)
        with tf.GradientTape() as tape:
            total = tf.reduce_mean(layer(x, training=True), (0, 1, 2))
        return accumulator.jvp(y), tape.jacobian(total, layer.norm.gamma)

    compare(function)


@pytest.mark.parametrize("watches", [False, True])
def test_a_tape_that_is_stopped_for_the_norm(watches):
    def function(layer, x):
        with tf.GradientTape() as tape:
            convolved = layer.conv(x)
            with tape.stop_recording():
                normalized = layer.norm(convolved, training=True)
            if watches:
                tape.watch(normalized)
            loss = tf.nn.relu(normalized + layer.conv(x))
        return tape.gradient(loss, layer.trainable_weights)

    compare(function)


def test_a_tape_that_starts_after_the_norm():
    def function(layer, x):
        normalized = layer.norm(x, training=True)
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.nn.relu(normalized + x)
        return tape.gradient(loss, x)

    compare(function)


def test_recomputed_gradients():
    def function(layer, x):
        return gradients(
            layer, x, lambda v, **_: tf.recompute_grad(lambda u: layer(u, training=False))(v)
        )

    assert fusions(compare(function))


@pytest.mark.parametrize("policy, compiles", [("float32", False), ("mixed_float16", True)])
def test_training_follows_stocks_loss_curve(policy, compiles):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(512, 6, 6, 3)).astype("float32")
    targets = np.stack([images[..., 0].mean((1, 2)), abs(images[..., 1]).mean((1, 2))], 1) * 4
    curves = []
    for context in (contextlib.nullcontext, enable):
        keras.utils.set_random_seed(0)
        keras.mixed_precision.set_global_policy(policy)
        try:
            model = residual_network()
            model.compile(keras.optimizers.SGD(0.02, momentum=0.5), "mse", jit_compile=compiles)
        finally:
            keras.mixed_precision.set_global_policy("float32")
        with context():
            history = model.fit(images, targets, 32, 20, shuffle=False, verbose=0).history
            curves.append([*history["loss"], model.evaluate(images, targets, verbose=0)])
    assert curves[0][-2] < curves[0][0] / 10
    np.testing.assert_allclose(curves[1], curves[0], 0.02 if policy == "float32" else 0.05)


# Nothing to undo


def test_models_and_their_files_are_stocks(tmp_path):
    def stored(context):
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        with context():
            model = residual_network()
            tf.function(lambda x: model(x))(batch_for(model))
            model.save(tmp_path / "m.keras")
            model.save_weights(str(tmp_path / "m.weights.h5"))
        loaded = keras.models.load_model(tmp_path / "m.keras")
        loaded.load_weights(str(tmp_path / "m.weights.h5"))
        kinds = [(type(layer), sorted(vars(layer))) for layer in model.layers]
        return loaded.to_json(), kinds, [w.tolist() for w in loaded.get_weights()]

    assert stored(enable) == stored(contextlib.nullcontext)


# It explains itself, and is cheap


def test_the_log(caplog):
    model = residual_network()

    def predict(x):
        return keras.Model(model.input, [model.output, model.get_layer("a0_bn").output])(x)

    with enable(), caplog.at_level(logging.INFO, "tf_fused_bn"):
        tf.function(predict, autograph=False)(batch_for(model))
    summary, left, unknown = caplog.records[-1].message.splitlines()
    assert summary == (
        "predict: fused 5 of 5 norms: 2 bias + norm, 2 bias + norm + add + relu, "
        "1 bias + norm + relu."
    )
    assert re.match(r"Left \S*a0_relu\S* apart from \S*a0_bn\S*: something else reads the", left)
    assert unknown.endswith("the op does not fuse a global pool.")


def test_graphs_are_freed():
    layer = Unit()
    layer(X)
    with enable():
        function = tf.function(
            lambda x: gradients(layer, x, lambda v, **_: tf.nn.relu(layer.norm(layer.conv(v))))
        )
        concrete = function.get_concrete_function(X)
    graph = weakref.ref(concrete.graph)
    assert not hasattr(graph(), fusion._ATTRIBUTE)
    del function, concrete
    gc.collect()
    assert graph() is None


def test_threads_that_trace_at_once():
    layers = [Unit() for _ in range(4)]
    wanted = [gradients(layer, X) for layer in layers]
    together = threading.Barrier(len(layers))

    def trace(layer):
        def forward(x, training):
            y = layer(x, training=training)
            together.wait(60)
            return y

        traced = tf.function(
            lambda: gradients(layer, X, forward), autograph=False
        ).get_concrete_function()
        return fusions(traced.graph), traced()

    with enable(), ThreadPoolExecutor(len(layers)) as pool:
        for (kinds, found), right in zip(pool.map(trace, layers), wanted, strict=True):
            assert kinds == ["add+silu"]
            tf.nest.map_structure(lambda a, b: assert_close(a, b, 3e-5, 3), found, right)


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_keras_traces_again_what_it_traced_before(method, caplog):
    model, x = residual_network(), np.ones((4, 6, 6, 3), "float32")
    model.compile("sgd", "mse", jit_compile=False)

    def traces():
        caplog.clear()
        getattr(model, method)(*[x, x[:, 0, 0, :2]][: 1 if method == "predict" else 2], verbose=0)
        return "fused 5 of 5" in caplog.text

    with caplog.at_level(logging.INFO, "tf_fused_bn"):
        assert not traces()
        with enable():
            assert traces() and not traces()
        with enable():
            assert not traces()
        with enable(recompute=True):
            assert traces()


@pytest.mark.stays_stock
def test_a_warning_names_an_inner_function_that_was_traced_before(caplog):
    layer = Unit()
    inner = tf.function(lambda: layer(X, training=True))
    inner()
    with enable():
        tf.function(lambda: inner())()
    assert [
        record.levelname for record in caplog.records if "before enable()" in record.message
    ] == ["WARNING"]


@pytest.mark.stays_stock
def test_the_log_of_a_model_with_only_layer_norms(caplog):
    layers = [L.LayerNormalization(epsilon=1e-6) for _ in range(2)]
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    with enable(), caplog.at_level(logging.INFO, "tf_fused_bn"):
        model.predict(X, verbose=0)
    assert (
        "only 2 LayerNormalization, which stays stock, so there is nothing to gain" in caplog.text
    )


def test_a_model_that_is_loaded_keeps_its_optimizer(tmp_path):
    (model := residual_network()).compile("adam", "mse")
    with enable():
        model.train_on_batch(batch_for(model), np.ones((8, 2)))
        model.save(tmp_path / "m.keras")
        assert keras.models.load_model(tmp_path / "m.keras").optimizer.iterations == 1
