import json
import socket
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from tests.support import RUNNERS, assert_close, live_ops, run_python
from tests.traced import X
from tf_fused_bn import enable
from tf_fused_bn._keras import keras
from tf_fused_bn._ops.library import raw_ops
from tf_fused_bn._ops.operands import gives_y


@pytest.mark.parametrize("legacy", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_mirrored(legacy):
    run_python(
        """
        import tensorflow as tf
        import tf_fused_bn  # Must leave the devices open to configuration.
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        from tests import replicas
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        replicas.check_all(strategy)
        replicas.check_fit(strategy)
        replicas.check_sharing(strategy)
        replicas.check_batch_sizes(strategy)
        replicas.check_export(strategy)
        replicas.check_forward_mode(strategy)
    """,
        TF_USE_LEGACY_KERAS=legacy,
    )


@pytest.mark.slow
def test_two_workers():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        workers = [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]

    def work(index):
        config = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": index}}
        run_python(
            """
            import tensorflow as tf
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
            from tests import compiled_replicas, replicas
            replicas.check_all(strategy)
            compiled_replicas.compare_with_one_device(strategy)
        """,
            TF_CONFIG=json.dumps(config),
            CUDA_VISIBLE_DEVICES="",
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))


@pytest.mark.parametrize("runner", RUNNERS)
def test_phases(runner):
    """[1] on one replica and [2, 3, 4] on another."""
    absent = [tf.zeros(0)] * 4

    def run(xs, dys):
        moments = tf.stack([raw_ops.fused_batch_norm_ex_moments(x, *absent, []) for x in xs])
        results = [raw_ops.fused_batch_norm_ex_normalize(x, *absent, [], moments) for x in xs]
        inputs = [
            (dy, x, *absent[:2], *r[3:], [], []) for dy, x, r in zip(dys, xs, results, strict=True)
        ]
        sums = tf.stack(
            [raw_ops.fused_batch_norm_ex_gradient_sums(*given).sums for given in inputs]
        )
        dxs = [raw_ops.fused_batch_norm_ex_input_gradient(*given, sums).dx for given in inputs]
        return tf.concat([r.y for r in results], 0), tf.concat(dxs, 0)

    y, dx = RUNNERS[runner](run)(
        *(tf.split(tf.constant(v)[:, None], [1, 3]) for v in ([1.0, 2, 3, 4], [1.0, 0, 0, 0]))
    )
    assert_close(y[:, 0], np.array([-1.341104, -0.447035, 0.447035, 1.341104]), 1e-6)
    assert_close(dx[:, 0], np.array([0.268542, -0.357521, -0.089514, 0.178492]), 2e-6)


def test_horovod_shares_the_device(monkeypatch):
    """Its all-reduces are in no strategy, and so the graph does not show which run beside us."""

    def sharing():
        norm = keras.layers.BatchNormalization()
        with enable():
            traced = tf.function(lambda x: norm(x, training=True)).get_concrete_function(X)
        return [op.get_attr("shares_device") for op in live_ops(traced.graph) if gives_y(op)]

    assert sharing() == [False]
    monkeypatch.setitem(sys.modules, "horovod.tensorflow", types.ModuleType("horovod.tensorflow"))
    assert sharing() == [True]
