import functools
import os
import sys

import pytest
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Several processes share the GPU.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Here and in every subprocess, float32 keeps its digits.
os.environ.setdefault("FUSED_BN_CUDA_ARCHS", "local")  # As make builds.
os.environ["FUSED_BN_STRICT"] = "1"  # The pass's safety net would hide its faults.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded_weights():
    # The tests of the C API run where there is no TensorFlow.
    if tf := sys.modules.get("tensorflow"):
        tf.config.experimental.enable_tensor_float_32_execution(False)
        tf.keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def enable_takes_effect(request, monkeypatch):
    """A test that calls enable() fails unless a norm then goes to our op, or it says that none may."""
    if "tf_fused_bn" not in sys.modules:
        yield
        return
    from tf_fused_bn._ops import functions, groups, tracing

    switch_on, enabled, fused = tracing.IS_ENABLED.set, [], []

    def counted(normalize):
        @functools.wraps(normalize)
        def call(*args):
            results = normalize(*args)
            fused.append(tracing.fuses())
            return results

        return call

    for module in (functions, groups):
        monkeypatch.setattr(module, "normalize", counted(module.normalize))
    monkeypatch.setattr(tracing.IS_ENABLED, "set", lambda: enabled.append(switch_on()))
    yield
    if enabled:
        marker = request.node.get_closest_marker("stays_stock")
        assert any(fused) != bool(marker and all(marker.args))
