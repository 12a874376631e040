"""An activation before the norm, a skip past the pool, and squeeze-excite."""

import contextlib
import logging

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import convert_to_constants

from tests import random_programs
from tests.models import L, randomize
from tests.support import ACTIVATIONS, assert_close, fusions, live_ops
from tests.trace.test_exports_are_stock import module_of, our_ops, stored_ops
from tests.traced import HAS_EXACT_SECOND_ORDER, check, pad, pool, run
from tf_fused_bn import FusedBatchNormalization, enable
from tf_fused_bn._keras import keras
from tf_fused_bn._ops import layout, names, operands

in_both_modes = pytest.mark.parametrize("training", [True, False])
under_xla_too = pytest.mark.parametrize("compiles", [False, True])


def biased(x, z):
    return tf.nn.bias_add(x, z[0, 0, 0])


def gated(v, z=0):
    """The gate depends on the mean, and has a gradient of its own too."""
    return v * tf.sigmoid(3 * tf.reduce_mean(v, (1, 2), keepdims=True) + z)


def with_skip(v, **settings):
    return pool(v, **{"window": 2} | settings), v


FORMS = {
    "relu+norm": lambda bn, x, z: bn(tf.nn.relu(biased(x, z))),
    "gelu+norm+add": lambda bn, x, z: bn(tf.nn.gelu(biased(x, z))) + z,
    "silu+norm": lambda bn, x, z: bn(tf.nn.silu(x)),
    "leaky_relu+norm+pool": lambda bn, x, z: pool(pad(bn(tf.nn.leaky_relu(x, 0.1))), 3, 2, "VALID"),
    "elu+norm+pool+skip": lambda bn, x, z: with_skip(bn(tf.nn.elu(biased(x, z)))),
    "relu+pool+skip": lambda bn, x, z: (with_skip(tf.nn.relu(bn(biased(x, z)))), z),
    "silu+pool+skip": lambda bn, x, z: with_skip(tf.nn.silu(bn(x)), window=3),
    "pool+skip": lambda bn, x, z: with_skip(bn(x), padding="VALID"),
    "silu+gate": lambda bn, x, z: gated(tf.nn.silu(bn(biased(x, z))), z[:, :1, :1]),
    "relu+gate": lambda bn, x, z: gated(tf.nn.relu(bn(x))),
    "gate": lambda bn, x, z: gated(bn(x)),
}
ONE_OF_EACH = ["gelu+norm+add", "silu+pool+skip", "silu+gate"]


@in_both_modes
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_stocks(form, training):
    types = check(FORMS[form], form, training=training)
    assert types.isdisjoint({"BiasAddGrad", "MaxPoolGrad", "ReluGrad", "Mean"})


@pytest.mark.parametrize("form", [*ONE_OF_EACH, "elu+norm+pool+skip"])
def test_under_xla(form):
    check(FORMS[form], form, compiles=True)


@pytest.mark.parametrize("form", ONE_OF_EACH)
def test_float64(form):
    check(FORMS[form], form, 1e-7, dtype="float64")


@pytest.mark.parametrize("dtype, tolerance", [("mixed_float16", 4e-3), ("mixed_bfloat16", 4e-2)])
@pytest.mark.parametrize("form", ["silu+norm", "silu+gate"])
def test_16_bits(form, dtype, tolerance):
    check(FORMS[form], form, tolerance, dtype=dtype)


@pytest.mark.parametrize("name", ["relu6", "hard_silu", "gelu_tanh", "mish"])
def test_the_other_activations_before_the_norm(name):
    hard_silu = {"hard_silu": lambda v: v * tf.nn.relu6(v + 3) / 6}
    check(lambda bn, x, z: bn((ACTIVATIONS | hard_silu)[name](3 * x)), f"{name}+norm")


def test_a_large_mean_before_the_activation_loses_no_digits():
    x = tf.constant(np.random.default_rng(0).normal(1e6, 1, (64, 9, 4)), "float32")
    wide = np.asarray(x, "float64")
    norm = L.BatchNormalization(epsilon=0)
    norm.build(x.shape)
    with enable():
        traced = tf.function(lambda: norm(tf.nn.relu(x), training=True)).get_concrete_function()
    assert fusions(traced.graph) == ["relu+norm"]
    assert_close(traced(), (wide - wide.mean((0, 1))) / wide.std((0, 1)), 1e-5)


