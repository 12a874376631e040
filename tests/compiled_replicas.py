"""`jit_compile=True` under a strategy, beside stock without XLA. Run in new processes."""

import contextlib
import tempfile
import warnings

import numpy as np
import tensorflow as tf

import tf_fused_bn
from tests.models import L
from tests.support import assert_close, fusions, live_ops
from tf_fused_bn._keras import keras

O = keras.optimizers  # noqa: E741
RNG = np.random.default_rng(0)
X, Y, WEIGHTS = (RNG.uniform(size=(27, *shape)).astype("float32") for shape in ([3], [2], []))


def network(first=None, cls=keras.Model, **settings):
    x = keras.Input((3,))
    y = L.Dense(4, use_bias=False, kernel_regularizer="l2")(first(x) if first else x)
    y = L.ReLU()(L.BatchNormalization(momentum=0.5, **settings)(y))
    y = L.BatchNormalization(trainable=False)(L.Dense(4)(y))
    return cls(x, {"a": L.Dense(2, name="a")(y), "b": L.Dense(2, name="b", trainable=False)(y)})


def compiled(strategy, optimizer, compiles, make=network):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = make()
        losses, metrics = {"a": "mse", "b": "mae"}, {"a": ["mae"]}
        model.compile(optimizer(), losses, weighted_metrics=metrics, jit_compile=compiles)
    return model


def batches(x=X, size=8):
    """The last has 3, so the replicas' are uneven."""
    y, weights = Y[: len(x)], WEIGHTS[: len(x)]
    return tf.data.Dataset.from_tensor_slices((x, {"a": y, "b": y}, weights)).batch(size)


def copies(strategy, variables):
    return [[v.numpy() for v in strategy.experimental_local_results(w.value)] for w in variables]


def results(strategy, model, data):
    history = model.fit(data, epochs=2, verbose=0).history
    logs = model.evaluate(data, return_dict=True, verbose=0)
    state = copies(strategy, [*model.weights, *model.optimizer.variables])
    return history, logs, model.predict(X, 8, verbose=0), state


def programs(strategy, model):
    """The graphs that XLA compiles in a training step."""
    (batch, *_) = strategy.experimental_distribute_dataset(batches())
    step = tf.function(lambda data: strategy.run(model.train_step, [data]), autograph=False)
    graph = step.get_concrete_function(batch).graph
    calls = [op for op in graph.get_operations() if "_XlaMustCompile" in op.node_def.attr]
    return [
        graph._get_function(op.get_attr("f").name).graph
        for op in calls
        if op.get_attr("_XlaMustCompile")
    ]


def assert_same(found, wanted, name):
    tf.nest.map_structure(lambda a, b: assert_close(a, b, 2e-4, 0.01, name), found, wanted)


def assert_in_step(strategy, model):
    for own in copies(strategy, [*model.trainable_weights, *model.optimizer.variables]):
        assert np.isfinite(own).all() and all(np.array_equal(copy, own[0]) for copy in own)


OPTIMIZERS = {
    "momentum and clipnorm": lambda: O.SGD(0.1, 0.9, clipnorm=0.05),
    "AdamW and global_clipnorm": lambda: O.AdamW(0.01, 0.5, global_clipnorm=0.1),
    "RMSprop, clipvalue and a schedule": lambda: O.RMSprop(
        O.schedules.CosineDecay(0.01, 9), clipvalue=0.05
    ),
    "EMA": lambda: O.Adam(0.01, use_ema=True, ema_momentum=0.5),
    "loss scaling": lambda: O.LossScaleOptimizer(O.SGD(0.1, clipnorm=0.05), dynamic_growth_steps=3),
}


def check_like_stock(strategy, names=("AdamW and global_clipnorm", "loss scaling")):
    local = len(strategy.extended.worker_devices)
    for name in names:
        wanted = results(strategy, compiled(strategy, OPTIMIZERS[name], False), batches())
        with tf_fused_bn.enable(), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*XLA|.*jit_compile")
            model = compiled(strategy, OPTIMIZERS[name], True)
            assert_same(results(strategy, model, batches()), wanted, name)
            graphs = programs(strategy, model)
        updates = local * (strategy.num_replicas_in_sync > 1)
        assert sorted(map(fusions, graphs)) == [[]] * updates + [["relu"]] * local
        ours = [op for g in graphs for op in live_ops(g) if op.type.startswith("FusedBatchNormEx")]
        assert not any(op.get_attr("shares_device") for op in ours)
        assert_in_step(strategy, model)


def check_more_optimizers(strategy):
    check_like_stock(
        strategy, ["momentum and clipnorm", "RMSprop, clipvalue and a schedule", "EMA"]
    )


