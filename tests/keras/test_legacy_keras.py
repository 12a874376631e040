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
    files = ["tests/" + name.replace("/", "/test_") + ("" if "::" in name else ".py") for name in sys.argv[2:]]
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", os.environ["CHOSEN"], *files]))
"""
_SKIPPED = ["ways_to_differentiate"]
if IS_BRIEF:  # The longest. The usual Keras runs them.
    _SKIPPED += ["loss_curve"]
CHOSEN = " and ".join(f"not {name}" for name in _SKIPPED)
LAYERS = [
    "keras/layer keras/like_stock trace/enable trace/other_versions",
    "keras/fuse keras/stored.py::test_what_fuse_and_unfuse_saved "
    "keras/stored.py::test_the_weights_that_a_fused_model_saved "
    "trace/group_norm.py::test_any_groups_rank_and_axis "
    "trace/group_norm.py::test_what_stays_stock_is_logged "
    "report/report.py::test_it_measures_the_model_and_leaves_it_as_it_was",
    "trace/differential trace/bias trace/group_norm report/report",
]
PASS = [
    "trace/patterns trace/patterns_under_xla trace/neighbours.py::test_each_form_is_stocks "
    "trace/neighbours.py::test_spellings_of_squeeze_excite_at_any_size",
    "trace/recompute.py::test_the_results_are_the_same "
    "trace/edges.py::test_a_layer_norm_under_xla_stays_stock "
    "trace/recompute.py::test_no_update_waits_for_all_gradients "
    "trace/layouts.py::test_what_is_hidden_from_grappler",
    "keras/export trace/exports_are_stock",
]
# The oldest Keras cannot read what the newest wrote.
OLDEST_LAYERS = [
    "keras/like_stock keras/fuse keras/export trace/group_norm.py::test_an_input_of_another_dtype",
    LAYERS[0],
    LAYERS[2],
    # Without XLA its own `fit` counts a step whose batch never came, which ours does not.
    "keras/loop.py::test_compiled_steps_start_from_another_thread "
    "keras/loop.py::test_an_error_in_a_step_that_started_apart "
    "keras/loop.py::test_evaluate_and_predict",
]


@pytest.mark.parametrize("files", LAYERS[:2] + PASS[:2] if IS_BRIEF else LAYERS + PASS)
def test_tf_keras(files):
    run_python(_RUN, "tf_keras", *files.split(), TF_USE_LEGACY_KERAS="1", CHOSEN=CHOSEN)


@pytest.mark.parametrize("files", OLDEST_LAYERS[:1] if IS_BRIEF else OLDEST_LAYERS)
def test_oldest_keras(files):
    search = path_starting_with(pip_installed(f"keras=={OLDEST}"))
    run_python(_RUN, OLDEST, *files.split(), PYTHONPATH=search, CHOSEN=CHOSEN)
