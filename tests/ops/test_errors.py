import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_fused_bn
from tests.support import RUNNERS, assert_close, random_inputs
from tf_fused_bn._ops import gating, private
from tf_fused_bn._ops.library import raw_ops

GOOD = random_inputs((4, 3))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"scale": tf.ones(2)}, r"scale has shape \(2,\), but x of shape \(4, 3\) needs \(3,\)"),
        ({"offset": tf.ones([1, 3])}, r"offset has shape \(1, 3\)"),
        ({"scale": tf.ones(0)}, r"scale has shape \(0,\)"),
        ({"side_input": tf.ones([1, 3])}, r"side_input has shape \(1, 3\).*needs \(4, 3\)"),
        ({"side_input": tf.ones([4, 3], "float16")}, "side_input is float16, but x is float32"),
        ({"scale": tf.ones(3, "float64")}, "scale is float64.*cast scale to float32"),
        ({"x": tf.ones([4, 3], "int32")}, "x is int32"),
        ({"x": tf.ones([4])}, r"x has shape \(4,\).*at least 2"),
        ({"x": None}, "x is None"),
        (
            {"mean": None, "variance": None, "is_training": False},
            "mean and variance are None.*is_training=False",
        ),
        (
            {"mean": None, "variance": None, "exponential_avg_factor": 0.5},
            "exponential_avg_factor=0.5",
        ),
        ({"variance": None}, "variance is None"),
        ({"epsilon": -1}, "epsilon is -1"),
        ({"epsilon": float("nan")}, "epsilon is nan"),
        ({"epsilon": "1"}, "epsilon is '1'"),
        ({"exponential_avg_factor": 2}, "exponential_avg_factor is 2"),
        ({"negative_slope": np.inf}, "negative_slope is inf"),
        ({"axis": 2}, "axis is 2"),
        ({"axis": [1, -1]}, r"axis is \[1, -1\]"),
        ({"axis": []}, r"axis is \[\]"),
        ({"axis": 0.5}, "axis is 0.5"),
        ({"data_format": "CHWN"}, "data_format is 'CHWN'"),
        ({"activation": "tanh"}, "activation is 'tanh'.*relu6"),
        ({"activation": type("relu", (), {})}, "activation is <class"),
        ({"backend": "tpu"}, "backend is 'tpu'"),
        ({"activation": functools.wraps(tf.nn.relu)(lambda v: v)}, "activation is <function"),
        ({"add_after_activation": 2}, "add_after_activation is 2"),
        ({"is_training": "yes"}, "is_training is 'yes'"),
    ],
)
def test_function(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tf_fused_bn.fused_batch_norm(**GOOD | change)


@pytest.mark.parametrize("backend", ["cuda", "cudnn"])
def test_a_named_back_end_that_declines_says_why(backend):
    with (
        tf.device("CPU"),
        pytest.raises(tf.errors.UnimplementedError, match=f"{backend} declined: it runs on a GPU"),
    ):
        tf_fused_bn.fused_batch_norm(**GOOD, backend=backend)


def test_cudnn_declines_under_xla():
    with pytest.raises(tf.errors.OpError, match="cudnn declined: it does not run under XLA"):
        RUNNERS["xla"](lambda given: tf_fused_bn.fused_batch_norm(**given, backend="cudnn"))(GOOD)


FORWARD = GOOD | {"side_input": []}
BACKWARD = FORWARD | {"dy": GOOD["x"], "reserve": tf.zeros(24, "uint8"), "y": []}


@pytest.mark.parametrize("runner", ["eager", "xla"])
@pytest.mark.parametrize(
    "backward, change, message",
    [
        (
            False,
            {"scale": tf.ones(2)},
            r"scale has shape \[2\], but x of shape \[4,3\] needs \[3\]",
        ),
        (False, {"side_input": [tf.ones([3, 4])]}, r"side_input has shape \[3,4\].*needs \[4,3\]"),
        (False, {"side_input": [GOOD["x"]] * 2}, "side_input has 2 tensors"),
        (
            False,
            {"mean": tf.ones(0), "variance": tf.ones(0), "is_training": False},
            r"mean has shape \[0\].*needs \[3\]",
        ),
        (False, {"x": tf.ones([4, 3], "float64")}, "are float, but x is double"),
        (False, {"x": tf.ones([3])}, "x has rank 1"),
        (False, {"axis": [2]}, r"axis is \[2\]"),
        (False, {"epsilon": -1.0}, "epsilon is -1"),
        (False, {"exponential_avg_factor": 3.0}, "exponential_avg_factor is 3"),
        (False, {"activation": "tanh"}, "activation is 'tanh'"),
        (True, {"reserve": tf.zeros(23, "uint8")}, r"reserve has shape \[23\].*needs \[24\]"),
        (True, {"dy": tf.ones([4, 4])}, r"dy has shape \[4,4\]"),
        (True, {"variance": tf.ones(0)}, r"variance has shape \[0\]"),
        (True, {"activation": "silu", "has_side_input": True}, "side_input is NULL"),
    ],
)
def test_raw_ops(backward, change, message, runner):
    op, good = (
        (raw_ops.fused_batch_norm_grad_ex, BACKWARD)
        if backward
        else (raw_ops.fused_batch_norm_ex, FORWARD)
    )
    with pytest.raises((tf.errors.OpError, ValueError), match=message):
        RUNNERS[runner](lambda: op(**good | change))()


def test_empty_tensor_with_huge_dimensions():
    x = tf.reshape(tf.zeros(0), tf.constant([0, 2**40, 2**40], "int64"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="past the limit"):
        raw_ops.fused_batch_norm_ex(x, *[tf.zeros(0)] * 4, [])


def test_failed_allocation_can_be_caught():
    with pytest.raises(tf.errors.ResourceExhaustedError):
        tf_fused_bn.fused_batch_norm(
            tf.reshape(tf.zeros(0), tf.constant([0, 2**46], "int64")), None, None
        )


@pytest.mark.parametrize(
    "arguments, message",
    [
        (([1.0], -1, 2), "epsilon is -1"),
        (([1.0], tf.constant(-1.0), 2), "epsilon is -1"),
        (([1.0], 0, -2), "sample_size is -2"),
        (([1.0], 0, 2.5), "sample_size is 2.5"),
        (([1.0], 0, tf.constant([2, 3])), r"sample_size has shape \[2\]"),
        (([1], 0, 2), "inv_variance is int32"),
    ],
)
def test_conversion(arguments, message):
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        tf_fused_bn.inv_variance_to_variance(*arguments)


PER_SAMPLE, SUMS = tf.ones([4, 3]), tf.ones([4, 2, 3])
INPUT_STEP = {"input_bias": tf.ones(3), "input_activation": "relu"}
GATE = {"gate": PER_SAMPLE, "mean_sums": SUMS}
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 17]), max_size=4)
OPS = {
    "fused_batch_norm_ex": FORWARD,
    "fused_batch_norm_ex_moments": FORWARD,
    "fused_batch_norm_ex_normalize": FORWARD | {"replica_moments": tf.ones([2, 3, 3], "float64")},
    "fused_batch_norm_grad_ex": BACKWARD,
    "fused_batch_norm_ex_gradient_sums": BACKWARD,
    "fused_batch_norm_ex_input_gradient": BACKWARD
    | {"replica_sums": tf.ones([2, 3, 3], "float64")},
    "fused_batch_norm_ex_replay": FORWARD | INPUT_STEP | {"reserve": BACKWARD["reserve"]},
    "fused_batch_norm_ex_block_grad": BACKWARD | INPUT_STEP | {"dunpooled": []},
    "forward norm input_activation": FORWARD | INPUT_STEP,
    "backward norm input_activation": BACKWARD | INPUT_STEP,
    "forward norm bias": FORWARD | {"cancelled_bias": tf.ones(3)},
    "backward norm bias": BACKWARD | {"cancelled_bias": tf.ones(3)},
    "forward squeeze": FORWARD,
    "forward excite": FORWARD | GATE | {"reserve": BACKWARD["reserve"], "x_again": GOOD["x"]},
    "backward excite": BACKWARD,
    "backward squeeze": BACKWARD | GATE | {"dmeans": PER_SAMPLE, "gate_sums": SUMS},
}
ATTRIBUTES = {
    "axis": st.lists(st.sampled_from([-(2**62), -3, -1, 0, 1, 2, 2**32 + 1]), max_size=3),
    "is_training": st.booleans(),
    "activation": st.sampled_from(["relu", "silu", "gelu", "gelu_tanh", "mish", "elu", ""]),
    "add_after_activation": st.booleans(),
    "pool_window": st.sampled_from([-1, 1, 2, 3, 2**40]),
    "pool_padding": st.lists(st.sampled_from([-1, 0, 1, 2, 2**62]), max_size=5),
    "epsilon": st.floats(width=32),
    "float64_bits": st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3),
}


