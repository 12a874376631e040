"""enable(recompute=True): the same results from less memory. Runs under each Keras."""

import logging
import re

import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from tests.models import L, randomize
from tests.support import assert_close, fusions, live_ops, run_python
from tests.traced import X, exact_second_order
from tf_fused_bn import disable, enable
from tf_fused_bn._keras import keras
from tf_fused_bn._ops import names
from tf_fused_bn._ops.target import Target

under_xla_too = pytest.mark.parametrize("compiles", [False, True])


def normalized(x, activation="relu"):
    return L.Activation(activation)(L.BatchNormalization(momentum=0.5)(x))


class DropPath(L.Layer):
    """Unlike tf_keras' Dropout, it draws the same numbers in two compiled functions."""

    def build(self, _):
        self.generator = tf.random.Generator.from_seed(1)

    def call(self, x):
        return x * tf.round(self.generator.uniform([tf.shape(x)[0], 1, 1, 1]))


def mobile(x):
    for _ in range(2):
        y = L.ZeroPadding2D()(normalized(L.Conv2D(16, 1, use_bias=False)(x), tf.nn.relu6))
        y = normalized(L.DepthwiseConv2D(3)(y), "swish")
        y = y * L.Dense(16, "sigmoid")(L.GlobalAveragePooling2D(keepdims=True)(y))
        x = x + DropPath()(normalized(L.Conv2D(4, 1)(y), None))
    return x


def bottlenecks(x):
    for _ in range(3):
        y = normalized(L.Conv2D(2, 3, padding="same")(normalized(L.Conv2D(2, 1)(x))))
        x = L.ReLU()(x + normalized(L.Conv2D(4, 1)(y), None))
    return x


def dense(x):
    for _ in range(3):
        x = L.Concatenate()([x, L.Conv2D(2, 3, padding="same")(normalized(x))])
    return x


def unet(x):
    skip = normalized(L.Conv2D(4, 3, padding="same")(L.ZeroPadding2D(((0, 1), (0, 1)))(x)))
    low = normalized(L.Conv2D(4, 3, padding="same")(L.MaxPooling2D()(skip)))
    return L.Conv2D(4, 1)(L.Concatenate()([L.Conv2DTranspose(4, 2, 2)(low), skip]))


def towers(x):
    """Backward finishes one, whose last ops nothing waits for, before it starts the other."""
    return L.Add()([L.Conv2D(4, 1)(normalized(L.Conv2D(8, 1)(x))) for _ in range(3)])


def model_of(network, policy="float32"):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    try:
        images = keras.Input(X.shape[1:])
        return randomize(keras.Model(images, network(images)))
    finally:
        keras.mixed_precision.set_global_policy("float32")


