"""Repeatable bits, many callers, and long runs."""

import os

import numpy as np
import pytest
import tensorflow as tf

import tf_fused_bn
from tests.support import run_python, unless_brief


@pytest.mark.slow
@unless_brief
def test_same_bits_on_any_pool_with_many_callers():
    code = """
        import concurrent.futures, hashlib, sys, tensorflow as tf
        tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
        tf.config.threading.set_inter_op_parallelism_threads(4)
        tf.config.experimental.enable_op_determinism()
        import tf_fused_bn
        from tests.support import RUNNERS, random_inputs, with_gradients

        inputs = {axis: random_inputs((16, 24, 30, 40), axis, add=True) for axis in (1, 3)}
        def step(axis):
            norm = lambda given: tf_fused_bn.fused_batch_norm(**given, axis=axis, activation="relu")
            return with_gradients(norm)(inputs[axis], inputs[axis]["x"])
        def digest(function):
            return hashlib.sha256(b"".join(t.numpy().tobytes() for t in tf.nest.flatten(function()) if t is not None)).hexdigest()
        functions = [runner(lambda: [step(1), step(3)]) for runner in RUNNERS.values()]
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            print("digests", *set(pool.map(digest, functions * 8)))
    """
    found = [
        [line for line in run_python(code, threads).splitlines() if line.startswith("digests")]
        for threads in (1, 2, 7)
    ]
    assert len(found[0][0].split()) == 2 and found[0] == found[1] == found[2]


def test_changing_shapes_do_not_grow_memory():
    # In a heap that other tests have used, resident memory grows as their holes are touched again.
    run_python("""
        import psutil, tensorflow as tf, tf_fused_bn

        @tf.function
        def run(first, count):
            def step(i, total):
                x = tf.ones([i % 317 + 1, i // 317 % 97 + 1])
                y = tf_fused_bn.fused_batch_norm(x, None, None, side_input=x, activation="relu")[0]
                return i + 1, total + tf.gradients(y, x)[0][0, 0]
            return tf.while_loop(lambda i, _: i < first + count, step, (first, 0.0))[1]

        run(tf.constant(26_000), tf.constant(5_000))  # With the largest tensors.
        before = psutil.Process().memory_info().rss
        # Short loops, since TensorFlow queues all that one device sends ahead to another.
        for first in range(5_000, 55_000, 5_000):
            # NumPy compares, since a GPU's driver takes 20 MB to compile an op that is new to it.
            assert run(tf.constant(first), tf.constant(5_000)).numpy() == 5_000  # Two calls each.
        megabytes = (psutil.Process().memory_info().rss - before) / 2**20
        assert megabytes < 5, megabytes
    """)


@pytest.mark.skipif(
    not os.environ.get("FUSED_BN_TEST_HUGE"), reason="needs 14 GB: set FUSED_BN_TEST_HUGE=1"
)
@pytest.mark.parametrize("axis", [0, 1])
def test_past_two_to_the_31_elements(axis):
    count = (2**31 + 4096) // 8
    pattern = tf.constant([[1], [2], [3], [4]] * np.ones(8), "float16")
    x = (
        tf.tile(pattern, [count // 4, 1])
        if axis
        else tf.tile(tf.transpose(pattern), [1, count // 4])
    )
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf_fused_bn.fused_batch_norm(x, None, None, axis=axis, activation="relu")[0]
    dx = tape.gradient(y, x, x)
    for tensor, wanted in (
        (y, [0, 0, 0.447035, 1.341104]),
        (dx, [0.445427, -0.894606, 0.447571, 0.001608]),
    ):
        rows = tf.reshape(tensor, [-1, 32 if axis else 4])
        for end in (0, rows.shape[0] - 1):
            found = np.asarray(rows)[end]
            np.testing.assert_allclose(found[::8] if axis else found, wanted, atol=1e-3)