@pytest.mark.parametrize(
    "function, wanted, reason",
    [
        (lambda bn, x, z: tf.nn.relu(bn(tf.nn.relu(x))), "relu", "together with an activation"),
        (lambda bn, x, z: bn(tf.maximum(x, 0.0)), "norm", "its slope at a kink"),
        (lambda bn, x, z: bn(v := tf.nn.relu(x)) * v, "norm", "something else reads the value"),
        (lambda bn, x, z: (gated(v := bn(x)), v), "norm", "something else reads the value"),
        (lambda bn, x, z: gated(bn(x) + z), "add", "does not gate after an add"),
        (lambda bn, x, z: tf.concat([bn(x), z], -1), "norm", "does not fuse concatenation"),
        (lambda bn, x, z: L.UpSampling2D()(bn(x)), "norm", "the op does not fuse"),
        (lambda bn, x, z: tf.nn.avg_pool(bn(x), 2, 2, "SAME"), "norm", "this kind of pool"),
        (
            lambda bn, x, z: tf.nn.experimental.stateless_dropout(bn(x), 0.5, [1, 2]),
            "norm",
            "Dropout",
        ),
    ],
)
def test_the_log_says_what_stays_apart(function, wanted, reason, caplog):
    with caplog.at_level(logging.INFO, "tf_fused_bn"):
        check(function, wanted)
    assert reason in caplog.text


def test_the_log_counts_a_layer_once_and_is_silent_on_what_is_fused(caplog):
    def twice(bn, x, z):
        return [
            tf.nn.conv2d(v, z[:1, :1, :4], 1, "SAME") for v in with_skip(bn(x)) + (gated(bn(z)),)
        ]

    with caplog.at_level(logging.INFO, "tf_fused_bn"):
        check(twice, ["gate", "pool+skip"])
    assert caplog.messages == ["step: fused 1 of 1 norms: 1 norm + pool beside a skip."]


def test_the_log_names_a_loaded_function_with_norms(tmp_path, caplog):
    norm, x = L.BatchNormalization(), tf.ones([2, 3, 3, 4])
    norm(x)
    module = module_of(norm)
    module.with_norm = tf.function(lambda x: norm(x), input_signature=[tf.TensorSpec(x.shape)])
    module.without = tf.function(
        lambda x: tf.math.rsqrt(x), input_signature=[tf.TensorSpec(x.shape)]
    )
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    with enable(), caplog.at_level(logging.INFO, "tf_fused_bn"):
        tf.function(lambda: [loaded.without(x), tf.function(lambda: norm(x))()])()
        assert "SavedModel" not in caplog.text
        tf.function(lambda: loaded.with_norm(x))()
    assert caplog.text.count("loaded from a SavedModel") == 1


# Whole blocks, as models spell them


def excite_as_applications(v):
    gate = L.Reshape((1, 1, 4))(L.GlobalAveragePooling2D()(v))
    return L.multiply(
        [v, L.Conv2D(4, 1, activation="sigmoid")(L.Conv2D(2, 1, activation="swish")(gate))]
    )


def excite_with_dense_layers(v):
    gate = L.Dense(4, "sigmoid")(L.Dense(2, "tanh")(L.GlobalAveragePooling2D()(v)))
    return L.Multiply()([v, gate])


def excite_by_hand(v):
    gate = L.Dense(4, "hard_sigmoid")(L.GlobalAveragePooling2D()(v))
    return gate[:, None, None, :] * v


class MeanInAFunction(L.Layer):
    """As Keras 3.16 takes a mean in float16."""

    def call(self, v):
        return tf.function(lambda t: tf.reduce_mean(t, (1, 2), True), jit_compile=True)(v)

    def compute_output_shape(self, shape):
        return shape[0], 1, 1, shape[3]


def excite_through_a_function(v):
    return L.multiply([v, L.Conv2D(4, 1, activation="sigmoid")(MeanInAFunction()(v))])


def mobile(excite=excite_as_applications):
    return lambda x: excite(L.Activation("swish")(L.BatchNormalization()(L.Conv2D(4, 3)(x))))


def tutorial_unet(x):
    skip = L.BatchNormalization()(L.Conv2D(4, 3, padding="same", activation="gelu")(x))
    low = L.Conv2DTranspose(4, 2, 2)(L.MaxPooling2D()(skip))
    return L.Conv2D(2, 1)(L.Concatenate()([low, skip]))


BLOCKS = {"silu+gate": mobile(), "gelu+norm+pool+skip": tutorial_unet}
IMAGES = tf.constant(np.random.default_rng(0).normal(size=(5, 6, 6, 3)), "float32")
ANY_BATCH = tf.TensorSpec([None, *IMAGES.shape[1:]])


def model_of(block):
    keras.utils.set_random_seed(0)
    images = keras.Input([None, None, 3])
    return randomize(keras.Model(images, block(images)))


def backward(model, x, style=random_programs.backward, training=True):
    return style(lambda v: random_programs.loss_of(model, v, training), x, model.trainable_weights)


