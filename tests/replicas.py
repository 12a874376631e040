"""Run in new processes: a strategy must be made before TensorFlow's first op."""

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute import values
from tensorflow.python.eager import context

import tf_fused_bn
from tests.support import RUNNERS, assert_close, fusions, live_ops, nodes, random_inputs
from tf_fused_bn import _tensorflow
from tf_fused_bn._keras import keras
from tf_fused_bn._ops import operands
from tf_fused_bn._report import stages
from tf_fused_bn._trace import lowering


def _step(layer, x, side, dy, second_order):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as tape:
            tape.watch([x, side])
            y = layer([x, side], training=True)
        dx, dz, *parameters = tape.gradient(y, [x, side, *layer.trainable_weights], dy)
        penalty = tf.reduce_sum(dx**2)
    return [y, dx, dz] + ([outer.gradient(penalty, x)] if second_order else []), parameters


def compare_with_one_device(strategy, split, activation, compiled, offset=0.0, second_order=False):
    inputs = random_inputs((7, 3, 5), add=True)
    tensors = inputs["x"] + offset, inputs["side_input"], tf.cos(inputs["x"])
    settings = dict(activation=activation, momentum=0.5, bessel=True, synchronized=True)
    single = tf_fused_bn.FusedBatchNormalization(**settings)
    wanted, wanted_parameters = _step(single, *tensors, second_order)
    with strategy.scope():
        layer = tf_fused_bn.FusedBatchNormalization(**settings)
        layer.build(tensors[0].shape)

    def share(context):
        return [t[:split] if context.replica_id_in_sync_group == 0 else t[split:] for t in tensors]

    def run(shares):
        found, parameters = strategy.run(
            lambda given: _step(layer, *given, second_order), (shares,)
        )
        return [strategy.gather(f, 0) for f in found], [
            strategy.reduce("SUM", p, None) for p in parameters
        ]

    found, parameters = (tf.function(run) if compiled else run)(
        strategy.experimental_distribute_values_from_function(share)
    )
    for a, b in zip(
        found + parameters + layer.get_weights(),
        wanted + wanted_parameters + single.get_weights(),
        strict=True,
    ):
        assert_close(a, b, 1e-5)


def check_all(strategy):
    compare_with_one_device(strategy, 1, "relu", compiled=True, offset=1e6)
    compare_with_one_device(strategy, 0, "silu", compiled=True)
    compare_with_one_device(strategy, 7, None, compiled=False)
    compare_with_one_device(strategy, 3, "relu", compiled=True, second_order=True)


def check_forward_mode(strategy):
    x = random_inputs((8, 5))["x"]
    with strategy.scope():
        norm = keras.layers.BatchNormalization(synchronized=True)
        norm.build(x.shape)

    def step(x):
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            y = tf.nn.relu(norm(x, training=True))
        return accumulator.jvp(y)

    def tangents():
        halves = strategy.experimental_distribute_values_from_function(
            lambda context: x[context.replica_id_in_sync_group :: 2]
        )
        return [
            strategy.gather(run(lambda: strategy.run(step, (halves,)))(), 0)
            for run in (RUNNERS["eager"], RUNNERS["graph"])
        ]

    wanted = tangents()
    with tf_fused_bn.enable():
        assert_close(tangents(), wanted, 1e-5)


def check_fit(strategy):
    def build(synchronized=True):
        keras.utils.set_random_seed(0)
        norm = keras.layers.BatchNormalization(synchronized=synchronized, momentum=0.5)
        model = keras.Sequential(
            [
                keras.Input((3,)),
                keras.layers.Dense(4),
                norm,
                keras.layers.ReLU(),
                keras.layers.Dense(4),
            ]
        )
        model.compile("sgd", "mse")
        return model

    def fit(model):
        x = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
        model.fit(x, np.ones((16, 4)), batch_size=8, epochs=2, shuffle=False, verbose=0)
        return model.get_weights()

    wanted = fit(build())
    with strategy.scope():
        to_fuse, synchronized, local, stock_local = map(build, (True, True, False, False))
    pairs = [(fit(tf_fused_bn.fuse(to_fuse)), wanted)]
    wanted_local = fit(stock_local)
    with strategy.scope():
        lean, lean_local = build(True), build(False)
    with tf_fused_bn.enable(recompute=True):
        pairs += [(fit(lean), wanted), (fit(lean_local), wanted_local)]
        for model in (lean, lean_local):
            batch = tf.ones([4, 3]), tf.ones([4, 4])
            run = tf.function(lambda m, batch: strategy.run(m.train_step, [batch]))
            ops = live_ops(run.get_concrete_function(model, batch).graph)
            assert len({op.device for op in ops if op.type == "FusedBatchNormExReplay"}) == 2
    with tf_fused_bn.enable():
        pairs += [(fit(synchronized), wanted), (fit(local), wanted_local)]
        for model in (synchronized, local):
            run = tf.function(lambda m: strategy.run(m, [tf.ones([4, 3])], {"training": True}))
            with stages.logged() as lines:
                graph = run.get_concrete_function(model).graph
            assert "fused 1 of 1 norms" in lines[0]
            ours = [op for op in live_ops(graph) if operands.gives_y(op)]
            assert all(operands.is_phase(op) == (model is synchronized) for op in ours)
            assert fusions(graph) == ["relu"] * 2 and len({op.device for op in ours}) == 2
            assert not any(op.get_attr("shares_device") for op in ours)
    for found, right in pairs:
        for a, b in zip(found, right, strict=True):
            assert_close(a, b, 1e-5, 1)


