"""The tests that touch Keras, again under tf_keras and under the oldest Keras 3."""

import pytest

from tests.support import IS_BRIEF, path_starting_with, pip_installed, run_python

pytestmark = pytest.mark.slow

# What pip may pair with TensorFlow 2.20.
OLDEST = "3.10.0"
_RUN = """
    import os, sys, pytest, tensorflow as tf
    from tf_fused_bn._keras import IS_LEGACY
    assert IS_LEGACY if sys.argv[1] == "tf_keras" else tf.keras.__version__ == sys.argv[1]
    files = [f"tests/test_{name}" + ("" if "::" in name else ".py") for name in sys.argv[2:]]
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", os.environ["CHOSEN"], *files]))
"""
_SKIPPED = ["ways_to_differentiate"]
if IS_BRIEF:  # The longest. The usual Keras runs them.
    _SKIPPED += ["loss_curve"]
CHOSEN = " and ".join(f"not {name}" for name in _SKIPPED)
LAYERS = ["layer like_stock enable", "fuse fuse_traps differential"]
PASS = [
    "patterns patterns_under_xla neighbours.py::test_each_form_is_stocks "
    "neighbours.py::test_spellings_of_squeeze_excite_at_any_size",
    "export exports_are_stock",
    "recompute.py::test_the_results_are_the_same edges.py::test_a_layer_norm_under_xla_stays_stock "
    "recompute.py::test_no_update_waits_for_all_gradients "
    "layouts.py::test_what_is_hidden_from_grappler",
]


@pytest.mark.parametrize("files", [LAYERS[0], PASS[0], PASS[2]] if IS_BRIEF else LAYERS + PASS)
def test_tf_keras(files):
    run_python(_RUN, "tf_keras", *files.split(), TF_USE_LEGACY_KERAS="1", CHOSEN=CHOSEN)


@pytest.mark.parametrize("files", ["like_stock fuse_traps"] if IS_BRIEF else LAYERS)
def test_oldest_keras(files):
    search = path_starting_with(pip_installed(f"keras=={OLDEST}"))
    run_python(_RUN, OLDEST, *files.split(), PYTHONPATH=search, CHOSEN=CHOSEN)
