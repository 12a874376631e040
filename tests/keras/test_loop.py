"""The overlapped loop changes nothing that a user can observe. Without a GPU it is forced on."""

import contextlib
import faulthandler
import itertools
import linecache
import logging
import sys
import threading
import time
import warnings
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from tests.models import L
from tests.support import assert_close
from tf_fused_bn import _tensorflow, disable, enable
from tf_fused_bn._keras import IS_LEGACY, keras, loop
from tf_fused_bn._keras.loop import batches, launcher, logs

pytestmark = pytest.mark.skipif(IS_LEGACY, reason="tf_keras keeps its own loop")
C = keras.callbacks
RNG = np.random.default_rng(0)
X, Y, WEIGHTS = (RNG.uniform(size=(38, *shape)).astype("float32") for shape in ([3], [2], []))
HAS_GPU = bool(tf.config.list_physical_devices("GPU"))


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """How many batches came early, and how many logs came late."""
    counts = {"batches": 0, "logs": 0}

    def counting(cls, method, name):
        usual = getattr(cls, method)

        def counted(*args):
            counts[name] += 1
            return usual(*args)

        monkeypatch.setattr(cls, method, counted)

    counting(batches.Batches, "_fetch", "batches")
    counting(logs.LateLogs, "add", "logs")
    if not HAS_GPU:
        monkeypatch.setattr(loop, "gpu_of", lambda model: model.weights[0].value.device)
        monkeypatch.setattr(batches, "spare_bytes", lambda device: 1e9)
    yield counts
    assert tf.config.experimental.get_synchronous_execution()
    assert not [t.name for t in threading.enumerate() if t.name.startswith("tf_fused_bn")]


def model_of(cls=keras.Model, **options):
    keras.utils.set_random_seed(0)
    x = keras.Input((3,))
    y = L.ReLU()(L.BatchNormalization(momentum=0.5)(L.Dense(4, use_bias=False)(x)))
    model = cls(x, L.Dense(2)(y))
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"], **options)
    return model


class Recorder(C.Callback):
    """Of all that a callback is told, in order."""

    def __init__(self, async_safe=True):
        super().__init__()
        self.async_safe, self.events, self.values = async_safe, [], []
        for name in ("train_batch", "test_batch", "predict_batch", "epoch"):
            setattr(self, f"on_{name}_end", lambda at, logs, name=name: self.note(name, at, logs))

    def note(self, name, at, logs):
        assert threading.current_thread() is self.thread
        self.events.append((name, at, {key: type(value) for key, value in logs.items()}))
        self.values += logs.values()

    def set_model(self, model):
        super().set_model(model)
        self.thread = threading.current_thread()


def assert_like_stock(run, async_safe=True, **options):
    """`run(model, callback)` may return tensors. Returns the events."""
    found = []
    for context in (contextlib.nullcontext, enable):
        model, recorder = model_of(**options), Recorder(async_safe)
        with context(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = run(model, recorder)
        ran_out = sum("ran out of data" in str(warning.message) for warning in caught)
        values = [results or [], recorder.values, model.get_weights(), model.optimizer.iterations]
        found.append((recorder.events, ran_out, tf.nest.flatten(values)))
    stock, ours = found
    assert ours[:2] == stock[:2]
    for a, b in zip(ours[2], stock[2], strict=True):
        assert_close(a, b, 1e-4, 0.1)
    return ours[0]


class Reshuffled(getattr(keras.utils, "PyDataset", object)):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.order, self.rng = np.arange(len(X)), np.random.default_rng(1)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        chosen = self.order[4 * index : 4 * index + 4]
        return X[chosen], Y[chosen]

    def on_epoch_end(self):
        self.order = self.rng.permutation(len(X))


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)


def generator():
    return ((X[i : i + 4], Y[i : i + 4]) for i in itertools.islice(itertools.cycle(range(30)), 25))


SOURCES = {
    "arrays": lambda: dict(x=X, y=Y, sample_weight=WEIGHTS, batch_size=4),
    "dataset": lambda: dict(x=dataset()),
    "of unknown length": lambda: dict(x=dataset().filter(lambda *_: True)),
    "PyDataset": lambda: dict(x=Reshuffled()),
    "with workers": lambda: dict(x=Reshuffled(workers=2)),
    "generator": lambda: dict(x=generator()),
}
# With stock too, it is a race which of these batches a reshuffle reaches.
RACES = {("PyDataset", 4), ("with workers", 4), ("with workers", 12)}