def check_sharing(strategy):
    """Which calls keep to the kernels that can run beside an all-reduce."""
    with strategy.scope():
        first, second = norms = [keras.layers.BatchNormalization() for _ in range(2)]
        for norm in norms:
            norm.build((None, 3))

    def add_up(value):
        """As between GPUs. Between the CPUs of one process, a strategy only copies."""
        return tf.raw_ops.CollectiveReduceV2(
            input=value,
            group_size=2,
            group_key=1,
            instance_key=1,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
        )

    def step(x, early, reduce=add_up):
        with tf.GradientTape() as tape:
            y = second(between := first(x, training=True), training=True)
        gradients = tape.gradient(y, [first.gamma, second.gamma])
        parts = {"none": [], "forward": [between], "backward": gradients[1:]}[early]
        return [reduce(value) for value in (*parts, tf.stack(gradients))]

    def sharing(function):
        with tf_fused_bn.enable():
            graph = (
                tf.function(function, autograph=False).get_concrete_function(tf.ones([4, 3])).graph
            )
        ours = [op for op in graph.get_operations() if op.type.startswith("FusedBatchNorm")]
        return [op.get_attr("shares_device") for op in ours if not op.device.endswith(":1")]

    def replicated(*settings):
        return sharing(lambda x: strategy.run(lambda: step(x, *settings)))

    # Forward through the first and the second, and then backward through the second and the first.
    assert replicated("none") == [False] * 4
    assert replicated("forward") == [False, True, True, True]
    assert replicated("backward") == [False, False, False, True]
    assert replicated("backward", tf.function(add_up)) == [False, False, False, True]
    assert strategy.run(lambda: all(sharing(lambda x: step(x, "none")))) is True


def check_batch_sizes(strategy):
    """Each of two replicas gets half, whether or not TensorFlow can tell how many that is."""
    rows = tf.data.Dataset.range(30)
    hidden = tf.data.Dataset.from_generator(list, output_signature=tf.TensorSpec([None]))
    _tensorflow.note_batch_size(hidden, 12)
    for data in (
        strategy.experimental_distribute_dataset(rows.batch(12)),
        strategy.experimental_distribute_dataset(hidden),
        strategy.distribute_datasets_from_function(lambda _: rows.batch(6)),
    ):
        assert _tensorflow.batch_size_of(data) == _tensorflow.batch_size_of(iter(data)) == 6


def check_export(strategy):
    """A synchronized training step, whose replicas have uneven batches."""
    norm = keras.layers.BatchNormalization(synchronized=True)
    with strategy.scope():
        norm.build((None, 3, 5))
    inputs = random_inputs((7, 3, 5), add=True)

    def on_replica(x, side):
        with tf.GradientTape() as tape:
            tape.watch([x, side])
            loss = tf.sin(tf.nn.relu(norm(x, training=True) + side))
        return loss, *tape.gradient(loss, [x, side, *norm.trainable_weights])

    @tf.function
    def step(x, side):
        results = strategy.run(
            on_replica, [values.PerReplica(tf.split(v, [2, 5])) for v in (x, side)]
        )
        return [tf.concat(strategy.experimental_local_results(v), 0) for v in results]

    batch = inputs["x"], inputs["side_input"]
    with tf_fused_bn.enable():
        concrete = step.get_concrete_function(*batch)
    assert fusions(concrete.graph) == ["add+relu"] * 2
    graph_def = concrete.graph.as_graph_def()
    lowering.lower(graph_def, concrete.graph)  # No export takes both replicas' variables.
    assert "FusedBatchNorm" not in str({node.op for node in nodes(graph_def)})

    for function in graph_def.library.function:
        context.context().add_function_def(function)

    def imported(*inputs):
        given = dict(zip([value.name for value in concrete.inputs], inputs, strict=True))
        return tf.graph_util.import_graph_def(graph_def, given, [v.name for v in concrete.outputs])

    lowered = tf.function(imported, autograph=False)(*batch, *concrete.captured_inputs)
    for found, wanted in zip(lowered, concrete(*batch), strict=True):
        assert_close(found, wanted, 1e-5, 1)
