"""Plain enable() recomputes as much as a step needs in order to fit. Here the test sets the memory."""

import contextlib
import logging
import math
import re

import numpy as np
import pytest
import tensorflow as tf

from tests.models import L
from tests.support import assert_close, assert_each_close, live_ops
from tests.trace.test_recompute import count, mobile, model_of, step, under_xla_too
from tests.traced import X
from tf_fused_bn import enable
from tf_fused_bn._keras import IS_LEGACY, keras, loop
from tf_fused_bn._keras.loop import batches
from tf_fused_bn._ops import names
from tf_fused_bn._ops.target import Target
from tf_fused_bn._trace import report


@pytest.fixture
def freed_with(monkeypatch, caplog):
    """The bytes for each sample that the log says were freed, as `action` ran in that much memory."""

    def run(memory, action):
        monkeypatch.setattr(Target, "free_bytes", lambda *_: memory)
        caplog.clear()
        with enable(), caplog.at_level(logging.INFO, "tf_fused_bn"):
            action()
        found = re.findall(r"to fit in memory, which frees ([\d,]+) bytes", caplog.text)
        return [int(number.replace(",", "")) for number in found]

    return run


@under_xla_too
def test_less_memory_means_more_recomputation_and_the_same_results(compiles, freed_with):
    results = []

    def action():
        model = model_of(mobile)
        traced = tf.function(lambda x: step(model, x), jit_compile=compiles).get_concrete_function(
            X
        )
        assert count(live_ops(traced.graph), "StatelessRandomUniformV2") == 2
        results.append((traced(X)[1], model.get_weights()))

    freed = [sum(freed_with(memory, action)) for memory in (1e9, 160e3, 120e3, 0)]
    assert freed == sorted(freed) and freed[0] == 0 and len(set(freed)) > 2
    for gradients, weights in results[1:]:
        assert_each_close(gradients, results[0][0], 1e-4)
        for a, b in zip(weights, results[0][1], strict=True):
            assert_close(a, b, 1e-5, 1)


def test_it_goes_by_the_batch_size(freed_with):
    model = model_of(mobile)
    function = tf.function(lambda x: step(model, x))
    assert not freed_with(1e6, lambda: function(X))
    assert freed_with(1e6, lambda: function(tf.tile(X, [20, 1, 1, 1])))


@pytest.mark.skipif(IS_LEGACY, reason="tf_keras keeps its own loop")
def test_fit_knows_the_batch_size_where_the_trace_does_not(freed_with, monkeypatch, caplog):
    if not tf.config.list_physical_devices("GPU"):
        monkeypatch.setattr(loop, "gpu_of", lambda model: model.weights[0].value.device)
        monkeypatch.setattr(batches, "spare_bytes", lambda device: 0)
    x = np.tile(X, [30, 1, 1, 1])

    def fit(size):
        (model := model_of(mobile)).compile("sgd", "mse", jit_compile=False)
        model.fit(((x[:n], x[:n]) for n in (size, size - 1, size + 1)), verbose=0)

    assert not freed_with(1e6, lambda: fit(6))
    assert freed_with(1e6, lambda: fit(120))
    assert caplog.text.count("to fit in memory") == 2  # The second trace leaves the size open.


@pytest.mark.parametrize("make", [tf.Variable, lambda x: x])
def test_a_batch_that_is_a_variable_or_a_constant(make):
    model, batch = model_of(mobile), make(X)

    def replays(function, *arguments):
        with enable(recompute=True):
            graph = tf.function(function).get_concrete_function(*arguments).graph
        return count(live_ops(graph), names.REPLAY)

    def of_own_batch():
        return step(model, tf.identity(batch) if make is tf.Variable else tf.constant(X.numpy()))

    assert replays(of_own_batch) == replays(lambda x: step(model, x), X) > 0


OPEN = [tf.TensorSpec([None, *X.shape[1:]])]