@pytest.mark.parametrize("at_once", [1, 3])
@pytest.mark.parametrize(
    "source, steps", sorted(set(itertools.product(SOURCES, (0, 4, 12))) - RACES)
)
def test_the_same_batches_and_logs(source, steps, at_once, seen):
    def run(model, recorder):
        model.fit(
            **SOURCES[source](),
            epochs=2 if source == "generator" and steps else 1 if source == "generator" else 4,
            steps_per_epoch=steps or None,
            validation_data=dataset().take(4),
            callbacks=[recorder],
            shuffle=False,
            verbose=0,
        )

    assert assert_like_stock(run, steps_per_execution=at_once)
    assert seen["batches"] and seen["logs"]


@pytest.mark.parametrize("at_once", [1, 3])
def test_evaluate_and_predict(at_once, seen):
    def run(model, recorder):
        options = dict(batch_size=4, callbacks=[recorder])
        return model.evaluate(X, Y, **options), model.predict(X, **options)

    assert_like_stock(run, steps_per_execution=at_once)
    assert seen["batches"] >= 14 and seen["logs"] >= 6


class OwnStep(keras.Model):
    def train_step(self, data):
        return {**super().train_step(data), "inner": {"sum": tf.reduce_sum(data[0])}}


def test_a_custom_step_under_xla(seen):
    def run(model, recorder):
        return model.fit(dataset(), epochs=2, callbacks=[recorder], verbose=0).history["sum"]

    assert_like_stock(run, cls=OwnStep, jit_compile=True)
    assert seen["logs"] == 19


@pytest.fixture
def apart(monkeypatch):
    """For each step that the launcher got, whether it started from another thread."""
    usual, found = launcher.Launcher.call, []

    def noted(self, function):
        with mock.patch.object(_tensorflow, "call_on", wraps=_tensorflow.call_on) as call_on:
            results = usual(self, function)
        found.append(call_on.called)
        return results

    monkeypatch.setattr(launcher.Launcher, "call", noted)
    return found


@pytest.mark.parametrize("at_once", [1, 3])
@pytest.mark.parametrize("source", ["arrays", "of unknown length", "PyDataset"])
def test_compiled_steps_start_from_another_thread(source, at_once, apart):
    def run(model, recorder):
        options = dict(epochs=3, validation_data=dataset(), shuffle=False, verbose=0)
        return model.fit(**SOURCES[source](), callbacks=[recorder], **options).history["val_loss"]

    assert_like_stock(run, jit_compile=True, steps_per_execution=at_once)
    assert sum(apart) >= 12


@pytest.mark.parametrize("compiles", [False, True])
def test_only_a_compiled_step_on_a_known_shape_starts_apart(compiles, apart):
    with enable():
        model_of(jit_compile=compiles).fit(dataset(), verbose=0)
    assert apart == [False, *[True] * 6, False] * compiles


class Reshaping(keras.Model):
    """XLA compiles it again for each value of the last input, and fails unless that divides 12."""

    def train_step(self, data):
        x, y, rows = data
        return {**super().train_step((x, y)), "first": tf.reshape(x, [rows, -1])[-1, 0]}


def failing_at(step):
    rows = tf.data.Dataset.from_tensor_slices(np.where(np.arange(10) == step, 5, 2))
    return rows.map(lambda count: (X[:4], Y[:4], count))


@pytest.mark.parametrize("bad", [5, 8, 9])
def test_an_error_in_a_step_that_started_apart(bad, apart):
    data = failing_at(bad)

    def run(model, recorder):
        with pytest.raises(tf.errors.InvalidArgumentError, match="multiple of 5"):
            model.fit(data, callbacks=[recorder], verbose=0)
        assert int(model.optimizer.iterations) == bad
        model.fit(data.take(5), callbacks=[recorder], verbose=0)

    assert len(assert_like_stock(run, cls=Reshaping, jit_compile=True)) == bad + 6
    assert apart[bad - 2]


def test_a_step_that_fails_as_the_data_ends():
    """Two threads then raise at once. A deadlock keeps the GIL, so only faulthandler can end it."""
    model = model_of(Reshaping, jit_compile=True)
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    try:
        for bad in [7, 8, 9] * 10:
            linecache.clearcache()  # TensorFlow's raising then takes longer.
            with enable(), pytest.raises(tf.errors.InvalidArgumentError, match="multiple of 5"):
                model.fit(failing_at(bad).filter(lambda *_: True), verbose=0)
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert int(model.optimizer.iterations) == 240


