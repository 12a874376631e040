"""These tests go through the C API and the XLA handlers, and need no TensorFlow."""

import pytest

from benchbn import capi
from benchbn.memory import Device


def open_device(backend):
    try:
        return Device(backend)
    except capi.Declined as reason:
        pytest.skip(str(reason))


@pytest.fixture(params=["cuda", "cudnn"])
def gpu(request):
    return open_device(request.param)


@pytest.fixture
def cuda():
    return open_device("cuda")
