"""These tests skip without a GPU. With FUSED_BN_REQUIRE_GPU=1 they fail instead."""

import os

import pytest

from benchbn import capi
from benchbn.memory import Device


def lacks_gpu(reason):
    if os.environ.get("FUSED_BN_REQUIRE_GPU", "0") not in ("", "0"):
        pytest.fail(f"FUSED_BN_REQUIRE_GPU is set, but {reason}")
    pytest.skip(reason)


def open_device(backend):
    try:
        return Device(backend)
    except capi.Declined as declined:
        reason = str(declined)
    lacks_gpu(reason)


@pytest.fixture(params=["cuda", "cudnn"])
def gpu(request):
    return open_device(request.param)


@pytest.fixture
def cuda():
    return open_device("cuda")


@pytest.fixture
def tensorflow_gpu():
    import tensorflow as tf

    if not tf.config.list_physical_devices("GPU"):
        lacks_gpu("TensorFlow sees no GPU")