def check_accumulation(strategy):
    """Two batches of 8 on the replicas make the update that one of 16 does, where no norm trains."""
    make = lambda: network(trainable=False)  # noqa: E731
    stock = compiled(strategy, lambda: O.Adam(0.01), False, make)
    stock.fit(batches(X[:16], 16), epochs=3, verbose=0)
    with tf_fused_bn.enable():
        model = compiled(strategy, lambda: O.Adam(0.01, gradient_accumulation_steps=2), True, make)
        model.fit(batches(X[:16]), epochs=3, verbose=0)
    assert_same(model.get_weights(), stock.get_weights(), "accumulation")
    assert_in_step(strategy, model)


def check_one_replica(strategy):
    one = tf.distribute.MirroredStrategy(strategy.extended.worker_devices[:1])
    check_like_stock(one, ["loss scaling"])
    check_accumulation(one)
    with tf_fused_bn.enable():
        assert compiled(one, O.SGD, True).jit_compile


def check_an_overflow_on_one_replica(strategy):
    x = np.concatenate([X[:7], [[np.inf] * 3]]).astype("float32")
    with tf_fused_bn.enable():
        model = compiled(
            strategy, lambda: O.LossScaleOptimizer(O.SGD(0.1, clipvalue=1), 64.0), True
        )
        before = [weight.numpy() for weight in model.trainable_weights]
        model.fit(batches(x), verbose=0)
    assert model.optimizer.dynamic_scale.numpy() == 32
    assert all(map(np.array_equal, before, model.trainable_weights))
    assert_in_step(strategy, model)


def check_an_empty_replica(strategy):
    """Stock's norm would turn that replica's statistics into NaN, so ours without XLA is the peer."""
    with tf_fused_bn.enable():
        found, wanted = (
            results(strategy, compiled(strategy, lambda: O.SGD(0.1), compiles), batches(X[:17]))
            for compiles in (True, False)
        )
    assert_same(found, wanted, "an empty replica")


def check_dropout(strategy):
    """With the same batch on each replica, the statistics differ only if the masks do."""

    def differ(compiles):
        model = compiled(strategy, lambda: O.SGD(0.1), compiles, lambda: network(L.Dropout(0.5)))
        model.fit(batches(np.tile(X[:4], (2, 1))), epochs=2, verbose=0)
        assert_in_step(strategy, model)
        ((first, second),) = copies(strategy, [w for w in model.weights if "mean" in w.name][:1])
        return not np.array_equal(first, second)

    wanted = differ(False)
    with tf_fused_bn.enable():
        assert differ(True) == wanted


def check_resuming(strategy):
    with tf_fused_bn.enable(), tempfile.TemporaryDirectory() as folder:
        model = compiled(strategy, OPTIMIZERS["AdamW and global_clipnorm"], True)
        model.fit(batches(), verbose=0)
        model.save(f"{folder}/m.keras")
        with strategy.scope():
            loaded = keras.models.load_model(f"{folder}/m.keras")
        for each in (model, loaded):
            each.fit(batches(), verbose=0)
        assert len(programs(strategy, loaded)) == 4
    assert_same(*(copies(strategy, m.trainable_weights) for m in (loaded, model)), "resumed")


def compare_with_one_device(strategy):
    """Stock's `fit` fails between workers. With frozen norms, they add up to one device."""
    make, data = lambda: network(trainable=False), batches(X[:24])  # noqa: E731
    optimizer = lambda: O.LossScaleOptimizer(O.AdamW(0.01, 0.5, use_ema=True))  # noqa: E731
    alone = tf.distribute.get_strategy()
    *wanted, _ = results(alone, stock := compiled(alone, optimizer, False, make), data)
    with tf_fused_bn.enable():
        *found, _ = results(strategy, model := compiled(strategy, optimizer, True, make), data)
        assert len(programs(strategy, model)) == 2
    assert_same([found, model.get_weights()], [wanted, stock.get_weights()], "workers")


class OwnStep(keras.Model):
    def train_step(self, data):
        return super().train_step(data)


def on_the_host(x):
    return tf.ensure_shape(tf.numpy_function(np.sqrt, [x], x.dtype), x.shape)


def embedded(x):
    return L.Flatten()(L.Embedding(2, 2)(keras.ops.cast(x > 0.5, "int32")))


FALLBACKS = {
    "train_step .* the model's own": lambda: network(cls=OwnStep),
    "a synchronized batch norm": lambda: network(synchronized=True),
    "sparse gradients": lambda: network(embedded),
    "XLA lacks the op PyFunc": lambda: network(L.Lambda(on_the_host, output_shape=(3,))),
}


def check_fallbacks(strategy):
    for cause, make in FALLBACKS.items():
        weights = []
        for context, compiles in ((contextlib.nullcontext, False), (tf_fused_bn.enable, True)):
            with context(), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("ignore")
                warnings.filterwarnings("always", f".*{cause}")
                model = compiled(strategy, lambda: O.SGD(0.1), compiles, make)
                model.fit(batches(X[:24]), epochs=2, verbose=0)
            assert len(caught) == compiles, cause
            weights.append(copies(strategy, model.weights))
        assert_same(*weights, cause)


CHECKS = [name for name in dir() if name.startswith("check_")]
