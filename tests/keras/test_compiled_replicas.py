import pytest
import tensorflow as tf

from tests import compiled_replicas
from tests.support import run_python, unless_brief
from tf_fused_bn._keras import IS_LEGACY

pytestmark = pytest.mark.skipif(IS_LEGACY, reason="tf_keras has XLA under a strategy itself")
DEVICE = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"


LONG = ("check_more_optimizers", "check_resuming", "check_dropout")
WHEN_THOROUGH = [pytest.mark.slow, unless_brief]
CHECKS = [pytest.param(c, marks=WHEN_THOROUGH * (c in LONG)) for c in compiled_replicas.CHECKS]


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_logical_devices(check):
    run_python(
        """
        import sys, tensorflow as tf
        kind, check = sys.argv[1:]
        two = [tf.config.LogicalDeviceConfiguration(512 if kind == "GPU" else None)] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices(kind)[0], two)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        from tests import compiled_replicas
        # NCCL needs two physical GPUs.
        devices, across = [f"{kind}:0", f"{kind}:1"], tf.distribute.ReductionToOneDevice()
        getattr(compiled_replicas, check)(tf.distribute.MirroredStrategy(devices, across))
    """,
        DEVICE,
        check,
        TF_FORCE_GPU_ALLOW_GROWTH="false",
    )
