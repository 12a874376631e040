import pytest
import tensorflow as tf

import tf_fused_bn
from tests.support import ACTIVATIONS, RUNNERS, assert_close, random_inputs, reference


def ours(inputs, **options):
    return tf_fused_bn.fused_batch_norm(**{"scale": None, "offset": None, **inputs}, **options)[0]


def plain(inputs, **options):
    return reference(**inputs, **options)[0]


def gradient_of(function):
    def gradients(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = function(inputs)
        return tape.gradient(value, inputs, unconnected_gradients="zero")

    return gradients


def penalty(gradients):
    return lambda inputs: sum(tf.reduce_sum(tf.sin(g)) for g in gradients(inputs).values())


def assert_same(derivative, inputs, runner="eager", tolerance=1e-10, **options):
    wanted = derivative(lambda given: plain(given, **options))(inputs)
    found = RUNNERS[runner](derivative(lambda given: ours(given, **options)))(inputs)
    assert any(tf.reduce_any(value != 0) for value in tf.nest.flatten(wanted))
    tf.nest.map_structure(lambda a, b: assert_close(a, b, tolerance, 1), found, wanted)


def second(function):
    return gradient_of(penalty(gradient_of(lambda inputs: tf.cos(function(inputs)))))


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_second_order(activation, add, is_training):
    inputs = random_inputs((5, 3, 4), 1, "float64", add)
    assert_same(second, inputs, axis=1, activation=activation, is_training=is_training)


@pytest.mark.parametrize("runner", ["graph", "xla"])
@pytest.mark.parametrize("is_training", [True, False])
def test_second_order_compiled_without_parameters(runner, is_training):
    inputs = random_inputs((5, 3), dtype="float64", add=True)
    del inputs["scale"], inputs["offset"]
    assert_same(second, inputs, runner, activation="relu", is_training=is_training)


@pytest.mark.parametrize("is_training", [True, False])
def test_gradient_penalty_on_x_alone(is_training):
    def derivative(function):
        def dx(inputs):
            return gradient_of(lambda x: tf.cos(function(inputs | x)))({"x": inputs["x"]})

        return gradient_of(penalty(dx))

    assert_same(derivative, random_inputs((5, 3)), tolerance=1e-5, is_training=is_training)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_second_order_with_the_add_after(activation, is_training):
    inputs = random_inputs((5, 3), dtype="float64", add=True)
    options = dict(activation=activation, is_training=is_training, add_after_activation=True)
    assert_same(second, inputs, **options)


def test_third_order():
    inputs = random_inputs((5, 2), dtype="float64", add=True)
    assert_same(lambda function: gradient_of(penalty(second(function))), inputs, activation="silu")


def forward_mode(function):
    def jvp(inputs):
        with tf.autodiff.ForwardAccumulator(
            inputs, tf.nest.map_structure(tf.cos, inputs)
        ) as accumulator:
            value = function(inputs)
        return accumulator.jvp(value, unconnected_gradients="zero")

    return jvp


def jacobian(function):
    def run(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = function(inputs)
        return tape.jacobian(value, [inputs["x"], inputs["scale"]])

    return run


def mapped(function):
    return gradient_of(
        lambda inputs: tf.cos(
            tf.vectorized_map(
                lambda x: function(inputs | {"x": x}), tf.stack([inputs["x"], inputs["x"] ** 2])
            )
        )
    )


def looped(function):
    def loop(inputs):
        return tf.while_loop(
            lambda i, _: i < 2,
            lambda i, x: (i + 1, function(inputs | {"x": x})),
            (0, inputs["x"]),
            maximum_iterations=2,
        )[1]

    return tf.function(gradient_of(lambda inputs: tf.cos(loop(inputs))))


def recomputed(function):
    return gradient_of(
        lambda inputs: tf.cos(tf.recompute_grad(lambda x: function(inputs | {"x": x}))(inputs["x"]))
    )


def hessian_product(function):
    return forward_mode(gradient_of(lambda inputs: tf.cos(function(inputs))))


def across_function(function):
    return second(tf.function(function))


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(
    "derivative",
    [forward_mode, jacobian, mapped, looped, recomputed, hessian_product, across_function],
)
def test_other_transformations(derivative, is_training):
    assert_same(
        derivative,
        random_inputs((5, 3), dtype="float64", add=True),
        activation="relu",
        is_training=is_training,
    )


def branched(function):
    def branch(inputs):
        return tf.cond(
            inputs["x"][0, 0] < 1e9, lambda: inputs["x"] + function(inputs), lambda: inputs["x"]
        )

    return gradient_of(lambda inputs: tf.cos(branch(inputs)))


def filtered(function):
    """Its batch size depends on values."""

    def on_some_rows(inputs):
        keeps = inputs["x"][:, 0] > 0
        rows = {name: tf.boolean_mask(inputs[name], keeps) for name in ("x", "side_input")}
        return tf.reduce_sum(tf.cos(function(inputs | rows)))

    return gradient_of(on_some_rows)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("batch", [9, None])
@pytest.mark.parametrize("derivative", [branched, mapped, looped, filtered])
def test_control_flow_under_xla(derivative, batch, is_training):
    inputs = random_inputs((9, 3), dtype="float64", add=True)
    options = dict(activation="relu", is_training=is_training)
    specs = {k: tf.TensorSpec([batch, 3] if v.ndim == 2 else 3, v.dtype) for k, v in inputs.items()}

    def compiled(given):
        return derivative(lambda inner: ours(inner, **options))(given)

    found = tf.function(compiled, input_signature=[specs], jit_compile=True, autograph=False)(
        inputs
    )
    wanted = derivative(lambda inner: plain(inner, **options))(inputs)
    tf.nest.map_structure(lambda a, b: assert_close(a, b, 1e-10, 1), found, wanted)


@pytest.mark.parametrize(
    "function",
    [
        lambda v: tf_fused_bn.variance_to_inv_variance(v, 0.1),
        lambda v: tf_fused_bn.inv_variance_to_variance(v, 0.1, 5),
    ],
)
def test_conversions(function):
    exact, numeric = tf.test.compute_gradient(
        function, [tf.constant([0.5, 2, 9], "float64")], delta=1e-6
    )
    assert_close(exact[0], numeric[0], 1e-7)