def test_keras_own_callbacks_do_not_hold_the_steps_up(seen, tmp_path):
    pytest.importorskip("tensorboard")

    def run(model, _):
        callbacks = [
            C.ModelCheckpoint(tmp_path / "m.keras"),
            C.BackupAndRestore(tmp_path / "backup"),
            C.TensorBoard(tmp_path),
            C.EarlyStopping("loss", min_delta=9),
        ]
        return model.fit(dataset(), epochs=5, callbacks=callbacks, verbose=1).history["loss"]

    assert_like_stock(run)
    assert seen["logs"] == 19


class Meddler(C.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.1 / (1 + batch)

    def on_train_batch_end(self, batch, logs=None):
        self.read = [*getattr(self, "read", []), self.model.get_weights()]
        self.model.stop_training = batch == 2

    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = epoch == 2


def test_a_callback_that_looks_at_batches_gets_stocks_timing(seen, caplog):
    """It stops each epoch early, and the next goes on with the batches that were fetched."""

    def run(model, recorder):
        callbacks = [meddler := Meddler(), recorder]
        model.fit(dataset().repeat(), steps_per_epoch=6, epochs=9, callbacks=callbacks, verbose=0)
        return meddler.read

    with caplog.at_level(logging.INFO, "tf_fused_bn"):
        assert len(assert_like_stock(run)) == 12
    assert seen["batches"] and not seen["logs"] and "since Meddler looks at batches" in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: C.TerminateOnNaN(),
        lambda folder: C.ModelCheckpoint(folder / "m.keras", save_freq=50),
        lambda folder: C.LambdaCallback(on_batch_end=lambda *_, **__: None),
        lambda folder: type("Own", (C.ProgbarLogger,), {})(),
    ],
)
def test_other_callbacks_that_look_at_batches(make, seen, tmp_path):
    with enable():
        model_of().fit(dataset(), callbacks=[make(tmp_path)], verbose=0)
    assert seen["batches"] and not seen["logs"]


def test_nan_ends_training_at_the_same_step():
    def run(model, _):
        model.fit(
            X,
            np.where(np.arange(38)[:, None] == 21, np.nan, Y),
            4,
            shuffle=False,
            callbacks=[C.TerminateOnNaN()],
            verbose=0,
        )
        return int(model.optimizer.iterations)

    with enable():
        assert run(model_of(), None) == 6


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("at_once", [1, 4])
def test_an_error_in_the_data(at_once, compiles):
    def spoil(index, batch):
        return tf.debugging.check_numerics(batch[0] / tf.cast(index - 6, "float32"), "bad"), batch[
            1
        ]

    def run(model, recorder):
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
            model.fit(dataset().enumerate().map(spoil), callbacks=[recorder], verbose=0)
        assert int(model.optimizer.iterations) == 6

    if at_once == 1:
        assert_like_stock(run, jit_compile=compiles)
    else:  # Stock's loop is then a graph, in which the error races with the steps before it.
        with enable():
            run(model_of(steps_per_execution=at_once, jit_compile=compiles), Recorder())


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_in_a_callback(error):
    def fail(batch, logs):
        if batch == 5:
            raise error

    def run(model, recorder):
        with pytest.raises(error):
            model.fit(dataset(), callbacks=[recorder, C.LambdaCallback(on_train_batch_end=fail)])
        model.compile(keras.optimizers.SGD(0.01), "mae")
        model.fit(dataset(), callbacks=[recorder], verbose=0)

    assert len(assert_like_stock(run, async_safe=False)) == 6 + 11


@pytest.mark.parametrize("compiles", [False, True])
def test_ctrl_c_while_logs_are_unread(compiles, monkeypatch):
    usual, calls = batches.Batches.__next__, itertools.count(1)

    def interrupted(self):
        batch = usual(self)
        if next(calls) == 6:
            raise KeyboardInterrupt
        return batch

    monkeypatch.setattr(batches.Batches, "__next__", interrupted)
    monkeypatch.setattr(logs, "_read", lambda value: time.sleep(0.05) or value)
    model, recorder = model_of(jit_compile=compiles), Recorder()
    with enable(), pytest.raises(KeyboardInterrupt):
        model.fit(dataset(), callbacks=[recorder], verbose=0)
    assert [at for _, at, _ in recorder.events] == [*range(5)] and model.optimizer.iterations == 5


