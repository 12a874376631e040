"""A pretrained network's statistics and weights are far less tame than fresh ones."""

import contextlib
import functools

import numpy as np
import pytest
import tensorflow as tf

import tf_fused_bn
from tests.models import L
from tests.support import wide
from tf_fused_bn._keras import keras

pytestmark = pytest.mark.slow


@functools.cache
def stored_weights():
    import huggingface_hub
    import safetensors.numpy

    path = huggingface_hub.hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    return safetensors.numpy.load_file(path)


def unit(x, convolution_name, norm_name, stride, policy):
    stored = stored_weights()
    kernel = stored[f"{convolution_name}.weight"].transpose(2, 3, 1, 0)
    convolution = L.Conv2D(kernel.shape[-1], len(kernel), stride, use_bias=False, dtype=policy)
    norm = L.BatchNormalization(epsilon=1e-5, dtype=policy)
    y = norm(convolution(L.ZeroPadding2D(len(kernel) // 2, dtype=policy)(x)))
    convolution.set_weights([kernel])
    vectors = "weight", "bias", "running_mean", "running_var"
    norm.set_weights([stored[f"{norm_name}.{vector}"] for vector in vectors])
    return y


def resnet50(policy):
    relu, images = functools.partial(L.ReLU, dtype=policy), keras.Input((64, 64, 3))
    x = L.ZeroPadding2D(dtype=policy)(relu()(unit(images, "conv1", "bn1", 2, policy)))
    x = L.MaxPooling2D(3, 2, dtype=policy)(x)
    for stage, depth in enumerate((3, 4, 6, 3), 1):
        for index in range(depth):
            name, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            y = relu()(unit(x, f"{name}.conv1", f"{name}.bn1", 1, policy))
            y = relu()(unit(y, f"{name}.conv2", f"{name}.bn2", stride, policy))
            y = unit(y, f"{name}.conv3", f"{name}.bn3", 1, policy)
            if index == 0:
                x = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", stride, policy)
            x = relu()(L.Add(dtype=policy)([y, x]))
    return keras.Model(images, x)


def photographs():
    from matplotlib import cbook, image

    whole = image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))[::2, ::2]
    crops = [whole[top : top + 64, left : left + 64] for top, left in ((40, 90), (150, 60))]
    return tf.constant((np.stack(crops) / 255 - 0.45) / 0.225, "float32")


@functools.cache
def exact():
    return wide(resnet50("float64")(photographs()))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float32"])
def test_inference_under_xla_is_as_accurate_as_stock(policy):
    model, errors = resnet50(policy), []
    for context in (contextlib.nullcontext, tf_fused_bn.enable):
        with context():
            features = tf.function(lambda x: model(x), jit_compile=True)(photographs())
        errors.append(np.linalg.norm(wide(features) - exact()))
    assert errors[1] <= 1.5 * errors[0]