def compare(block, function=backward, x=IMAGES, spec=ANY_BATCH, recompute=False, **options):
    """Returns the fused graph."""
    results = []
    for context in (contextlib.nullcontext, lambda: enable(recompute=recompute)):
        model = model_of(block)
        with context():
            traced = tf.function(lambda x, m=model: function(m, x), autograph=False, **options)
            concrete = traced.get_concrete_function(spec)
        results.append(tf.nest.flatten([concrete(x), model.get_weights()]))
    for wanted, found in zip(*results, strict=True):
        assert (wanted is None) == (found is None)
        if wanted is not None:
            assert_close(found, wanted, 1e-4, 1)
    return concrete.graph


@pytest.mark.parametrize(
    "excite",
    [excite_as_applications, excite_with_dense_layers, excite_by_hand, excite_through_a_function],
)
def test_spellings_of_squeeze_excite_at_any_size(excite):
    assert fusions(compare(mobile(excite), spec=tf.TensorSpec([None] * 3 + [3]))) == ["silu+gate"]


@under_xla_too
@pytest.mark.parametrize("dtype, tolerance", [("mixed_float16", 4e-3), ("mixed_bfloat16", 4e-2)])
def test_the_mean_of_keras_in_16_bits(dtype, tolerance, compiles):
    squeeze = L.GlobalAveragePooling2D(keepdims=True, dtype=dtype)

    def function(bn, x, z):
        return (v := tf.nn.silu(bn(x))) * tf.sigmoid(squeeze(v))

    check(function, "silu+gate", tolerance, dtype=dtype, compiles=compiles)


@pytest.mark.parametrize("style", random_programs.FIRST_ORDER)
def test_each_way_to_differentiate_a_mean_in_a_function(style):
    assert fusions(compare(mobile(excite_through_a_function), lambda m, x: backward(m, x, style)))


def mean_without_gradient(v):
    with tf.compat.v1.get_default_graph().gradient_override_map({"Mean": "ZerosLike"}):
        return tf.reduce_mean(v, (1, 2), True)


@pytest.mark.parametrize(
    "inner, wanted",
    [
        (lambda v: tf.reduce_mean(v, (1, 2), True), "gate"),
        (lambda v: tf.reduce_mean(v, (1, 2), True) * 2, "norm"),
        (lambda v: tf.reduce_mean(v, (0, 1, 2), True), "norm"),
        (lambda v: (tf.reduce_mean(v, (1, 2)), v)[1], "norm"),
        (lambda v: tf.stop_gradient(tf.reduce_mean(v, (1, 2), True)), "norm"),
        (mean_without_gradient, "norm"),
    ],
)
def test_a_function_is_fused_only_if_it_is_a_plain_mean(inner, wanted):
    def function(bn, x, z):
        squeezed = tf.function(inner, autograph=False)(v := bn(x))
        return v * tf.sigmoid(squeezed[:, :1, :1] + z[:, :1, :1])

    check(function, wanted)


def test_a_gate_that_may_have_another_batch_size_stays_apart():
    def function(model, x):
        v = model(x[:1], training=True)
        return v * (tf.reduce_mean(v, (1, 2), keepdims=True) + x[:, :1, :1])

    assert fusions(compare(L.BatchNormalization(), function)) == ["norm"]


def test_a_gate_stays_apart_in_inference():
    assert fusions(compare(mobile(), lambda model, x: model(x, training=False))) == ["silu"]


def test_our_own_layer_keeps_the_op_that_stored_models_know():
    def block(x):
        return excite_as_applications(
            FusedBatchNormalization()(L.Conv2D(4, 1, activation="relu")(x))
        )

    assert fusions(compare(block)) == ["norm"]


STYLES = random_programs.FIRST_ORDER[1:] + random_programs.SECOND_ORDER * HAS_EXACT_SECOND_ORDER


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("form", BLOCKS)
def test_each_way_to_differentiate(form, style):
    block = BLOCKS[form]
    if form != "silu+gate" and "forward" in style.__name__:  # Max pools have no forward mode.
        block = lambda x: L.BatchNormalization()(L.Conv2D(4, 3, activation="gelu")(x))  # noqa: E731
    assert fusions(compare(block, lambda model, x: backward(model, x, style)))


@pytest.mark.skipif(not HAS_EXACT_SECOND_ORDER, reason="stock's second order is inexact")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("form", BLOCKS)
def test_the_gradient_of_a_function_that_holds_the_fused_backward(form, recompute):
    def function(model, x):
        inner = tf.function(lambda v: backward(model, v)[1][0] ** 2, autograph=False)
        return random_programs.backward(inner, x, model.trainable_weights)

    compare(lambda x: L.Conv2D(2, 3)(BLOCKS[form](x)), function, recompute=recompute)


