"""However and whenever a function was traced under enable(), it leaves in stock ops."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import convert_to_constants

import tf_fused_bn
from tests.models import L, randomize, residual_network
from tests.support import assert_close, fusions, run_python
from tests.traced import Unit, X, pad, pool
from tf_fused_bn import enable
from tf_fused_bn._keras import keras
from tf_fused_bn._ops import names
from tf_fused_bn._ops.library import raw_ops

SPEC = tf.TensorSpec(X.shape)


def our_ops(graph_def):
    functions = graph_def.library.function
    nodes = [*graph_def.node, *(node for function in functions for node in function.node_def)]
    return {node.op for node in nodes} & set(names.BATCH_NORMS)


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


def test_a_synchronized_norm_in_training_warns(tmp_path):
    @tf.function
    def moments(x):
        return raw_ops.fused_batch_norm_ex_moments(x, *[tf.zeros(0)] * 4, [], replaces_stock=True)

    traced_earlier()
    with pytest.warns(UserWarning, match=r"trace the function again after tf_fused_bn.disable\(\)"):
        tf.saved_model.save(tf.Module(), str(tmp_path), moments.get_concrete_function(SPEC))


def test_our_own_layer_stays_in_a_concrete_function(tmp_path):
    own, stock = tf_fused_bn.FusedBatchNormalization(activation="relu"), L.BatchNormalization()
    stock(own(X))
    with enable():
        concrete = tf.function(lambda x: stock(own(x))).get_concrete_function(SPEC)
    tf.saved_model.save(module_of(own, stock), str(tmp_path), signatures=concrete)
    loaded = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    assert fusions(concrete.graph) == ["norm", "relu"] and fusions(loaded.graph) == ["relu"]
