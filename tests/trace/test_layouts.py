"""The layout that the op runs in, on GPUs that these tests only pretend to have."""

import contextlib
import logging

import pytest
import tensorflow as tf

import tf_fused_bn
from tests.models import L
from tests.support import assert_close, fusions, live_ops
from tests.traced import X, check, pad, pool
from tf_fused_bn import _tensorflow, enable
from tf_fused_bn._keras import IS_LEGACY, keras
from tf_fused_bn._ops import layout, names, operands
from tf_fused_bn._ops.target import Target

T4, A100, L4, H100, RTX_5090 = (7, 5), (8, 0), (8, 9), (9, 0), (12, 0)


@pytest.mark.parametrize("gpu", [(7, 0), T4, A100, (8, 6), L4, H100, (10, 0), RTX_5090])
def test_xlas_rule(gpu, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    for dimensions in (1, 2):
        assert not layout.is_channels_first(tf.float16, dimensions, gpu)
        assert layout.is_channels_first(tf.bfloat16, dimensions, gpu) == (gpu[0] < 8)
        assert layout.is_channels_first(tf.float32, dimensions, gpu) == (gpu[0] < 9)
        assert layout.is_channels_first(tf.float64, dimensions, gpu)
    assert layout.is_channels_first(tf.float16, 3, gpu)


@pytest.mark.parametrize(
    "flags, float16, float32",
    [
        ("--xla_gpu_force_conv_nchw", True, True),
        ("--xla_dump_to=x --xla_gpu_force_conv_nchw=true", True, True),
        ("--xla_gpu_force_conv_nhwc=1", False, False),
        ("--xla_gpu_force_conv_nhwc=false", False, True),
        ("--xla_gpu_force_conv_nchw=true --xla_gpu_force_conv_nchw=false", False, True),
    ],
)
def test_xlas_flags(flags, float16, float32, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert layout.is_channels_first(tf.float16, 2, A100) == float16
    assert layout.is_channels_first(tf.float32, 2, A100) == float32
    assert not layout.is_channels_first(tf.float32, 2, None)


def stock_layer(axis):
    norm = L.BatchNormalization(axis)
    return lambda v, side: tf.nn.relu(norm(v, training=True) + side)


def our_layer(axis):
    norm = tf_fused_bn.FusedBatchNormalization(axis, activation="relu")
    return lambda v, side: norm([v, side], training=True)


def our_function(axis):
    settings = dict(activation="relu", axis=axis)
    return lambda v, side: tf_fused_bn.fused_batch_norm(v, None, None, side_input=side, **settings)[
        0
    ]


@pytest.mark.parametrize(
    "make, is_enabled",
    [(stock_layer, True), (our_layer, True), (our_layer, False), (our_function, False)],
)
@pytest.mark.parametrize(
    "gpu, dimensions, axis, wanted",
    [
        (T4, 1, -1, 1),
        (A100, 2, -1, 1),
        (H100, 2, -1, 3),
        (H100, 3, -1, 1),
        (H100, 2, 1, 3),
        (L4, 2, 1, 1),
    ],
)
def test_the_op_follows_the_convolution(
    gpu, dimensions, axis, wanted, make, is_enabled, monkeypatch
):
    monkeypatch.setattr(Target, "gpu_of", lambda _, op: gpu)
    x, block = tf.random.normal((3, *[4] * (dimensions + 1))), make(axis)
    kernel = tf.random.normal((*[1] * dimensions, 4, 4))
    data_format = "NCHW" if axis == 1 else None

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.sin(block(tf.nn.convolution(x, kernel, data_format=data_format), x))
        return loss, tape.gradient(loss, x)

    block(x, x)
    traced = tf.function(step, jit_compile=True)
    with enable() if is_enabled else contextlib.nullcontext():
        graph = traced.get_concrete_function(x).graph
    ours = [op for op in live_ops(graph) if op.type in names.BATCH_NORMS]
    assert [op.get_attr("axis") for op in ours] == [[wanted]] * 2 and fusions(graph) == ["add+relu"]
    monkeypatch.setattr(layout, "better_axis", lambda *_: None)
    for found, right in zip(
        traced(x), tf.function(lambda x: step(x), jit_compile=True)(x), strict=True
    ):
        assert_close(found, right, 2e-5)


@pytest.mark.parametrize("compiles", [False, True])
def test_only_a_convolution_under_xla_moves_it(compiles, monkeypatch):
    monkeypatch.setattr(Target, "gpu_of", lambda _, op: T4)
    layers = [L.Conv2D(4, 1), L.BatchNormalization(), L.Dense(4), L.BatchNormalization()]
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    with enable():
        function = tf.function(lambda x: pool(model(x, training=True)), jit_compile=compiles)
        ops = live_ops(function.get_concrete_function(X).graph)
    axes = sorted(op.get_attr("axis") for op in ops if operands.gives_y(op))
    assert axes == [[1] if compiles else [3], [3]]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("tail", [pool, lambda v: pool(pad(v), padding="VALID")])
def test_a_pool_runs_channels_first_too(tail, training, monkeypatch):
    monkeypatch.setattr(Target, "gpu_of", lambda _, op: T4)

    def function(norm, x, z):
        return tail(tf.nn.relu(norm(tf.nn.conv2d(x, z[:1, :1, :4], 1, "SAME"))))

    assert "Transpose" in check(function, "relu+pool", compiles=True, training=training)


@pytest.mark.parametrize(
    "gpu, side, channels",
    [
        (H100, 63, 32),
        (H100, 64, 30),
        (H100, 4, 30),
        (A100, 63, 32),
        (A100, 64, 30),
        (A100, 7, 512),
        (None, 63, 30),
    ],
)
def test_odd_widths_and_planes_are_fused(gpu, side, channels, monkeypatch):
    monkeypatch.setattr(Target, "gpu_of", lambda _, op: gpu)
    model = keras.Sequential(
        [keras.Input((side, side, 3)), L.Conv2D(channels, 1), L.BatchNormalization()]
    )
    with enable():
        function = tf.function(lambda x: model(x, training=True), jit_compile=True)
        graph = function.get_concrete_function(tf.TensorSpec([None, side, side, 3])).graph
    assert fusions(graph)


@pytest.mark.parametrize(
    "gpu, activation, is_folded",
    [(H100, "relu", True), (H100, "swish", False), (A100, "relu", False)],
)
def test_folding_only_where_cudnn_then_does_all(gpu, activation, is_folded, monkeypatch, caplog):
    monkeypatch.setattr(Target, "gpu_of", lambda _, op: gpu)
    layers = [L.Conv2D(4, 1), L.BatchNormalization(), L.Activation(activation)]
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    with enable(), caplog.at_level(logging.INFO, "tf_fused_bn"):
        tf.function(lambda x: model(x), jit_compile=True).get_concrete_function(X)
    assert "fused 1 of 1" in caplog.text and ("convolution + " in caplog.text) == is_folded


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_what_is_hidden_from_grappler(policy, mixes, monkeypatch, request):
    if IS_LEGACY and mixes and policy == "float32":
        request.applymarker(pytest.mark.stays_stock)
    first, second, third = (L.Conv2D(4, 1, use_bias=False, dtype=policy) for _ in range(3))
    layers = [first, L.BatchNormalization(dtype=policy), second, L.ReLU(dtype=policy), third]
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: [gpu])
    monkeypatch.setattr(_tensorflow, "grappler_mixes_precision", lambda: mixes)
    with enable():
        graph = tf.function(lambda x: model(x, training=True)).get_concrete_function(X).graph
    hidden = [op.type for op in live_ops(graph) if _tensorflow._HIDDEN in op.node_def.attr]
    assert hidden == ["Conv2D"] * (2 if policy == "float32" and not mixes else 0)
    assert bool(fusions(graph)) != (IS_LEGACY and mixes and policy == "float32")
