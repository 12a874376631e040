"""However and whenever a function was traced under enable(), it leaves in stock ops."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.python.eager import context
from tensorflow.python.framework import convert_to_constants

import tf_fused_bn
from tests.models import L, randomize, residual_network
from tests.support import assert_close, fusions, nodes, run_python
from tests.traced import Unit, X, pad, pool
from tf_fused_bn import enable
from tf_fused_bn._keras import keras
from tf_fused_bn._ops import names

SPEC = tf.TensorSpec(X.shape)


def our_ops(graph_def):
    ours = {*names.BATCH_NORMS, *names.CONVERSIONS, "XlaOptimizationBarrier"}
    return {node.op for node in nodes(graph_def)} & ours


def stored_ops(folder):
    stored = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    (graph,) = stored.meta_graphs
    listed = {op.name for op in graph.meta_info_def.stripped_op_list.op}
    return our_ops(graph.graph_def) | listed & set(names.BATCH_NORMS)


def module_of(*layers):
    module = tf.Module()
    module.weights = [getattr(w, "_value", w) for layer in layers for w in layer.weights]
    return module


def traced_earlier():
    """A fused concrete function, once enable() is off again, and a module with its variables."""
    layer = Unit()
    layer(X)
    randomize(layer)
    function = tf.function(lambda x: {"y": layer(x, training=False)})
    with enable():
        concrete = function.get_concrete_function(SPEC)
    assert fusions(concrete.graph)
    return concrete, module_of(layer)


class Inner(keras.Model):
    def __init__(self):
        super().__init__()
        self.unit = Unit()
        self.traced = tf.function(lambda x: self.unit(x), input_signature=[SPEC])

    def call(self, x):
        return self.traced(x)


def test_exporting_a_model_leaves_its_functions_fused(tmp_path):
    model, functional = Inner(), randomize(residual_network())
    model.unit(X)
    with enable():
        wanted = model(X)
        model.export(str(tmp_path))
        assert fusions(model.traced.get_concrete_function().graph)
        lite = tf.lite.TFLiteConverter.from_keras_model(functional).convert()
    assert not stored_ops(tmp_path) and b"FusedBatchNormEx" not in lite
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.serve(X), wanted, 1e-5)


def test_a_function_that_an_export_traced_first_is_fused_later(tmp_path):
    layer = Unit()
    layer(X)
    module = module_of(layer)
    module.function = tf.function(lambda x: layer(x), input_signature=[SPEC])
    with enable():
        tf.saved_model.save(module, str(tmp_path))
        assert fusions(module.function.get_concrete_function().graph)
    assert not stored_ops(tmp_path)


def test_concrete_signatures_load_and_fine_tune_where_we_are_not_imported(tmp_path):
    concrete, module = traced_earlier()
    tf.saved_model.save(module, str(tmp_path), signatures=concrete)
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = concrete(X)["y"]
    np.savez(tmp_path / "io.npz", x=X, y=y, dx=tape.gradient(y, X))
    run_python(
        """
        import sys, numpy as np, tensorflow as tf
        io, loaded = np.load(sys.argv[1] + "/io.npz"), tf.saved_model.load(sys.argv[1])
        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(io["x"]))
            y = loaded.signatures["serving_default"](x)["y"]
        np.testing.assert_allclose([y, tape.gradient(y, x)], [io["y"], io["dx"]], atol=1e-5)
        assert "tf_fused_bn" not in sys.modules
    """,
        tmp_path,
    )
    assert not stored_ops(tmp_path) and fusions(concrete.graph)


def test_an_archive_takes_a_function_that_was_called_before(tmp_path):
    layer, archive = Unit(), keras.export.ExportArchive()
    layer(X)
    function = tf.function(lambda x: layer(x), input_signature=[SPEC])
    with enable():
        wanted = function(X)
        archive.track(layer)
        archive.add_endpoint("serve", function)
        archive.write_out(str(tmp_path))
    assert not stored_ops(tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.serve(X), wanted, 1e-5)


BLOCKS = {
    "add+relu": lambda v, x: tf.nn.relu(v + x),
    "add+mish": lambda v, x: keras.activations.mish(v + x),
    "relu6+add": lambda v, x: tf.nn.relu6(v) + x,
    "relu": lambda v, x: tf.nn.relu(v),
    "norm": lambda v, x: v,
    "relu+pool": lambda v, x: pool(pad(tf.nn.relu(v)), padding="VALID"),
}


@pytest.mark.parametrize("training, compiles", [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("kind", BLOCKS)
def test_a_whole_training_step(kind, training, compiles, tmp_path):
    layer = Unit(L.BatchNormalization(momentum=0.5, scale=kind != "relu"))
    layer(X)
    module = module_of(randomize(layer))

    @tf.function(jit_compile=compiles)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.sin(BLOCKS[kind](layer.norm(layer.conv(x), training=training), x))
        results = loss, *tape.gradient(loss, [x, *layer.trainable_weights])
        return {
            f"r{i}": value for i, value in enumerate((*results, *map(tf.identity, module.weights)))
        }

    with enable():
        concrete = step.get_concrete_function(SPEC)
    assert fusions(concrete.graph) == [kind]
    tf.saved_model.save(module, str(tmp_path), signatures=concrete)
    assert not stored_ops(tmp_path)
    found = tf.saved_model.load(str(tmp_path)).signatures["serving_default"](X)
    for name, wanted in concrete(X).items():
        assert_close(found[name], wanted, 3e-5, 3, name)


def in_a_branch(concrete):
    return tf.function(
        lambda x: tf.cond(x[0, 0, 0, 0] < 9, lambda: concrete(x), lambda: {"y": x})
    ).get_concrete_function(SPEC)


@pytest.mark.parametrize("around", [lambda concrete: concrete, in_a_branch])
def test_freezing(around):
    inner, _ = traced_earlier()
    concrete = around(inner)
    wanted = concrete(X)["y"]
    frozen = convert_to_constants.convert_variables_to_constants_v2(concrete, False)
    assert not our_ops(frozen.graph.as_graph_def())
    assert_close(tf.nest.flatten(frozen(X))[0], wanted, 1e-5)
    # The process's own functions are still ours.
    for function in concrete.graph.as_graph_def().library.function:
        registered = context.get_function_def(function.signature.name)
        assert [n.op for n in registered.node_def] == [n.op for n in function.node_def]


@pytest.mark.parametrize("has_owner", [False, True])
def test_litert_from_concrete_functions(has_owner):
    concrete, module = traced_earlier()
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [concrete], module if has_owner else None
    )
    interpreter = tf.lite.Interpreter(model_content=converter.convert())
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X)
    interpreter.invoke()
    found = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    assert_close(found, concrete(X)["y"], 1e-5)


def test_onnx_from_a_concrete_function():
    import onnxruntime
    import tf2onnx

    concrete, _ = traced_earlier()
    model, _ = tf2onnx.convert.from_function(tf.function(lambda x: concrete(x)), [SPEC])
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X.numpy()})
    assert_close(found, concrete(X)["y"], 1e-5)


@pytest.mark.parametrize("is_traced_earlier", [False, True])
def test_a_worker_of_the_data_service(is_traced_earlier):
    with tf.device("CPU"):  # TensorFlow cannot send a variable that is on a GPU.
        concrete, _ = traced_earlier()
        layer = Unit()
        layer(X)
    function = (lambda x: concrete(x)["y"]) if is_traced_earlier else lambda x: layer(x)
    with tf.device("CPU"), enable():
        dataset = tf.data.Dataset.from_tensors(X).map(function)
    assert not our_ops(tf.compat.v1.GraphDef.FromString(dataset._as_serialized_graph().numpy()))
    if tf.config.list_logical_devices("GPU"):
        pytest.skip("In a process with a GPU, TensorFlow's service fails even for a stock dataset.")
    dispatcher = tf.data.experimental.service.DispatchServer()
    config = tf.data.experimental.service.WorkerConfig(dispatcher.target.partition("://")[2])
    worker = tf.data.experimental.service.WorkerServer(config)
    served = dataset.apply(
        tf.data.experimental.service.distribute("parallel_epochs", dispatcher.target)
    )
    for source in (dataset, served):
        (found,) = source
        assert_close(found, function(X), 1e-5)
    worker.stop()


def litert_ops(block, trains, compiles, setting, folder):
    """The Flex ops of a converted signature, or in inference all its ops."""
    keras.utils.set_random_seed(0)
    layer = Unit()
    layer(X)

    @tf.function(jit_compile=compiles)
    def signature(x):
        with tf.GradientTape() as tape:
            y = block(layer.norm(layer.conv(x), training=trains), x)
            loss = tf.reduce_sum(y * y)
        if trains:
            weights = layer.trainable_weights
            for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
                weight.assign_sub(0.01 * gradient)
        return {"y": y}

    with setting():
        concrete = signature.get_concrete_function(SPEC)
    tf.saved_model.save(module_of(randomize(layer)), str(folder), signatures=concrete)
    assert not stored_ops(folder)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    converter.target_spec.supported_ops.add(tf.lite.OpsSet.SELECT_TF_OPS)
    converter.allow_custom_ops = True
    model = schema.ModelT.InitFromPackedBuf(converter.convert())
    if trains:
        return {code.customCode for code in model.operatorCodes} - {None}
    return [(code.builtinCode, code.customCode) for code in model.operatorCodes]


LITERT_BLOCKS = {
    **BLOCKS,
    "tanh": lambda v, x: tf.tanh(v),
    "gelu": lambda v, x: keras.activations.gelu(v),
    "gelu by erf": lambda v, x: 0.5 * v * (1 + tf.math.erf(v * 0.5**0.5)),
    "gelu_tanh": lambda v, x: keras.activations.gelu(v, True),
    "silu": lambda v, x: tf.nn.silu(v),
    "hard_silu": lambda v, x: v * tf.nn.relu6(v + 3) * (1 / 6),
    "leaky_relu": lambda v, x: tf.nn.leaky_relu(v),
    "elu": lambda v, x: tf.nn.elu(v),
    "gate": lambda v, x: v * tf.sigmoid(tf.reduce_mean(v, (1, 2), keepdims=True)),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("kind", LITERT_BLOCKS)
def test_litert_needs_no_op_that_stocks_export_lacks(kind, trains, tmp_path):
    compiles = kind in ("relu", "add+relu")
    stock, ours = (
        litert_ops(LITERT_BLOCKS[kind], trains, compiles, setting, tmp_path / str(index))
        for index, setting in enumerate([contextlib.nullcontext, enable])
    )
    if b"Erfc" in stock:  # No runtime has that, so stock's export does not run at all.
        stock.add(b"FlexErf")
    assert ours <= stock if trains else ours == stock


def test_our_functions_leave_in_stock_ops_when_frozen():
    def function(x):
        y, _, variance = tf_fused_bn.fused_batch_norm(x, None, None, activation="relu")
        inverse = tf_fused_bn.variance_to_inv_variance(variance, 0.1)
        return y, inverse, tf_fused_bn.inv_variance_to_variance(inverse, 0.1, 5)

    concrete = tf.function(function).get_concrete_function(SPEC)
    frozen = convert_to_constants.convert_variables_to_constants_v2(concrete)
    assert not our_ops(frozen.graph.as_graph_def())
    for found, wanted in zip(frozen(X), concrete(X), strict=True):
        assert_close(found, wanted, 1e-5)


def test_a_training_step_of_our_own_layer_is_stored_in_released_ops(tmp_path):
    layer = Unit(tf_fused_bn.FusedBatchNormalization(momentum=0.5))
    layer(X)
    module = module_of(randomize(layer))

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.sin(layer(x, training=True))
        results = *tape.gradient(loss, layer.trainable_weights), *map(tf.identity, module.weights)
        return {f"r{i}": value for i, value in enumerate(results)}

    with enable():
        concrete = step.get_concrete_function(SPEC)
    tf.saved_model.save(module, str(tmp_path), signatures=concrete)
    assert names.STEPS in our_ops(concrete.graph.as_graph_def())
    assert stored_ops(tmp_path) == {names.FORWARD, names.BACKWARD}
    found = tf.saved_model.load(str(tmp_path)).signatures["serving_default"](X)
    for name, wanted in concrete(X).items():
        assert_close(found[name], wanted, 3e-5, 3, name)


@pytest.mark.parametrize("way", ["for", "for with break", "reduce"])
def test_a_loop_over_a_dataset_stays_fused(way, tmp_path):
    layer = Unit()
    layer(X)

    def step(total, x):
        return total + tf.reduce_sum(layer(x, training=True))

    @tf.function
    def epoch(x):
        batches, total = tf.data.Dataset.from_tensors(x).repeat(3), 0.0
        if way == "reduce":
            return batches.reduce(total, step)
        for batch in batches:
            total = step(total, batch)
            if way == "for with break" and total > 1e9:
                break
        return total

    with enable():
        concrete = epoch.get_concrete_function(SPEC)
    assert fusions(concrete.graph) == ["add+silu"]
    assert_close(concrete(X), 3 * step(0, X), 1e-5)
    tf.saved_model.save(module_of(layer), str(tmp_path), signatures=concrete)
    assert not stored_ops(tmp_path)


def test_our_own_layer_stays_in_a_concrete_function(tmp_path):
    own, stock = tf_fused_bn.FusedBatchNormalization(activation="relu"), L.BatchNormalization()
    stock(own(X))
    with enable():
        concrete = tf.function(lambda x: stock(own(x))).get_concrete_function(SPEC)
    tf.saved_model.save(module_of(own, stock), str(tmp_path), signatures=concrete)
    loaded = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    assert fusions(concrete.graph) == ["norm", "relu"] and fusions(loaded.graph) == ["relu"]