def batch_of(size):
    return tf.tile(X, [size // len(X), 1, 1, 1])


def gradients_through(call, model):
    def function(x):
        with tf.GradientTape() as tape:
            loss = tf.sin(call(x, training=True))
        return tape.gradient(loss, model.trainable_weights)

    return function


def two_blocks(shape=X.shape[1:]):
    """Nothing in it is random."""
    keras.utils.set_random_seed(0)
    layers = [keras.Input(shape)]
    for _ in range(2):
        layers += [L.Conv2D(24, 3, padding="same"), L.BatchNormalization(), L.ReLU()]
    return keras.Sequential([*layers, L.Conv2D(4, 1)])


def in_a_loop(function):
    def looping(x):
        total = function(x[:1])
        for _ in tf.range(2):
            total = [a + b for a, b in zip(total, function(x), strict=True)]
        return total

    return looping


@pytest.mark.parametrize(
    "trace",
    [
        lambda f, _: tf.function(f, OPEN),
        lambda f, _: tf.function(f, OPEN, jit_compile=True),
        lambda f, _: tf.function(lambda x, inner=tf.function(f): inner(x), OPEN),  # noqa: B008
        lambda f, _: tf.function(lambda x, inner=tf.function(f, OPEN): inner(x)),  # noqa: B008
        lambda f, _: tf.function(in_a_loop(f), OPEN),
        lambda _, model: tf.function(gradients_through(tf.function(model), model), OPEN),
    ],
    ids=["plain", "xla", "open_outside", "open_inside", "in_a_loop", "tape_outside"],
)
def test_an_open_batch_size_gets_a_trace_for_what_would_not_fit(trace, freed_with):
    model, stock = two_blocks(), two_blocks()
    ours, wanted = (trace(gradients_through(m, m), m) for m in (model, stock))
    found = []
    assert not freed_with(1e6, lambda: ours(X))
    assert freed_with(1e6, lambda: found.extend(ours(batch_of(240).numpy())))
    # That was logged as it was traced, and these have their traces.
    assert not freed_with(1e6, lambda: (ours(batch_of(240)), ours(X)))
    assert_each_close(found, wanted(batch_of(240)), 1e-4)


def given_an_iterator(train, dataset):
    traced, batches = tf.function(lambda batches: train(next(batches))), iter(dataset)
    return lambda: traced(batches)


def holding_an_iterator(train, dataset):
    batches = iter(dataset)
    return tf.function(lambda: train(next(batches)))


def looping(train, data):
    for batch in data:
        train(batch)


def given_a_dataset(train, dataset):
    traced = tf.function(lambda data: looping(train, data))
    return lambda: traced(dataset)


def holding_a_dataset(train, dataset):
    return tf.function(lambda: looping(train, dataset.take(1)))


def looping_over_an_iterator(train, dataset):
    return tf.function(lambda: looping(train, iter(dataset)))


def given_a_distributed_iterator(train, dataset):
    strategy = tf.distribute.OneDeviceStrategy(tf.config.list_logical_devices()[-1].name)
    batches = iter(strategy.experimental_distribute_dataset(dataset))
    traced = tf.function(lambda batches: train(next(batches)))
    return lambda: traced(batches)


@pytest.mark.parametrize(
    "reading",
    [
        given_an_iterator,
        holding_an_iterator,
        given_a_dataset,
        holding_a_dataset,
        looping_over_an_iterator,
        given_a_distributed_iterator,
    ],
)
def test_a_dataset_shows_its_batch_size(reading, freed_with):
    def trainer(size):
        model, total = two_blocks(), tf.Variable(0.0)
        gradients = tf.function(gradients_through(model, model))
        dataset = tf.data.Dataset.from_tensor_slices(batch_of(2 * size)).batch(size)
        dataset = dataset.map(tf.abs, tf.data.AUTOTUNE).prefetch(1)
        run = reading(lambda x: total.assign_add(tf.norm(gradients(x)[0])), dataset)
        return lambda: (run(), total.numpy())[1]

    ours, stock, found = trainer(240), trainer(240), []
    assert not freed_with(1e6, trainer(4))
    assert freed_with(1e6, lambda: found.append(ours()))
    assert not freed_with(1e6, ours)  # It has its trace.
    assert_close(found[0], stock(), 1e-4)


@pytest.mark.parametrize("source", ["arrays", "dataset"])
def test_the_fit_of_tf_keras(source, freed_with):
    tf_keras = pytest.importorskip("tf_keras")

    def fit(size):
        layers, x = tf_keras.layers, batch_of(2 * size).numpy()[1:]
        blocks = [(layers.Conv2D(24, 1), layers.BatchNormalization(), layers.ReLU()) for _ in "ab"]
        model = tf_keras.Sequential([*sum(blocks, ()), layers.Conv2D(x.shape[-1], 1)])
        model.compile("sgd", "mse")
        data = {
            "arrays": {"x": x, "y": x, "batch_size": size},
            "dataset": {"x": tf.data.Dataset.from_tensor_slices((x, x)).batch(size)},
        }
        model.fit(**data[source], verbose=0)

    assert not freed_with(1e6, lambda: fit(4))
    assert freed_with(1e6, lambda: fit(240))


@pytest.mark.parametrize(
    "compiles, memory, acts", [(True, 1e9, True), (False, 1e9, False), (True, math.inf, False)]
)
def test_images_of_an_open_size(compiles, memory, acts, monkeypatch):
    monkeypatch.setattr(Target, "free_bytes", lambda *_: memory)
    model, stock = two_blocks([None, None, X.shape[-1]]), two_blocks()
    spec = tf.TensorSpec(model.input_shape)
    with enable():
        function = tf.function(gradients_through(model, model), jit_compile=compiles)
        traced = function.get_concrete_function(spec)
    assert bool(count(live_ops(traced.graph), names.REPLAY)) == acts
    assert_each_close(traced(X), gradients_through(stock, stock)(X), 1e-4)


def test_a_large_argument_that_is_not_the_batch(freed_with):
    function = gradients_through(model := two_blocks(), model)
    traced = tf.function(lambda x, table: function(x + table[0]), [*OPEN, tf.TensorSpec([999])])
    assert not freed_with(1e6, lambda: traced(X, tf.ones(999)))


class Compiled(L.Layer):
    def __init__(self):
        super().__init__()
        self.inner = two_blocks()

    @tf.function
    def call(self, x, training=None):
        x = self.inner(x, training=training)
        if tf.reduce_sum(x) > 0:  # For AutoGraph.
            x = -x
        return x


@under_xla_too
@pytest.mark.parametrize("is_asked", [False, True])
def test_a_call_that_is_a_function_of_its_own(is_asked, compiles, monkeypatch):
    def run(context, memory):
        monkeypatch.setattr(Target, "free_bytes", lambda *_: memory)
        layer = Compiled()
        with context():
            function = tf.function(gradients_through(layer, layer), jit_compile=compiles)
            traced = function.get_concrete_function(X)
        return count(live_ops(traced.graph), names.REPLAY), [*traced(X), *layer.get_weights()]

    replays, found = run(lambda: enable(recompute=is_asked), 1e9 if is_asked else 0)
    assert replays == 2 and run(enable, 1e9)[0] == 0
    assert_each_close(found, run(contextlib.nullcontext, 0)[1], 1e-4)


@under_xla_too
def test_a_compiled_function_in_a_compiled_step(compiles):
    model, stock = two_blocks(), two_blocks()
    function = gradients_through(tf.function(model, jit_compile=compiles), model)
    with enable(recompute=True):
        traced = tf.function(function, jit_compile=True).get_concrete_function(X)
    assert count(live_ops(traced.graph), names.REPLAY) == 2
    assert_each_close(traced(X), gradients_through(stock, stock)(X), 1e-4)


def test_no_mask_crosses_a_call():
    def results(context):
        norm = L.BatchNormalization()
        norm(X)
        inner = tf.function(lambda x, one: (norm(x, training=True) * tf.identity(one)[0], 2))

        def outer(x):
            with tf.GradientTape():
                return inner(L.Masking(0.0)(x * tf.cast(x[..., :1] > 0, x.dtype)), np.ones(1, "f"))

        with context():
            return tf.function(outer)(X)

    (y, two), (wanted, _) = map(results, (lambda: enable(recompute=True), contextlib.nullcontext))
    assert_close(y, wanted, 1e-5)
    assert tf.is_tensor(two) and two == 2


@pytest.mark.parametrize(
    "inner, outer, reason",
    [
        (lambda m: tf.function(m, jit_compile=True), tf.function, "the same jit_compile"),
        (tf.function, lambda f: f, "under a tape in eager code"),
        (lambda m: m, lambda f: f, "runs eagerly"),
        (lambda m: tf.function(m).get_concrete_function(X, training=True), tf.function, "concrete"),
    ],
)
def test_a_warning_says_where_it_cannot_act(inner, outer, reason, caplog):
    report.warn_of_no_savings.cache_clear()
    with enable(recompute=True):
        function = outer(gradients_through(inner(model := two_blocks()), model))
        function(X), function(X)
    (warning,) = [record for record in caplog.records if "saves nothing" in record.message]
    assert warning.levelname == "WARNING" and reason in warning.message
