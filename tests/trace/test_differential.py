"""Random models against stock copies of them. Runs under each Keras."""

import logging
import re

import numpy as np
import pytest
import tensorflow as tf

import tf_fused_bn
from tests import random_models, random_programs
from tests.models import L
from tests.support import assert_close, fusions, live_ops, wide
from tests.traced import HAS_EXACT_SECOND_ORDER


@pytest.mark.parametrize("seed", range(30))
def test_fuse(seed):
    def speed_up(model, batch):
        fused = tf_fused_bn.fuse(model)
        fused = tf_fused_bn.unfuse(fused) if seed % 4 == 3 else fused
        return fused, random_models.step(fused, batch)

    random_models.assert_matches_stock(seed, speed_up)


def assert_fused(graph, model, compiles, log):
    """Under XLA, norms with given statistics become plain ops, so only the log shows them."""
    norms = random_programs.norms_of(model)
    counts = [int(count) for count in re.findall(r"fused (\d+) of", log)]
    assert any(counts) == bool(norms)
    trains = any(op.type == "AssignVariableOp" for op in live_ops(graph))
    is_masked = any(isinstance(layer, L.Masking) for layer in model.layers)  # Its op is given them.
    if norms and (not compiles or trains and not is_masked):
        assert fusions(graph)


@pytest.mark.parametrize("seed", range(100, 124))
def test_enable(seed, caplog):
    def speed_up(model, batch):
        recompute = seed % 3 == 0
        with tf_fused_bn.enable(recompute=recompute), caplog.at_level(logging.INFO, "tf_fused_bn"):
            if seed % 8 == 0:
                return model, random_models.step(model, batch)
            sizes = [None if seed % 2 else len(batch), *batch.shape[1:]]
            compiles = seed % 8 in (1, 2)
            function = tf.function(lambda x: random_models.step(model, x), jit_compile=compiles)
            traced = function.get_concrete_function(tf.TensorSpec(sizes, batch.dtype))
        assert_fused(traced.graph, model, compiles, caplog.text)
        return model, traced(batch)

    random_models.assert_matches_stock(seed, speed_up)


def flat(results):
    tensors = [tensor for tensor in tf.nest.flatten(results) if tensor is not None]
    return np.concatenate([np.ravel(wide(tensor)) for tensor in tensors])


@pytest.mark.parametrize("seed", range(200, 224))
def test_ways_to_differentiate(seed, caplog, request):
    styles = random_programs.FIRST_ORDER + random_programs.SECOND_ORDER * HAS_EXACT_SECOND_ORDER
    stock, ours = (random_programs.draw(seed, styles) for _ in range(2))
    if not random_programs.norms_of(ours.model):
        request.applymarker(pytest.mark.stays_stock)
    wanted = stock.trace()(stock.batch)
    with (
        tf_fused_bn.enable(recompute=ours.recomputes),
        caplog.at_level(logging.INFO, "tf_fused_bn"),
    ):
        traced = ours.trace()
    found = traced(ours.batch)
    assert_fused(traced.graph, ours.model, ours.compiles, caplog.text)
    tf.nest.map_structure(lambda a, b: np.testing.assert_equal(a is None, b is None), found, wanted)
    is_finite = np.isfinite(flat(wanted))
    assert_close(flat(found)[is_finite], flat(wanted)[is_finite], ours.tolerance, 1)
    for a, b in zip(ours.model.get_weights(), stock.model.get_weights(), strict=True):
        assert_close(a, b, ours.tolerance, 1, "a weight")