@pytest.mark.parametrize("steps", [None, 4])
def test_nothing_is_fetched_past_the_epoch(steps, seen):
    counts = []
    note = C.LambdaCallback(on_epoch_end=lambda *_: counts.append(seen["batches"]))
    with enable():
        model_of().fit(dataset(), epochs=2, steps_per_epoch=steps, callbacks=[note], verbose=0)
    assert counts == ([4, 8] if steps else [10, 20])


@pytest.mark.parametrize("room", [0, 1e9])
def test_no_batch_waits_on_the_device_where_memory_is_short(room, monkeypatch):
    copies = []
    monkeypatch.setattr(batches, "spare_bytes", lambda device: room)
    monkeypatch.setattr(batches, "copied", lambda value: copies.append(1) or value)
    assert_like_stock(lambda model, _: model.fit(dataset(), verbose=0).history["loss"])
    assert len(copies) == (18 if room else 0)


def test_a_batch_is_copied_all_at_once(monkeypatch):
    """One after the other, each copy would wait for one more step."""
    together = threading.Barrier(2, timeout=20)
    monkeypatch.setattr(batches, "copied", lambda value: (together.wait(), value)[1])
    assert_like_stock(lambda model, _: model.fit(dataset(), verbose=0).history["loss"])


@pytest.mark.parametrize("dtype", "uint8 int16 int32 uint64 float16 bfloat16 float64".split())
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
def test_every_kind_of_number_is_copied(dtype, shape):
    with tf.device("CPU"):
        value = tf.cast(np.arange(1, 1 + np.prod(shape)).reshape(shape), dtype)
    device = loop.gpu_of(model_of())
    copy = batches._sent(batches._pinned(value), device)
    assert copy.dtype == value.dtype and copy.device == device
    assert np.array_equal(copy.numpy(), value.numpy())


@pytest.mark.parametrize("room", [0, 1e9])
def test_a_generator_that_refills_one_buffer(room, monkeypatch):
    monkeypatch.setattr(batches, "spare_bytes", lambda device: room)
    memory = np.zeros(64, "float32")
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:12].reshape(4, 3)  # Aligned, so it is shared.

    def generate():
        for start in range(0, 36, 4):
            buffer[:] = X[start : start + 4]
            yield buffer, Y[start : start + 4]

    specs = tf.TensorSpec([4, 3]), tf.TensorSpec([4, 2])
    options = tf.data.Options()
    options.autotune.enabled = False  # Or tf.data would fetch ahead for stock too.
    data = tf.data.Dataset.from_generator(generate, output_signature=specs).with_options(options)
    assert_like_stock(
        lambda model, _: model.fit(data, steps_per_epoch=9, verbose=0).history["loss"]
    )


def test_strings_cannot_be_pinned():
    with pytest.raises(tf.errors.InvalidArgumentError, match="x is string"):
        batches.raw_ops.fused_batch_norm_pinned_copy(["a"])


@pytest.mark.skipif(not HAS_GPU, reason="only a GPU has a limit")
def test_the_room_on_a_gpu():
    device = loop.gpu_of(model_of())
    before = batches.spare_bytes(device)
    tf.zeros([tf.config.experimental.get_memory_info(device)["peak"] + 2**28], "uint8")
    assert 2**28 < batches.spare_bytes(device) <= before - 0.9 * 2**28


def test_a_step_function_of_the_users_own_keeps_its_iterator(seen):
    """As in the example that release 0.3 had users copy."""

    def run(model, recorder):
        model.make_train_function()
        usual = model.train_function
        model.train_function = lambda it: usual([next(it), *itertools.islice(it, 2)])
        model.fit(dataset(), epochs=2, callbacks=[recorder], verbose=0)

    assert_like_stock(run, steps_per_execution=3)
    assert seen == {"batches": 0, "logs": 0}


@pytest.mark.parametrize("why", ["skipped", "disabled", "eager", "no norm"])
def test_where_the_loop_stays_stock(why, seen, monkeypatch):
    monkeypatch.setenv("FUSED_BN_SKIP", "loop" if why == "skipped" else "")
    model = model_of(run_eagerly=why == "eager")
    with enable():
        model.train_on_batch(X, Y)
        if why == "disabled":
            disable()
        if why == "no norm":
            (model := keras.Sequential([keras.Input((3,)), L.Dense(2)])).compile("sgd", "mse")
        model.fit(dataset(), verbose=0)
    assert seen == {"batches": 0, "logs": 0}
