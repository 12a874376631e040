import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_fused_bn
from tests.support import (
    ACTIVATIONS,
    DTYPES,
    RUNNERS,
    TOLERANCE,
    assert_close,
    check_against_reference,
    live_ops,
    random_inputs,
    reference,
    wide,
    with_gradients,
)
from tf_fused_bn import fused_batch_norm
from tf_fused_bn._ops.library import raw_ops

LAYOUTS = [
    ((37, 19), -1),
    ((3, 5, 4, 24), -1),
    ((3, 6, 5, 7), 1),
    ((2, 3, 4, 5, 6), 2),
    ((9, 3, 4, 5), (1, 2, 3)),
    ((4, 3, 5, 6), (1, 3)),
    ((6, 40), 0),
]


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_agrees_with_float64(dtype, activation, add, is_training):
    for shape, axis in LAYOUTS:
        inputs = random_inputs(shape, axis, dtype, add)
        check_against_reference(inputs, axis=axis, activation=activation, is_training=is_training)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("case, activation", list(enumerate(ACTIVATIONS)))
def test_add_after_activation(case, activation, is_training):
    for step, runner in enumerate(["eager", "eager", "eager", "xla" if case % 2 else "graph"]):
        shape, axis = LAYOUTS[(case + step) % len(LAYOUTS)]
        inputs = random_inputs(shape, axis, DTYPES[(case + step) % 4], add=True)
        options = dict(activation=activation, is_training=is_training, add_after_activation=True)
        check_against_reference(inputs, runner, axis=axis, **options)


@pytest.mark.parametrize("runner", ["graph", "xla"])
@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("case, activation", list(enumerate(ACTIVATIONS)))
def test_compiled(case, activation, add, is_training, runner):
    case += add + 2 * is_training
    shape, axis = LAYOUTS[case % len(LAYOUTS)]
    inputs = random_inputs(shape, axis, DTYPES[case % 4], add)
    check_against_reference(
        inputs, runner, axis=axis, activation=activation, is_training=is_training
    )


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("absent", [["scale"], ["offset"], ["scale", "offset"]])
def test_parameters_are_optional(absent, is_training, runner):
    inputs = {k: v for k, v in random_inputs((9, 5)).items() if k not in absent}
    check_against_reference(inputs, runner, activation="relu", is_training=is_training)


EDGES = st.sampled_from([1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 128, 257, 511, 513])


@st.composite
def problems(draw):
    shape = draw(
        st.permutations([draw(EDGES), draw(EDGES), *draw(st.lists(st.integers(1, 2), max_size=3))])
    )
    axis = draw(
        st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=len(shape) - 1, unique=True)
    )
    return shape, axis


