"""What only shows with TensorFlow on a GPU. The other Python tests run there too, if there is one."""

import contextlib
import math
import os
import re

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow")

import tf_fused_bn  # noqa: E402
from tests.models import L, residual_network  # noqa: E402
from tests.support import assert_close, run_python  # noqa: E402
from tf_fused_bn._keras import keras  # noqa: E402
from tf_fused_bn._ops import names  # noqa: E402

pytestmark = pytest.mark.usefixtures("tensorflow_gpu")


def executed_nodes(function, *arguments):
    """By device, after Grappler."""
    from tensorflow.python.eager import context

    context.enable_run_metadata()
    try:
        function(*arguments)
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    return [node for one in graphs for part in one.partition_graphs for node in part.node]


def training_step(model, **options):
    @tf.function(**options)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.sin(model(x, training=True))
        return tape.gradient(loss, model.trainable_weights)

    return step


def convolutions(policy):
    layers = [keras.Input((16, 16, 32), dtype=keras.mixed_precision.Policy(policy).compute_dtype)]
    for _ in range(4):
        layers += [
            L.Conv2D(32, 3, padding="same", dtype=policy),
            L.BatchNormalization(dtype=policy),
        ]
        layers.append(L.ReLU(dtype=policy))
    model = keras.Sequential(layers)
    return model, tf.random.normal((8, 16, 16, 32), dtype=model.inputs[0].dtype)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_placement_without_transposes(policy):
    model, x = convolutions(policy)
    with tf_fused_bn.enable():
        nodes = executed_nodes(training_step(model), x)
    ours = [node for node in nodes if node.op in (names.STEPS, names.STEPS_GRADIENT)]
    assert len(ours) == 8 and all("GPU" in node.device for node in ours)
    assert [node.name for node in nodes if node.op == "Transpose"] == []


def test_xla_copies_no_activation():
    model, x = convolutions("mixed_float16")
    with tf_fused_bn.enable():
        hlo = training_step(model, jit_compile=True).experimental_get_compiler_ir(x)(
            "optimized_hlo"
        )
    assert hlo.count('custom_call_target="fused_bn_') == 8
    assert re.findall(r"= f16\[8,[^ ]* (?:copy|transpose)\(.*", hlo) == []


@pytest.mark.parametrize("flag", ["", "--xla_gpu_force_conv_nchw", "--xla_gpu_force_conv_nhwc"])
def test_xla_transposes_no_activation_in_any_layout(flag):
    run_python(
        "from tests.gpu.test_tensorflow import assert_no_transposes; assert_no_transposes()",
        XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} {flag}",
    )


def assert_no_transposes():
    """Between convolutions. The ends of the network may need some."""
    cases = [
        ("float32", 1, -1),
        ("float32", 2, -1),
        ("mixed_float16", 2, 1),
        ("mixed_float16", 3, -1),
    ]
    for policy, dimensions, axis in cases:
        settings = dict(data_format="channels_first" if axis == 1 else None, dtype=policy)
        layers = [keras.Input((8,) * (dimensions + 1))]
        for width in (24, 24, 24, 8):
            layers += [getattr(L, f"Conv{dimensions}D")(width, 3, padding="same", **settings)]
            layers += [L.BatchNormalization(axis, dtype=policy), L.ReLU(dtype=policy)]
        x = tf.ones((5, *layers[0].shape[1:]))
        with tf_fused_bn.enable():
            step = training_step(keras.Sequential(layers), jit_compile=True)
            hlo = step.experimental_get_compiler_ir(x)("optimized_hlo")
        assert hlo.count('custom_call_target="fused_bn_') == 8
        moved = re.findall(r"= f\d+\[([\d,]+)\]\S* (?:copy|transpose)\(", hlo)
        sizes = [math.prod(map(int, shape.split(","))) for shape in moved]
        assert 5 * 24 * 8**dimensions not in sizes, (policy, dimensions, axis, moved)


@pytest.mark.parametrize("variant", ["enable", "fuse"])
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_fit_with_keras_default_compilation(policy, variant):
    x = np.random.default_rng(0).normal(size=(64, 6, 6, 3)).astype("float32")

    def fit(variant):
        keras.utils.set_random_seed(0)
        keras.mixed_precision.set_global_policy(policy)
        try:
            model = residual_network()
            model = tf_fused_bn.fuse(model) if variant == "fuse" else model
            model.compile("sgd", "mse")
        finally:
            keras.mixed_precision.set_global_policy("float32")
        assert model.jit_compile and "GPU" in model.weights[0].value.device
        with tf_fused_bn.enable() if variant == "enable" else contextlib.nullcontext():
            return model.fit(x, x[:, 0, 0, :2], 16, 5, shuffle=False, verbose=0).history["loss"]

    assert_close(fit(variant), fit("stock"), 0.01)


def test_xla_runs_our_gpu_kernels():
    printed = run_python(
        """
        import tensorflow as tf, tf_fused_bn
        from tests.gpu.test_tensorflow import convolutions, training_step
        tf_fused_bn.enable()
        model, x = convolutions("mixed_float16")
        training_step(model, jit_compile=True)(x)[0].numpy()
    """,
        FUSED_BN_LOG="1",
    )
    assert (
        re.search("backward training .* relu: .*chose cuda", printed) and "chose cpu" not in printed
    )


def test_synchronized_on_two_logical_gpus():
    run_python("""
        import tensorflow as tf
        gpu = tf.config.list_physical_devices("GPU")[0]
        tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(512)] * 2)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        from tests import replicas
        strategy = tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"], tf.distribute.ReductionToOneDevice())
        replicas.check_all(strategy)
        replicas.check_fit(strategy)
    """)
