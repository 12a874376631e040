"""What enable() fuses in published networks, and how far their results then are from stock's.

python -m tests.families applications
python -m tests.families hub                            needs keras-hub
TF_USE_LEGACY_KERAS=1 python -m tests.families garden   needs tf-models-official
"""

import collections
import re
import sys

import numpy as np
import tensorflow as tf

import tf_fused_bn
from tests.support import ACTIVATIONS, fusions, live_ops
from tf_fused_bn._keras import keras, norms
from tf_fused_bn._ops import operands
from tf_fused_bn._report import stages
from tf_fused_bn._trace.chain import label

SIDE = 32
TOLERANCE = 1e-6
APPLICATIONS = [
    *("DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "InceptionResNetV2", "InceptionV3"),
    *("MobileNet", "MobileNetV2", "MobileNetV3Large", "NASNetMobile", "ResNet50", "ResNet50V2"),
    "Xception",
]


def application(name, side=None):
    side = side or (75 if name.startswith(("Inception", "Xception")) else SIDE)
    return getattr(keras.applications, name)(
        weights=None, input_shape=(side, side, 3), include_top=False
    )


def hub(name):
    """ResNet-50, MobileNetV3-Small, EfficientNet-B0 and a small VAE. Presets need a download."""
    import keras_hub

    if name == "VAE":  # Stable Diffusion 3's.
        from keras_hub.src.models.vae.vae_backbone import VAEBackbone

        return VAEBackbone([32, 64, 64], [2] * 3, [64, 64, 32], [3] * 3, "mode")
    if name == "ResNet":
        widths, depths, strides = [64, 128, 256, 512], [3, 4, 6, 3], [1, 2, 2, 2]
        return keras_hub.models.ResNetBackbone(
            [64], [7], widths, depths, strides, "bottleneck_block"
        )
    if name == "MobileNet":
        depths = [2, 3, 2, 3]

        def per_block(*values):
            return [[value] * depth for value, depth in zip(values, depths, strict=True)]

        return keras_hub.models.MobileNetBackbone(
            stackwise_expansion=[[72, 88], [96, 240, 240], [120, 144], [288, 576, 576]],
            stackwise_num_blocks=depths,
            stackwise_num_filters=per_block(24, 40, 48, 96),
            stackwise_kernel_size=per_block(3, 5, 5, 5),
            stackwise_num_strides=[[2, 1], [2, 1, 1], [1, 1], [2, 1, 1]],
            stackwise_se_ratio=per_block(None, 0.25, 0.25, 0.25),
            stackwise_activation=per_block("relu", *["hard_swish"] * 3),
            stackwise_padding=per_block(1, 2, 2, 2),
            output_num_filters=1024,
            depthwise_filters=16,
            depthwise_stride=2,
            depthwise_residual=False,
            last_layer_filter=576,
            squeeze_and_excite=0.5,
        )
    widths = [32, 16, 24, 40, 80, 112, 192, 320]
    return keras_hub.models.EfficientNetBackbone(
        stackwise_width_coefficients=[1.0] * 7,
        stackwise_depth_coefficients=[1.0] * 7,
        stackwise_kernel_sizes=[3, 3, 5, 3, 5, 5, 3],
        stackwise_num_repeats=[1, 2, 2, 3, 3, 4, 1],
        stackwise_input_filters=widths[:-1],
        stackwise_output_filters=widths[1:],
        stackwise_expansion_ratios=[1, 6, 6, 6, 6, 6, 6],
        stackwise_squeeze_and_excite_ratios=[0.25] * 7,
        stackwise_strides=[1, 2, 2, 2, 1, 2, 1],
        stackwise_block_types=["v1"] * 7,
    )


def garden(name):
    from official.vision.modeling import backbones

    spec = keras.layers.InputSpec(shape=[None, SIDE, SIDE, 3])
    family, variant = name.split()
    variant = int(variant) if variant.isdigit() else variant
    return getattr(backbones, family)(variant, input_specs=spec)


LIBRARIES = {
    "applications": (application, APPLICATIONS),
    "hub": (hub, ["ResNet", "MobileNet", "EfficientNet", "VAE"]),
    "garden": (
        garden,
        ["ResNet 50", "MobileNet MobileNetV2", "MobileNet MobileNetV3Large", "EfficientNet b0"],
    ),
}


def build(make, name, policy):
    """The model, its training step, and what that takes."""
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    try:
        model = make(name)
    finally:
        keras.mixed_precision.set_global_policy("float32")

    def step(x):
        with tf.GradientTape() as tape:
            outputs = tf.nest.flatten(model(x, training=True))
            loss = [tf.sin(y) for y in outputs]
        return outputs, tape.gradient(loss, model.trainable_weights, unconnected_gradients="zero")

    side = model.inputs[0].shape[1] or SIDE
    return model, step, tf.TensorSpec([None, side, side, 3], model.inputs[0].dtype)


def fused(step, spec):
    with tf_fused_bn.enable():
        return tf.function(step, autograph=False).get_concrete_function(spec)


_ACTIVATING = ("Relu", "Relu6", "LeakyRelu", "Elu", "Sigmoid", "Erf", "Erfc", "Tanh", "Softplus")
_ARITHMETIC = ("AddV2", "Mul", "RealDiv")


def activations_left_apart(model, spec):
    """Those after one of our ops, or after an add to it. It does not ask the pass.

    Returns how many have other readers of that value, and how many have none.
    """
    live = set(live_ops(fused(lambda x: model(x, training=True), spec).graph))
    counts = collections.Counter()

    def follow(value, is_shared, adds):
        readers = {op for op in value.consumers() if op in live}
        # A formula such as SiLU's reads the value again, in a product or for its gradient.
        is_shared |= sum(op.type not in ("Mul", "IdentityN", "Shape") for op in readers) > 1
        for op in readers:
            has_scalar = any(operand.shape.rank == 0 for operand in op.inputs)
            if op.type in _ACTIVATING:
                counts[is_shared] += 1
            elif op.type in ("Identity", "Cast") or (op.type in _ARITHMETIC and has_scalar):
                follow(op.outputs[0], is_shared, adds)
            elif op.type == "AddV2" and not adds:
                follow(op.outputs[0], is_shared, 1)

    for op in live:
        if (
            operands.gives_y(op)
            and "excite" not in operands.steps(op)
            and op.get_attr("activation") == b"none"
        ):
            if not op.get_attr("pool_window"):
                follow(op.outputs[0], False, op.get_attr("num_side_inputs"))
    return counts[True], counts[False]


def other_passes(model, spec):
    """The layers that the log names as staying apart, other than activations."""
    with stages.logged() as messages:
        graph = fused(lambda x: model(x, training=True), spec).graph
    log = "\n".join(messages)
    ops = map(graph.get_operation_by_name, re.findall(r"Left (\S+) apart", log))
    return len({label(op) for op in ops if op.type not in _ACTIVATING})


def errors(make, name):
    """Of outputs, gradients and statistics. In float64, where no value changes sides at a kink."""
    results = []
    for is_enabled in (False, True):
        model, step, spec = build(make, name, "float64")
        step = fused(step, spec) if is_enabled else step
        x = np.random.default_rng(0).normal(size=(4, *spec.shape[1:]))
        groups = *step(tf.constant(x, spec.dtype)), [w for w in model.weights if "moving" in w.name]
        results.append([np.concatenate([np.ravel(v) for v in group]) for group in groups if group])
    return [np.linalg.norm(b - a) / np.linalg.norm(a) for a, b in zip(*results, strict=True)]


def survey(make, name):
    model, step, spec = build(make, name, "float32")
    kinds = [set(kind.split("+")) for kind in fusions(fused(step, spec).graph)]
    shared, missed = activations_left_apart(model, spec)
    return {
        "norms": sum(map(norms.is_stock_norm, model._flatten_layers())),
        "on our op": len(kinds),
        "activations": sum(bool(kind & ACTIVATIONS.keys()) for kind in kinds),
        "adds": sum("add" in kind for kind in kinds),
        "pools": sum("pool" in kind for kind in kinds),
        "gates": sum("gate" in kind for kind in kinds),
        "other passes": other_passes(model, spec),
        "read elsewhere": shared,
        "missed": missed,
        "error": max(errors(make, name)),
    }


def is_whole(row):
    return row["on our op"] == row["norms"] and not row["missed"] and row["error"] <= TOLERANCE


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in LIBRARIES:
        sys.exit(__doc__)
    make, names = LIBRARIES[sys.argv[1]]
    rows = []
    for name in sys.argv[2:] or names:
        rows.append(survey(make, name))
        if len(rows) == 1:
            print("| network |", " | ".join(rows[0]), "|")
        *counts, error = rows[-1].values()
        print(f"| {name} |", *(f"{count} |" for count in counts), f"{error:.0e} |", flush=True)
    sys.exit(not all(map(is_whole, rows)))
