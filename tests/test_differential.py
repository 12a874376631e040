"""Random models against stock copies of them. Runs under each Keras."""

import pytest
import tensorflow as tf

import tf_fused_bn
from tests import random_models
from tests.support import fusions


@pytest.mark.parametrize("seed", range(30))
def test_fuse(seed):
    def speed_up(model, batch):
        fused = tf_fused_bn.fuse(model)
        fused = tf_fused_bn.unfuse(fused) if seed % 4 == 3 else fused
        return fused, random_models.step(fused, batch)

    random_models.assert_matches_stock(seed, speed_up)


@pytest.mark.parametrize("seed", range(100, 124))
def test_enable(seed):
    def speed_up(model, batch):
        with tf_fused_bn.enable():
            if seed % 8 == 0:
                return model, random_models.step(model, batch)
            sizes = [None if seed % 2 else len(batch), *batch.shape[1:]]
            compiles = seed % 8 in (1, 2)
            function = tf.function(lambda x: random_models.step(model, x), jit_compile=compiles)
            traced = function.get_concrete_function(tf.TensorSpec(sizes, batch.dtype))
        assert fusions(traced.graph) or compiles
        return model, traced(batch)

    random_models.assert_matches_stock(seed, speed_up)