SOME_ATTRIBUTES = {
    "input_activation": st.sampled_from(["none", "gelu", ""]),
}


@settings(max_examples=1200)
@given(st.data(), st.sampled_from(sorted(OPS)))
def test_hostile_raw_inputs_work_or_name_the_cause(data, op):
    arguments = dict(OPS[op])
    for name in data.draw(
        st.lists(st.sampled_from([*arguments, *ATTRIBUTES]), max_size=3, unique=True)
    ):
        if name in ATTRIBUTES | SOME_ATTRIBUTES:
            arguments[name] = data.draw((ATTRIBUTES | SOME_ATTRIBUTES)[name])
        elif isinstance(arguments[name], list):
            arguments[name] = [
                tf.ones(s) for s in data.draw(st.lists(SHAPES | st.just([4, 3]), max_size=2))
            ]
        else:
            arguments[name] = tf.ones(data.draw(SHAPES), arguments[name].dtype)
    try:
        name, *steps = op.split()
        call = functools.partial(getattr(private, name), steps) if steps else getattr(raw_ops, op)
        results = call(**arguments)
    except tf.errors.InvalidArgumentError as error:
        names = [
            *arguments,
            *ATTRIBUTES,
            "exponential_avg_factor",
            "negative_slope",
            "steps",
            "there",
        ]
        assert any(
            f"{name} is " in error.message or f"{name} has " in error.message for name in names
        )
    else:
        first = tf.nest.flatten(results)[0]
        assert (
            first.shape == arguments["x"].shape
            or first.dtype == tf.float64
            or op == "backward excite"
        )


