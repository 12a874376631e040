import os
import sys

import pytest
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded_weights():
    # The GPU tests run where there is no TensorFlow.
    if tf := sys.modules.get("tensorflow"):
        tf.keras.utils.set_random_seed(0)