@pytest.mark.parametrize(
    "block, index",
    [(mobile(), 3), (mobile(), 4), (mobile(excite_through_a_function), 3), (tutorial_unet, 2)],
)
def test_the_gradient_of_a_value_on_the_way_is_whole(block, index):
    def function(model, x):
        tapped = keras.Model(model.input, [model.output, model.layers[index].output])
        with tf.GradientTape(persistent=True) as tape:
            y, inner = tapped(x, training=True)
            loss = tf.sin(y)
        return [tape.gradient(loss, sources) for sources in (model.trainable_weights, inner)]

    compare(block, function)


@pytest.mark.parametrize("maps_images", [False, True])
def test_a_gradient_through_vectorized_map(maps_images):
    graphs = []

    def function(model, x):
        def one(factor):
            with tf.GradientTape() as tape:  # Without a gradient, the gate would stay apart.
                y = gated(model(x * factor if maps_images else x, training=False), factor)
            tape.gradient(y, model.trainable_weights)
            return y

        inner = tf.function(one, autograph=False)
        graphs.append(inner.get_concrete_function(tf.TensorSpec([])).graph)
        mapped = lambda _: tf.sin(tf.vectorized_map(inner, tf.constant([1.0, 2])))  # noqa: E731
        return random_programs.backward(mapped, x, model.trainable_weights)

    compare(L.BatchNormalization(), function, spec=tf.TensorSpec(IMAGES.shape))
    assert fusions(graphs[-1]) == ["gate"]


@under_xla_too
@pytest.mark.parametrize("form", BLOCKS)
def test_recomputing(form, compiles):
    graph = compare(lambda x: L.Conv2D(2, 3)(BLOCKS[form](x)), recompute=True, jit_compile=compiles)
    repeated = [
        op
        for op in live_ops(graph)
        if op.type == names.REPLAY or operands.gives_y(op) and "excite" in operands.steps(op)
    ]
    assert len(repeated) == 1 + (form == "silu+gate")


@pytest.mark.parametrize("form", BLOCKS)
def test_a_batch_that_xla_pads(form):
    def function(model, x):
        return backward(model, tf.boolean_mask(x, x[:, 0, 0, 0] > 0))[1][1:]

    assert 1 < np.sum(IMAGES[:, 0, 0, 0] > 0) < len(IMAGES)
    results = []
    for compiles in (False, True):
        model = model_of(BLOCKS[form])
        with enable():
            traced = tf.function(lambda x, m=model: function(m, x), jit_compile=compiles)
            results.append([*traced(IMAGES), *model.get_weights()])
        assert fusions(traced.get_concrete_function(IMAGES).graph) == [form]
    for wanted, found in zip(*results, strict=True):
        assert_close(found, wanted, 1e-4, 1)


@pytest.mark.parametrize("form", ["silu+norm", "silu+pool+skip", "relu+gate"])
def test_an_empty_batch(form):
    graph, (*results, dx, _, dscale, doffset, _, _, mean, _) = run(
        FORMS[form], True, shape=(0, 6, 6, 4)
    )
    assert fusions(graph) == [form] and not any(tf.size(v) for v in (*results, dx))
    assert not np.any([dscale, doffset, mean])


@pytest.mark.parametrize("form, wanted", [("silu+gate", "silu"), ("gelu+norm+pool+skip",) * 2])
def test_where_xla_has_channels_first(form, wanted, monkeypatch):
    monkeypatch.setattr(layout, "is_channels_first", lambda *_: True)
    graph = compare(BLOCKS[form], jit_compile=True)
    assert {op.get_attr("axis")[0] for op in live_ops(graph) if operands.gives_y(op)} == {1}
    assert fusions(graph) == [wanted]


def test_a_gate_in_a_model_with_channels_first():
    def function(bn, x, z):
        v = tf.nn.silu(bn(x))
        return v * tf.sigmoid(tf.reduce_mean(v, (2, 3), keepdims=True))

    check(function, "silu+gate", axis=1)


@pytest.mark.parametrize("form", BLOCKS)
def test_exports_hold_stock_ops(form, tmp_path):
    model = model_of(BLOCKS[form])
    with enable():
        step = tf.function(lambda x: backward(model, x)[1]).get_concrete_function(ANY_BATCH)
        serve = tf.function(lambda x: model(x)).get_concrete_function(ANY_BATCH)
    assert fusions(step.graph) == [form]
    frozen = convert_to_constants.convert_variables_to_constants_v2(serve)
    assert not our_ops(frozen.graph.as_graph_def())
    assert_close(frozen(IMAGES)[0], model(IMAGES), 1e-5)
    module = module_of(model)
    module.step = step
    tf.saved_model.save(module, str(tmp_path))
    assert not stored_ops(tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    for found, wanted in zip(loaded.step(IMAGES), step(IMAGES), strict=True):
        assert_close(found, wanted, 1e-4, 1)