IMAGES = st.lists(st.sampled_from([0, 1, 2, 3, 8]), min_size=4, max_size=4)
ZEROS = st.just([]) | st.lists(st.integers(0, 2), min_size=4, max_size=4)


@settings(max_examples=300)
@given(IMAGES, st.sampled_from([2, 3]), ZEROS, st.booleans(), st.booleans())
def test_any_pooled_shape_works_or_names_the_cause(shape, window, zeros, is_training, spoils):
    x, vectors = tf.ones(shape), [tf.ones(shape[-1])] * 4
    attributes = dict(pool_window=window, pool_padding=zeros, is_training=is_training)
    try:
        y, _, _, *saved, reserve = raw_ops.fused_batch_norm_ex(x, *vectors, [], **attributes)
        statistics = saved if is_training else vectors[2:]
        dx = raw_ops.fused_batch_norm_grad_ex(
            y, x, *vectors[:2], *statistics, reserve[int(spoils) :], [], [], **attributes
        ).dx
    except tf.errors.InvalidArgumentError as error:
        assert ("reserve has shape" in error.message and spoils) or "too small" in error.message
    else:
        assert dx.shape == shape and np.isfinite(dx).all()


@settings(max_examples=200)
@given(IMAGES, st.sampled_from([1, 3]), st.sampled_from([2, 3]), ZEROS, st.booleans())
def test_any_shape_with_a_skip_or_a_gate_works(shape, axis, window, zeros, is_training):
    x, ones = tf.random.stateless_normal(shape, [0, 0]), tf.ones(shape[axis])
    arguments = dict.fromkeys(("scale", "offset", "mean", "variance"), ones)
    arguments |= dict(x=x, side_input=[], axis=[axis], is_training=is_training)
    pooling = dict(pool_window=window, pool_padding=zeros)

    wanted = raw_ops.fused_batch_norm_ex(**arguments).y
    assert_close(
        gating.forward(["norm"], tf.ones([shape[0], shape[axis]]), **arguments)[0], wanted, 1e-6
    )
    try:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y, *_, unpooled = private.forward(["norm", "skip"], **arguments, **pooling)
    except tf.errors.InvalidArgumentError as error:
        assert "too small" in error.message
    else:
        assert_close(unpooled, wanted, 1e-6)
        assert np.isfinite(tape.gradient([y, unpooled], x)).all()


@pytest.mark.parametrize(
    "steps, operands, results, cause",
    [
        ([], [], 6, "steps is"),
        (["bias"], [], 6, "steps is"),
        (["norm", "squeeze"], [], 6, "steps is"),
        (["norm", "skip", "skip"], [], 6, "steps is"),
        (["norm", "nothing"], [], 6, "steps is"),
        (["norm", "bias"], [], 6, "Toperands is"),
        (["norm", "bias"], [tf.ones(3, "float16")], 6, "Toperands is"),
        (["norm"], [], 2, "Tresults is"),
    ],
)
def test_lists_that_do_not_fit_the_steps(steps, operands, results, cause):
    dtypes = [tf.float32] * (results - 1) + [tf.uint8]
    with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
        raw_ops.fused_batch_norm_ex_steps(
            **FORWARD, steps=steps, operands=operands, Tresults=dtypes
        )