def step(model, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.sin(model(x, training=True))
    return loss, tape.gradient(loss, [x, *model.trainable_weights])


def with_and_without(make, function=step, x=X, spec=None, tolerance=1e-5, **options):
    """Asserts that the results and the weights afterwards agree. Returns the ops that recompute."""
    results = []
    for recompute in (False, True):
        model = make()
        with enable(recompute=recompute):
            traced = tf.function(lambda x, m=model: function(m, x), autograph=False, **options)
            concrete = traced.get_concrete_function(spec or x)
        results.append(tf.nest.flatten([concrete(x), model.get_weights()]))
    for wanted, found in zip(*results, strict=True):
        assert_close(found, wanted, tolerance, 1)
    return live_ops(concrete.graph)


def count(ops, *types):
    return sum(op.type in types for op in ops)


@under_xla_too
@pytest.mark.parametrize(
    "network, batch", [(mobile, None), (bottlenecks, 6), (dense, None), (unet, 6)]
)
def test_the_results_are_the_same(network, batch, compiles):
    spec = tf.TensorSpec([batch, *X.shape[1:]])
    ops = with_and_without(lambda: model_of(network), spec=spec, jit_compile=compiles)
    assert count(ops, names.REPLAY)
    assert count(ops, "StatelessRandomUniformV2") == 2 * (network is mobile)


@pytest.mark.parametrize("network", [mobile, dense])
def test_channels_first_under_xla(network, monkeypatch):
    monkeypatch.setattr(Target, "gpu_of", lambda _, op: (7, 5))
    ops = with_and_without(lambda: model_of(network), jit_compile=True)
    assert [1] in [op.get_attr("axis") for op in ops if op.type == names.REPLAY]


@under_xla_too
def test_frozen_norms(compiles, caplog):
    def make():
        model = model_of(mobile)
        for layer in model.layers:
            layer.trainable = not isinstance(layer, L.BatchNormalization)
        return model

    with caplog.at_level(logging.INFO, "tf_fused_bn"):
        with_and_without(make, jit_compile=compiles)
    assert int(re.search(r"recomputes (\d+) tensors", caplog.text)[1]) >= 4


@under_xla_too
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_mean_of_a_million_deviations(policy, compiles):
    def make():
        # On a GPU, TensorFlow sums a bias' gradient in 16 bits, and in another order each time.
        return model_of(lambda x: L.Conv2D(4, 1, use_bias=False)(normalized(x)), policy)

    x = X + (1e6 if policy == "float32" else 20)
    tolerance = 1e-6 if policy == "float32" else 2.0**-8
    assert count(
        with_and_without(make, x=x, tolerance=tolerance, jit_compile=compiles), names.REPLAY
    )


@under_xla_too
def test_weights_that_are_assigned_before_backward(compiles):
    def function(model, x):
        with tf.GradientTape() as tape:
            loss = tf.sin(model(x, training=True))
        for weight in model.weights:
            weight.assign_add(tf.ones_like(weight))
        return tape.gradient(loss, model.trainable_weights)

    ops = with_and_without(lambda: model_of(bottlenecks), function, jit_compile=compiles)
    assert count(ops, "Conv2D") > 9


@under_xla_too
@pytest.mark.parametrize("batch", [None, 6])
@pytest.mark.parametrize(
    "make, repeats",
    [
        (lambda: L.Conv2D(32, 3, padding="same"), True),
        (lambda: L.Conv2D(32, 5, padding="same"), False),
        (lambda: L.Conv2DTranspose(4, 2, 2), True),
        (lambda: L.Conv2DTranspose(4, 7, 2), False),
    ],
)
def test_a_cheap_convolution_is_run_again(make, repeats, batch, compiles):
    def network(x):
        return L.Dense(4)(normalized(make()(x)))

    spec = tf.TensorSpec([batch, *X.shape[1:]])
    ops = with_and_without(lambda: model_of(network), spec=spec, jit_compile=compiles)
    assert count(ops, "Conv2D", "Conv2DBackpropInput") == 2 + repeats  # One is the gradient.


def test_what_follows_from_integer_pixels_is_held_back_too():
    def make():
        return model_of(lambda x: L.Dense(4)(normalized(L.Conv2D(32, 3, padding="same")(x))))

    def function(model, pixels):
        return step(model, tf.cast(pixels, "float32") / 4)[1][1:]

    ops = with_and_without(make, function, tf.cast(X, "int8"), jit_compile=True)
    sources = {op.inputs[0].op.type for op in ops if op.type == "Conv2D"}
    assert sources == {"RealDiv", "XlaOptimizationBarrier"}


@under_xla_too
def test_two_gradients_of_one_forward_pass(compiles):
    def function(model, x):
        with tf.GradientTape(persistent=True) as tape:
            y = model(x, training=True)
            losses = tf.sin(y), tf.cos(y)
        return [tape.gradient(loss, model.trainable_weights) for loss in losses]

    with_and_without(lambda: model_of(bottlenecks), function, jit_compile=compiles)


@under_xla_too
def test_towers_side_by_side(compiles):
    def function(model, x):
        with tf.GradientTape() as tape:
            loss = tf.sin(model(x, training=True))
        return tape.gradient(loss, model.trainable_weights)

    assert (
        count(
            with_and_without(lambda: model_of(towers), function, jit_compile=compiles), names.REPLAY
        )
        > 1
    )


@exact_second_order
@under_xla_too
def test_differentiating_the_whole_step(compiles):
    def function(model, x):
        inner = tf.function(lambda x: step(model, x)[1][1:], jit_compile=compiles)
        with tf.GradientTape() as tape:
            tape.watch(x)
            penalty = [gradient**2 for gradient in inner(x)]
        return tape.gradient(penalty, x)

    with_and_without(lambda: model_of(dense), function, tolerance=1e-4)


@under_xla_too
@pytest.mark.parametrize("kind", ["recompute_grad", "remat"])
def test_beside_other_recomputation(kind, compiles):
    if kind == "remat" and not hasattr(keras, "remat"):
        pytest.skip("this Keras has no remat")
    wrap = tf.recompute_grad if kind == "recompute_grad" else keras.remat

    def function(model, x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = tf.sin(wrap(lambda v: model(v, training=False))(y))
        return tape.gradient(loss, model.trainable_weights)

    ops = with_and_without(lambda: model_of(bottlenecks), function, jit_compile=compiles)
    assert count(ops, names.REPLAY)


def test_a_size_that_depends_on_values_under_xla():
    def function(model, x):
        return step(model, tf.boolean_mask(x, x[:, 0, 0, 0] > -0.5))

    assert count(
        with_and_without(lambda: model_of(dense), function, jit_compile=True), names.REPLAY
    )


def test_an_export_holds_stock_ops(tmp_path):
    model, module = model_of(dense), tf.Module()
    module.weights = [getattr(weight, "_value", weight) for weight in model.weights]
    with enable(recompute=True):
        concrete = tf.function(
            lambda x: sum(map(tf.reduce_sum, step(model, x)[1]))
        ).get_concrete_function(X)
    tf.saved_model.save(module, str(tmp_path), concrete)
    loaded = tf.saved_model.load(str(tmp_path))
    serve = loaded.signatures["serving_default"]
    assert count(live_ops(concrete.graph), names.REPLAY)
    assert not count(live_ops(serve.graph), *names.BATCH_NORMS)
    assert_close(serve(X)["output_0"], concrete(X), 3e-5)


def test_without_the_option_xla_keeps_no_value_for_a_pools_gradient(monkeypatch):
    monkeypatch.setenv("FUSED_BN_SKIP", "skip")  # As for a pool that stays apart.
    model = model_of(unet)
    with enable():
        graph = tf.function(step, jit_compile=True).get_concrete_function(model, X).graph
    (gradient,) = (op for op in live_ops(graph) if op.type == "MaxPoolGrad")
    assert gradient.inputs[0].op.type == names.REPLAY and count(live_ops(graph), names.REPLAY) == 1


def recomputes():
    model = model_of(dense)
    graph = tf.function(lambda: step(model, X)).get_concrete_function().graph
    return bool(count(live_ops(graph), names.REPLAY))


def test_one_switch():
    with enable(recompute=True):
        assert recomputes()
        with enable():
            assert not recomputes()
        assert recomputes()
        for value in (1, "yes", None):
            with pytest.raises(
                TypeError, match=f"recompute is {value!r}: it must be True or False"
            ):
                enable(recompute=value)
        assert recomputes()
        disable()
        enable()
        assert not recomputes()


def test_the_log(caplog):
    model = model_of(lambda x: L.Conv2D(4, 1)(normalized(x)))
    with enable(recompute=True), caplog.at_level(logging.INFO, "tf_fused_bn"):
        tf.function(step).get_concrete_function(model, tf.TensorSpec([None, *X.shape[1:]]))
    assert "step: recomputes 1 tensor, which frees 400 bytes per sample." in caplog.text


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_the_saving(mode):
    if mode == "xla" and tf.__version__ < "2.21":
        pytest.skip("this XLA computes a repeated value only once on the CPU, despite a barrier")
    printed = run_python(
        """
        import sys, tensorflow as tf, tf_fused_bn
        from tests.trace.test_recompute import L, keras, normalized
        x = images = keras.Input((48, 48, 8))
        for _ in range(10):
            wide = normalized(L.Conv2D(48, 1)(x))
            x = normalized(L.Conv2D(8, 1)(normalized(L.DepthwiseConv2D(1)(wide))), None)
        model, batch = keras.Model(images, x), tf.random.normal((16, 48, 48, 8))
        for recompute in (False, True):
            @tf.function(jit_compile=sys.argv[1] == "xla")
            def step(x):
                with tf.GradientTape() as tape:
                    loss = model(x, training=True) ** 2
                return tape.gradient(loss, model.trainable_weights)
            with tf_fused_bn.enable(recompute=recompute):
                step(batch)
            tf.config.experimental.reset_memory_stats("CPU:0")
            step(batch)
            print("peak", tf.config.experimental.get_memory_info("CPU:0")["peak"])
    """,
        mode,
        TF_ENABLE_ONEDNN_OPTS="1",  # Its allocator counts.
        CUDA_VISIBLE_DEVICES="",
    )
    plain, lean = map(int, re.findall(r"peak (\d+)", printed))
    assert 0 < lean < 0.6 * plain


@pytest.mark.parametrize(
    "policy, width, clipnorm",
    [("float32", 4, None), ("float32", 1024, None), ("mixed_bfloat16", 4, 1.0)],
)
def test_no_update_waits_for_all_gradients(policy, width, clipnorm):
    """They would all be alive at once. Grappler keeps Keras' IdentityN if one is a constant."""

    def waits_for_all():
        model = model_of(lambda x: normalized(L.Dense(width)(x)), policy)
        model.compile(keras.optimizers.SGD(clipnorm=clipnorm), "mse")
        with enable():
            traced = tf.function(lambda: model.train_step((X, X[..., :1]))).get_concrete_function()
        assert fusions(traced.graph) == ["relu"]
        context.enable_run_metadata()
        try:
            traced()
            graphs = [
                f.post_optimization_graph for f in context.export_run_metadata().function_graphs
            ]
        finally:
            context.disable_run_metadata()
        return any(node.op == "IdentityN" for graph in graphs for node in graph.node)

    assert not waits_for_all()