@settings(max_examples=150)
@given(
    problems(),
    st.sampled_from(DTYPES),
    st.sampled_from(list(ACTIVATIONS)),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_any_shape(problem, dtype, activation, add, adds_after, is_training):
    shape, axis = problem
    inputs = random_inputs(shape, axis, dtype, add)
    options = dict(activation=activation, is_training=is_training, add_after_activation=adds_after)
    check_against_reference(inputs, axis=axis, **options)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("data_format, axis", [("NHWC", -1), ("NCHW", 1)])
def test_stands_in_for_tensorflows_function(data_format, axis, is_training):
    arguments = (
        *random_inputs((4, 3, 5, 6), axis).values(),
        1e-2,
        data_format,
        is_training,
        "bn",
        0.3,
    )
    for ours, theirs in zip(
        fused_batch_norm(*arguments), tf.compat.v1.nn.fused_batch_norm(*arguments), strict=True
    ):
        assert_close(ours, theirs, 1e-5)


@pytest.mark.parametrize("spec", [[None, None, 4], [None] * 3, None])
def test_unknown_dimensions(spec):
    def function(x):
        return fused_batch_norm(x, tf.ones(4), None, activation="relu")[0]

    def loss_gradient(x):
        return tf.gradients(function(x) ** 2, x)[0]

    traced = tf.function(input_signature=[tf.TensorSpec(spec)])
    assert traced(function).get_concrete_function().output_shapes == tf.TensorShape(spec)
    for shape in [(2, 3, 4), (5, 1, 4)]:
        x = random_inputs(shape)["x"]
        np.testing.assert_array_equal(traced(loss_gradient)(x), tf.function(loss_gradient)(x))


def test_takes_keras_functions_and_other_names():
    x = random_inputs((8, 3))["x"]
    for spelling, name in [
        (tf.keras.activations.relu, "relu"),
        (tf.nn.relu6, "relu6"),
        ("swish", "silu"),
        (tf.nn.silu, "silu"),
        ("hard_swish", "hard_silu"),
        ("linear", None),
        (tf.nn.gelu, "gelu"),
        (tf.keras.ops.gelu, "gelu_tanh"),
        (tf.keras.activations.mish, "mish"),
        (tf.nn.elu, "elu"),
    ]:
        assert_close(
            fused_batch_norm(x, None, None, activation=spelling)[0],
            reference(x, activation=name)[0],
            1e-5,
        )


def test_negative_slope():
    x = random_inputs((8, 3))["x"]
    y = fused_batch_norm(x, None, None, activation="leaky_relu", negative_slope=0.05)[0]
    assert_close(y, tf.nn.leaky_relu(reference(x)[0], 0.05), 1e-5)


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_reused_buffers_spoil_nothing(activation):
    """Inside a graph the inputs are temporaries, which TensorFlow offers for reuse."""

    def step(inputs, dy):
        def function(given):
            return fused_batch_norm(**{k: v + v for k, v in given.items()}, activation=activation)

        results, gradients = with_gradients(function)(inputs, dy + dy)
        return results[0], gradients["x"], gradients["side_input"], function(inputs)[0] + 1

    inputs = random_inputs((50, 70), add=True)
    for graph, eager in zip(
        tf.function(step)(inputs, inputs["x"]), step(inputs, inputs["x"]), strict=True
    ):
        np.testing.assert_array_equal(graph, eager)


def test_backward_keeps_only_statistics_and_one_bit_per_element():
    inputs = random_inputs((1000, 64), add=True)
    graph = (
        tf.function(with_gradients(lambda given: fused_batch_norm(**given, activation="relu")))
        .get_concrete_function(inputs, inputs["x"])
        .graph
    )
    (backward,) = (op for op in graph.get_operations() if op.type == "FusedBatchNormGradEx")
    assert backward.get_attr("num_side_inputs") == backward.get_attr("num_y") == 0
    side = inputs.pop("side_input")
    reserve = raw_ops.fused_batch_norm_ex(*inputs.values(), [side], activation="relu").reserve
    assert reserve.shape == [64 * 8 + 1000 * 64 // 8]


def backward_ops(inputs, sources, **options):
    def step(given):
        with tf.GradientTape() as tape:
            tape.watch(given)
            y = fused_batch_norm(**given, **options)[0]
        return y, tape.gradient(y, {name: given[name] for name in sources}, given["x"] + 1)

    graph = tf.function(step).get_concrete_function(inputs).graph
    return graph, [
        op for op in live_ops(graph) if op.type.startswith("Fused") and "Grad" in op.type
    ]


def test_backward_of_an_add_after_the_activation_keeps_no_more_and_passes_dy_on():
    inputs = random_inputs((10, 4), add=True)
    options = dict(activation="relu", add_after_activation=True)
    graph, (backward,) = backward_ops(inputs, ["x", "side_input"], **options)
    assert backward.get_attr("num_side_inputs") == backward.get_attr("num_y") == 0
    assert graph.structured_outputs[1]["side_input"].op.inputs[0] is backward.inputs[0]
    side = inputs.pop("side_input")
    assert raw_ops.fused_batch_norm_ex(*inputs.values(), [side], **options).reserve.shape == [4 * 8]


def test_frozen_backward_computes_no_sum_that_nobody_takes_and_keeps_only_y():
    inputs = random_inputs((10, 4), add=True)
    options = dict(activation="relu", is_training=False)
    _, (backward,) = backward_ops(inputs, ["x", "side_input"], **options)
    assert not backward.get_attr("parameter_gradients")
    kept = {t.op.type for t in backward.inputs[1:] if t.shape.rank == 2}
    assert kept == {"FusedBatchNormEx"}
    assert len(backward_ops(inputs, ["x", "scale"], **options)[1]) == 2


def test_xla_calls_our_kernels_to_train_and_plain_hlo_to_infer():
    def compiled(is_training):
        function = tf.function(
            lambda given: fused_batch_norm(**given, is_training=is_training)[0], jit_compile=True
        )
        return function.experimental_get_compiler_ir(random_inputs((2, 5, 5, 8), add=True))(
            stage="optimized_hlo"
        )

    training = compiled(True)
    assert "fused_bn_forward" in training
    # The running statistics are copied, since these inputs are not variables.
    moved = re.findall(r"\[([0-9,]*)\]\S* (?:copy|transpose)\(", training)
    assert set(moved) <= {"8"}
    assert "custom-call" not in compiled(False)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_variance_conversions(dtype, runner):
    variance = tf.constant([0, 0.5, 3], dtype)
    inv = RUNNERS[runner](lambda v: tf_fused_bn.variance_to_inv_variance(v, 0.1))(variance)
    assert_close(inv, 1 / np.sqrt(wide(variance) + 0.1), TOLERANCE[dtype])
    for size, correction in [(5, 1.25), (1, 1), (0, 0)]:
        back = RUNNERS[runner](lambda v: tf_fused_bn.inv_variance_to_variance(v, 0.1, size))(inv)  # noqa: B023
        assert_close(back, variance * correction, TOLERANCE[dtype])
    assert tf_fused_bn.inv_variance_to_variance([100.0], 0.1, 5) == 0
