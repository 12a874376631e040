"""`tf_fused_bn.report` on a live model. Runs under each Keras."""

import numpy as np
import pytest
import tensorflow as tf

from tests.models import L
from tests.support import fusions, run_python
from tf_fused_bn import enable, report
from tf_fused_bn._keras import IS_LEGACY, keras, loop
from tf_fused_bn._ops import tracing
from tf_fused_bn._report import comparison, data, stages, variant
from tf_fused_bn._trace import builder

X = np.random.default_rng(0).normal(size=(24, 6, 6, 4)).astype("float32")
Y = np.arange(24) % 3


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(comparison, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(comparison, "_ROUNDS", 1)


def classifier():
    keras.utils.set_random_seed(0)
    block = [L.Conv2D(4, 3), L.BatchNormalization(momentum=0.5), L.ReLU(), L.Dropout(0.5)]
    head = [L.GlobalAveragePooling2D(), L.Dense(3, "softmax")]
    return keras.Sequential([keras.Input(X.shape[1:]), *block, *head])


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    """As many that users write, it has no config."""

    def __call__(self, step):
        return 0.5 ** tf.cast(step + 3, "float32")


def compiled(**settings):
    (model := classifier()).compile(
        keras.optimizers.Adam(Halving()),
        "sparse_categorical_crossentropy",
        metrics=["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2)],
        **settings,
    )
    return model


def state_of(model):
    metrics = [variable for metric in model.metrics for variable in metric.variables]
    return [v.numpy() for v in (*model.variables, *model.optimizer.variables, *metrics)]


def assert_unchanged(model, before):
    assert all(np.array_equal(a, b) for a, b in zip(state_of(model), before, strict=True))


@pytest.mark.parametrize("has_trained", [False, True])
def test_it_measures_the_model_and_leaves_it_as_it_was(has_trained, capsys):
    model, twin = compiled(steps_per_execution=2), compiled(steps_per_execution=2)
    for each in (model, twin) if has_trained else ():
        each.fit(X, Y, 8, shuffle=False, verbose=0)
    before, function, history = state_of(model), model.train_function, vars(model).get("history")
    found = report(model, X, Y, batch_size=8, steps=1)
    assert_unchanged(model, before)
    assert model.train_function is function and vars(model).get("history") is history
    assert not tracing.IS_ENABLED.is_set()

    printed = capsys.readouterr().out
    assert "at batch 8, with its own loss" in printed and "Timing round 1 of 1" in printed
    assert printed.count("fused 1 of 1 norms: 1 bias + norm + relu") == 1
    assert found.agrees and printed.count("gradients agree") == 2
    assert found.speedup == found.seconds["stock"] / found.seconds["enable()"]
    assert found.speedup == pytest.approx(found.fusion_speedup * found.loop_speedup)
    if not IS_LEGACY:  # Its Dropout draws anew in each trace.
        logs = [each.fit(X, Y, 8, shuffle=False, verbose=0).history for each in (model, twin)]
        assert logs[0] == logs[1]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("stage", ["fit", "check"])
def test_nothing_stays_after_an_error(error, stage, monkeypatch):
    (model := compiled()).fit(X, Y, verbose=0)
    before = state_of(model)

    def fail(*_):
        assert not np.array_equal(state_of(model)[4], before[4])  # A moving mean.
        raise error

    if stage == "fit":
        monkeypatch.setattr(keras.callbacks.History, "on_epoch_end", fail)
    else:
        monkeypatch.setattr(variant, "_values", fail)
    with enable(recompute=True):
        with pytest.raises(error):
            report(model, X, Y)
        assert tracing.IS_ENABLED.is_set() and tracing.RECOMPUTES.is_set()
    assert_unchanged(model, before)


class Pairs(keras.utils.Sequence):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[:5], Y[:5]


@pytest.mark.parametrize(
    "given",
    [
        lambda: (X, Y),
        lambda: (tf.constant(X), tf.constant(Y)),
        lambda: (tf.data.Dataset.from_tensor_slices((X, Y, Y * 1.0)).batch(5), None),
        lambda: (((X[:5], Y[:5]) for _ in range(9)), None),
        lambda: (Pairs(), None),
    ],
)
def test_it_takes_what_fit_takes(given):
    batch = data.batch_for(None, *given(), 5)
    assert batch.size == 5 and np.array_equal(batch.inputs, X[:5])
    assert np.array_equal(np.ravel(batch.whole[1]), Y[:5])


def test_several_inputs_and_outputs_under_xla(capsys):
    inputs = [keras.Input((4,)), keras.Input((2,))]
    x = L.ReLU()(L.BatchNormalization()(L.Concatenate()(inputs)))
    model = keras.Model(inputs, {name: L.Dense(1, name=name)(x) for name in "ab"})
    model.compile("sgd", {"a": "mse", "b": "mae"}, loss_weights={"a": 1, "b": 2}, jit_compile=True)
    x, y = [X[:, 0, 0], X[:, 1, 1, :2]], {"a": Y * 1.0, "b": -Y * 1.0}
    assert report(model, x, y, steps=1).agrees and "under XLA" in capsys.readouterr().out


def test_jit_compile_that_was_set_after_compile(capsys):
    model = compiled(jit_compile=True)
    model.jit_compile = False
    assert report(model, X, Y, steps=1).agrees and "without XLA" in capsys.readouterr().out


def test_without_data_it_uses_a_stand_in_loss(capsys):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = compiled()
    finally:
        keras.mixed_precision.set_global_policy("float32")
    before = model.get_weights()
    assert report(model, batch_size=4, steps=1).agrees
    assert "in mixed_float16, at batch 4, with a stand-in loss" in capsys.readouterr().out
    assert all(map(np.array_equal, model.get_weights(), before))


def test_a_trained_optimizer_inside_loss_scaling():
    model, inner = classifier(), keras.optimizers.Adam()
    for _ in range(1 if IS_LEGACY else 2):  # Keras 3 takes a second wrapper, which is not built.
        wrapper = keras.mixed_precision.LossScaleOptimizer(inner)
        model.compile(wrapper, "sparse_categorical_crossentropy")
        if not inner.iterations.numpy():
            model.fit(X, Y, 8, verbose=0)
        before = [variable.numpy() for variable in inner.variables]
        assert report(model, X, Y, steps=1).agrees and model.optimizer is wrapper
        assert all(
            np.array_equal(v.numpy(), b) for v, b in zip(inner.variables, before, strict=True)
        )


class OwnStep(keras.Model):
    """As a GAN, it has no call."""

    def __init__(self):
        super().__init__()
        self.network, self.count = classifier(), tf.Variable(0, trainable=False, dtype="int64")
        self.mean = keras.metrics.Mean()

    def compile(self, first, second):
        super().compile()
        self.network.compile(first)
        self.others = {"second": second}

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(self.network(data, training=True) ** 2)
        weights = self.network.trainable_weights
        pairs = list(zip(tape.gradient(loss, weights), weights, strict=True))
        for optimizer in (self.network.optimizer, self.others["second"]):
            optimizer.apply_gradients(pairs)
        self.count.assign_add(1)
        return {"loss": self.mean(loss)}


def test_a_step_of_the_models_own(capsys):
    optimizers = [keras.optimizers.Adam(), keras.optimizers.Adagrad()]
    (model := OwnStep()).compile(*optimizers)
    counts = [len(optimizer.variables) for optimizer in optimizers]
    before = model.network.get_weights()
    found = report(model, X, steps=1)
    assert found.agrees is None and found.speedup > 0
    assert "Nothing could be compared" in capsys.readouterr().out
    assert [model.network.optimizer, model.others["second"]] == optimizers
    assert [len(optimizer.variables) for optimizer in optimizers] == counts
    assert not any(map(np.any, (model.count, model.mean.result(), optimizers[0].iterations)))
    assert all(map(np.array_equal, model.network.get_weights(), before))


def test_a_function_inside_the_model_is_not_left_fused():
    class Inner(L.Layer):
        def __init__(self):
            super().__init__()
            self.norm = L.BatchNormalization()

        @tf.function
        def call(self, x, training=None):
            return tf.nn.relu(self.norm(x, training=training))

    model = keras.Sequential([keras.Input(X.shape[1:]), Inner()])
    for _ in range(2):
        assert report(model, X, batch_size=24, steps=1).agrees
    traced = tf.function(lambda x: model(x, training=True)).get_concrete_function(X)
    assert not fusions(traced.graph)


@pytest.mark.slow
def test_under_a_strategy():
    run_python("""
        import tensorflow as tf
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        from tests.report.test_report import *
        comparison._ROUND_SECONDS = 0
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = compiled()
        model.fit(X, Y, verbose=0)
        before = state_of(model)
        assert report(model, X, Y, 8, steps=1).speedup > 0
        assert_unchanged(model, before)
    """)


@pytest.mark.stays_stock
def test_a_model_with_only_layer_norms_gets_no_ratio(capsys):
    model = keras.Sequential([keras.Input((4,)), L.LayerNormalization(epsilon=1e-6)])
    assert report(model) == comparison.Figures()
    printed = capsys.readouterr().out
    assert "only 1 LayerNormalization" in printed and "nothing to gain" in printed
    assert "speed" not in printed


@pytest.mark.parametrize(
    "change, what",
    [
        ({"activation": "leaky_relu", "negative_slope": 0.01}, "outputs"),
        ({"exponential_avg_factor": 0.49}, "statistics"),
    ],
)
def test_a_wrong_result_is_noticed(change, what, monkeypatch, capsys):
    right = builder._arguments
    monkeypatch.setattr(builder, "_arguments", lambda chain: right(chain) | change)
    assert report(classifier(), steps=1).agrees is False
    assert f"{what} DIFFER" in capsys.readouterr().out


@pytest.mark.skipif(IS_LEGACY, reason="tf_keras keeps its own loop")
def test_on_a_gpu_fusing_is_also_timed_without_the_loop(monkeypatch, capsys):
    late, timed = [], variant.Variant.seconds_per_step

    def noted(self, steps):
        late.append((self._name, []))
        return timed(self, steps)

    monkeypatch.setattr(stages, "_has_gpu", lambda: True)
    monkeypatch.setattr(loop, "gpu_of", lambda model: model.weights[0].value.device)
    monkeypatch.setattr(loop.batches, "spare_bytes", lambda device: 0)
    monkeypatch.setattr(loop.logs.LateLogs, "add", lambda *_: late[-1][1].append(1))
    monkeypatch.setattr(variant.Variant, "seconds_per_step", noted)
    found = report(compiled(), X, Y, steps=3)
    assert {name for name, logs in late if logs} == {"enable()", "recompute=True"}
    assert found.loop_speedup == found.seconds["fusing alone"] / found.seconds["enable()"]
    assert "Fusing alone gives" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"model": "model.keras"}, "give a tf.keras model"),
        ({"model": keras.Sequential([L.BatchNormalization()])}, "is not built"),
        ({"model": keras.Sequential([keras.Input((None, 2)), L.ReLU()])}, "give a batch"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"steps": 1.5}, "steps is 1.5"),
        ({"jit_compile": "auto"}, "jit_compile is 'auto'"),
        ({"y": Y}, "give both, or neither"),
        ({"x": "images/"}, "not what `fit` takes"),
        ({"x": X, "y": Y[:3]}, "not what `fit` takes"),
        ({"x": X[:0], "y": Y[:0]}, "no batch|not what `fit` takes"),
        ({"x": tf.data.Dataset.from_tensors((X, Y)).take(0)}, "no batch|not what `fit` takes"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        report(**{"model": compiled()} | arguments)


def test_a_model_that_does_not_train_on_that_data():
    with pytest.raises(ValueError, match="the model does not train: "):
        report(compiled(), X, np.ones((24, 7, 2)))
