import contextlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tf_fused_bn
from tests.models import L, batch_for, randomize, residual_network
from tests.support import assert_close, nodes, run_python
from tf_fused_bn._keras import IS_LEGACY, keras


def own_network():
    image = keras.Input((6, 6, 3), name="image")
    x = tf_fused_bn.FusedBatchNormalization(activation="silu")(L.Conv2D(3, 1)(image))
    x = tf_fused_bn.FusedBatchNormalization(activation="relu")([L.Conv2D(3, 1)(x), x])
    return randomize(keras.Model(image, L.Dense(2)(L.GlobalAveragePooling2D()(x))))


def prepared(way):
    """A model, and the context to export it in."""
    model = own_network() if way in ("layer", "unfuse") else randomize(residual_network())
    model = getattr(tf_fused_bn, way)(model) if "fuse" in way else model
    return model, tf_fused_bn.enable() if way == "enable" else contextlib.nullcontext()


@pytest.mark.parametrize("is_enabled", [False, True])
def test_saved_model_runs_and_fine_tunes_in_a_new_process(is_enabled, tmp_path):
    model = own_network()
    x = batch_for(model)
    np.savez(tmp_path / "io.npz", x=x, y=model(x))
    model.export(str(tmp_path / "served"))
    module = tf.Module()
    module.weights = [getattr(weight, "_value", weight) for weight in model.weights]
    module.train = tf.function(
        lambda x: model(x, training=True), input_signature=[tf.TensorSpec([None, 6, 6, 3])]
    )
    with tf_fused_bn.enable() if is_enabled else contextlib.nullcontext():
        tf.saved_model.save(module, str(tmp_path / "tunable"))

    for name in ("served", "tunable"):
        stored = saved_model_pb2.SavedModel.FromString(
            (tmp_path / name / "saved_model.pb").read_bytes()
        )
        ours = [n for n in nodes(stored.meta_graphs[0].graph_def) if "FusedBatchNormEx" in n.op]
        assert {node.op for node in ours} == ({"FusedBatchNormEx"} if name == "tunable" else set())
        assert all(not node.device and node.attr["backend"].s in (b"", b"auto") for node in ours)

    run_python(
        """
        import sys, numpy as np, tensorflow as tf, tf_fused_bn
        tf.config.experimental.enable_tensor_float_32_execution(False)
        io = np.load(sys.argv[1] + "/io.npz")
        served, tunable = (tf.saved_model.load(f"{sys.argv[1]}/{name}") for name in ("served", "tunable"))
        np.testing.assert_allclose(served.serve(io["x"]), io["y"], atol=1e-5)
        for function, variables in ((served.serve, served.variables), (tunable.train, tunable.weights)):
            variables, losses = [v for v in variables if v.trainable], []
            for _ in range(10):
                with tf.GradientTape() as tape:
                    losses.append(tf.reduce_mean(function(io["x"]) ** 2))
                for variable, gradient in zip(variables, tape.gradient(losses[-1], variables)):
                    variable.assign_sub(0.005 * gradient)
            assert losses[-1] < 0.8 * losses[0], losses
    """,
        tmp_path,
    )


@pytest.mark.parametrize("way", ["enable", "fuse", "layer", "unfuse"])
def test_an_export_needs_tensorflow_alone_and_runs_in_litert(way, tmp_path):
    model, context = prepared(way)
    x = batch_for(model, 1)
    np.save(tmp_path / "x.npy", x)
    with context:
        model.predict(x, verbose=0)
        model.export(str(tmp_path / "plain"))
    run_python(
        """
        import os, sys, numpy as np, tensorflow as tf
        tf.config.experimental.enable_tensor_float_32_execution(False)
        os.chdir(sys.argv[1])
        loaded = tf.saved_model.load("plain")
        np.save("served.npy", loaded.serve(np.load("x.npy")))
        open("m.tflite", "wb").write(tf.lite.TFLiteConverter.from_saved_model("plain").convert())
        assert "tf_fused_bn" not in sys.modules
    """,
        tmp_path,
    )
    run_python(
        """
        import os, sys, numpy as np
        from ai_edge_litert.interpreter import Interpreter
        os.chdir(sys.argv[1])
        (y,) = Interpreter("m.tflite").get_signature_runner("serving_default")(image=np.load("x.npy")).values()
        np.save("lite.npy", y)
    """,
        tmp_path,
    )
    for name in ("served", "lite"):
        assert_close(np.load(tmp_path / f"{name}.npy"), model(x), 1e-5, name=name)


@pytest.mark.parametrize("way", ["enable", "fuse", "layer"])
def test_onnx_holds_stock_ops(way, tmp_path):
    import onnxruntime
    import tf2onnx

    model, context = prepared(way)
    wanted = model(x := batch_for(model))
    with context:
        model.predict(x, verbose=0)
        if IS_LEGACY:
            specs = [tf.TensorSpec(x.shape, name="image")]
            tf2onnx.convert.from_function(
                tf.function(model), specs, output_path=str(tmp_path / "m.onnx")
            )
        else:
            model.export(str(tmp_path / "m.onnx"), format="onnx", verbose=False)
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"image": x})
    assert_close(found, wanted, 1e-5)


@pytest.mark.parametrize("way", ["enable", "fuse", "layer"])
def test_litert_straight_from_keras(way):
    model, context = prepared(way)
    with context:
        flatbuffer = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    interpreter = tf.lite.Interpreter(model_content=flatbuffer)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x := batch_for(model, 1))
    interpreter.invoke()
    found = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    assert_close(found, model(x), 1e-5)


@pytest.mark.skipif(IS_LEGACY, reason="tf_keras lacks it")
@pytest.mark.parametrize("way", ["enable", "layer"])
def test_the_function_that_openvino_gets(way):
    openvino = pytest.importorskip("keras.src.export.openvino")
    model, context = prepared(way)
    with context:
        function = openvino.get_concrete_fn(model, [tf.TensorSpec([None, 6, 6, 3])])
    assert not any("FusedBatchNormEx" in node.op for node in nodes(function.graph.as_graph_def()))
    x = tf.constant(batch_for(model))
    assert_close(tf.nest.flatten(function(x))[0], model(x), 1e-5)
