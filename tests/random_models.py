"""Seeded random small models, and their comparison with a separate stock copy."""

import numpy as np
import tensorflow as tf

from tests.models import L
from tests.support import assert_close, assert_each_close
from tf_fused_bn._keras import keras

WIDTH = 4
# In 16 bits, rounding would put values on other sides of a kink or of a tie.
KINKED = [L.ReLU, lambda: L.ReLU(6.0), lambda: L.LeakyReLU(0.1)]
SMOOTH = [lambda name=name: L.Activation(name) for name in ("swish", "gelu", "elu", "tanh", "mish")]
TOLERANCE = {"float64": 1e-6, "float32": 2e-4, "mixed_float16": 2e-2, "mixed_bfloat16": 0.16}


class Shift(L.Layer):
    """Shows which `training` it got, as Dropout does, but without chance."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, x, training=None):
        return x + 0.5 if training else x


class Grouped(L.GroupNormalization):
    """It is called as a batch norm is."""

    def call(self, x, training=None):
        return super().call(x)


class Custom(L.Layer):
    def __init__(self, first, norm, activation, adds_after, **kwargs):
        super().__init__(**kwargs)
        self.first, self.norm, self.last, self.adds_after = first, norm, activation, adds_after
        self.supports_masking = True

    def call(self, x, training=None):
        y = self.norm(self.first(x), training=training)
        return self.last(y) + x if self.adds_after else self.last(y + x)


class Builder:
    def __init__(
        self,
        seed,
        policy=None,
        has_norms=True,
        is_smooth=False,
        kind=None,
        only=None,
        has_groups=False,
    ):
        self.has_groups = has_groups
        self.only = only  # A kind of block.
        self.rng = np.random.default_rng(seed)
        self.policy = str(policy or self.pick("float64", "float32", "float32", "mixed_float16"))
        self.has_norms, self.is_smooth = has_norms, is_smooth or self.policy == "mixed_float16"
        self.kind = kind or self.pick("images", "images", "sequences", "masked")
        self.shape = (6, 6, WIDTH) if self.kind == "images" else (5, WIDTH)
        self.norms, self.activations = [], []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def sometimes(self, chance):
        return self.rng.random() < chance

    def linear(self):
        settings = dict(use_bias=self.sometimes(0.6))
        if self.kind != "images":
            return L.Dense(WIDTH, **settings)
        if self.sometimes(0.3):
            return L.DepthwiseConv2D(3, padding="same", **settings)
        return L.Conv2D(WIDTH, self.pick(1, 3), padding="same", **settings)

    def norm(self):
        if not self.has_norms:
            return Shift()
        if self.norms and self.sometimes(0.15):
            return self.pick(*self.norms)
        settings = dict(scale=self.sometimes(0.8), center=self.sometimes(0.8))
        if self.has_groups and self.sometimes(0.7):
            self.norms.append(Grouped(self.pick(1, 2, -1), **settings))
            return self.norms[-1]
        settings |= dict(momentum=self.pick(0.5, 0.9), trainable=self.sometimes(0.8))
        if self.policy == "mixed_float16" and self.sometimes(0.2):
            settings["dtype"] = "float32"
        self.norms.append(L.BatchNormalization(**settings))
        return self.norms[-1]

    def activation(self):
        if not (self.activations and self.sometimes(0.1)):
            kinds = SMOOTH if self.is_smooth else KINKED * 2 + SMOOTH
            self.activations.append(self.pick(*kinds)())
        return self.pick(*self.activations[-2:])

    def unit(self, x):
        forced = {"training": self.pick(False, True)} if self.sometimes(0.15) else {}
        norm, y = self.norm(), self.linear()(x)
        if self.has_groups and self.sometimes(0.4):
            y = L.Add()([y, L.Dense(WIDTH)(L.GlobalAveragePooling2D(keepdims=True)(x))])
        return norm(y, **forced)

    def block(self, x, depth):
        kind = self.only or self.pick(
            *["residual"] * 3,
            "plain",
            "after",
            "tapped",
            "custom",
            "nested",
            "chain",
            "first",
            "excited",
            "skipped",
            "branches",
        )
        if kind == "first":
            return self.norm()(self.activation()(self.linear()(x)))
        if kind == "excited" and self.kind == "images":
            y = self.activation()(self.unit(x))
            return L.Multiply()([y, L.Dense(WIDTH, "sigmoid")(L.GlobalAveragePooling2D()(y))])
        if kind == "skipped" and self.kind == "images" and not self.is_smooth:
            y = self.activation()(self.unit(x))
            return L.Add()([y, L.Conv2DTranspose(WIDTH, 2, 2)(L.MaxPooling2D()(y))])
        if kind == "plain":
            return self.activation()(self.unit(x))
        if kind == "after":
            return L.Add()([self.activation()(self.unit(x)), x])
        if kind == "tapped":
            y = self.unit(x)
            return L.Multiply()([self.activation()(y), L.Activation("sigmoid")(y)])
        if kind == "custom":
            norm = L.BatchNormalization(momentum=0.5) if self.has_norms else Shift()
            return Custom(self.linear(), norm, self.activation(), self.sometimes(0.3))(x)
        if kind == "chain":
            return keras.Sequential([self.linear(), self.norm(), self.activation()])(x)
        if kind == "nested" and depth == 0:
            inner = self.network(self.pick(1, 2), depth + 1)
            inner.trainable = self.sometimes(0.7)
            return inner(x, training=False) if self.sometimes(0.3) else inner(x)
        if kind == "branches":
            branches = [self.unit(x), self.linear()(x), self.activation()(self.unit(x))]
            return self.activation()(L.Add()([L.Add()(branches[:2]), branches[2]]))
        projections = lambda: self.linear()(x), lambda: self.unit(x)  # noqa: E731
        shortcut = self.pick(lambda: x, lambda: Shift()(x), *projections, projections[0])()
        return self.activation()(
            L.Add()(self.pick(list, lambda v: v[::-1])([self.unit(x), shortcut]))
        )

    def network(self, blocks, depth=0):
        dtype = keras.mixed_precision.global_policy().compute_dtype
        x = inputs = keras.Input(self.shape, dtype=dtype)
        if depth == 0 and self.kind == "masked":
            x = L.Masking()(x)
        for _ in range(blocks):
            x = self.block(x, depth)
        if depth > 0:
            return keras.Model(inputs, x)
        if self.kind != "images":
            return keras.Model(inputs, L.GlobalAveragePooling1D()(x))
        if not self.is_smooth and self.sometimes(0.6):
            x = self.activation()(self.unit(x))
            x = L.MaxPooling2D(self.pick(2, 3), 2, self.pick("same", "valid"))(x)
        return keras.Model(inputs, x)


def build(seed, blocks=None, computes_in=None, **settings):
    """A model, a batch for it, and the tolerance of its dtype. Equal seeds give equal copies."""
    builder = Builder(seed, **settings)
    keras.mixed_precision.set_global_policy(computes_in or builder.policy)
    try:
        model = builder.network(blocks or builder.pick(2, 3, 4))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    rng = builder.rng
    for weight in model.weights:
        is_positive = "gamma" in weight.name or "variance" in weight.name
        values = (
            rng.uniform(0.5, 1.5, weight.shape) if is_positive else rng.normal(0, 0.4, weight.shape)
        )
        weight.assign(tf.cast(values, weight.dtype))
    batch = rng.normal(size=(6, *builder.shape))
    if builder.kind == "masked":
        batch[:, 2:] *= rng.random((6, 3, 1)) < 0.6
    return model, tf.cast(batch, model.inputs[0].dtype), TOLERANCE[builder.policy]


def step(model, batch):
    """Outputs and gradients in training, and then outputs in inference."""
    with tf.GradientTape() as tape:
        tape.watch(batch)
        y = model(batch, training=True)
        loss = tf.reduce_sum(tf.sin(tf.cast(y, "float64")))
    gradients = tape.gradient(loss, [batch, *model.trainable_weights])
    return {"y": y, "gradients": gradients, "inferred": model(batch, training=False)}


def without_noise(gradients, precise):
    """In 16 bits, a gradient whose terms cancel is only noise, so it gives way to the precise one."""
    pairs = zip(gradients, precise, strict=True)
    return [b if np.linalg.norm(b) < 0.1 * np.linalg.norm(a) else a for a, b in pairs]


def assert_matches_stock(seed, speed_up, **settings):
    """`speed_up(model, batch)` returns the model that it ran, and the results of `step`."""
    stock, batch, tolerance = build(seed, **settings)
    model, found = speed_up(build(seed, **settings)[0], batch)
    wanted = step(stock, batch)
    if stock.compute_dtype in ("float16", "bfloat16"):
        precise = step(build(seed, computes_in="float32", **settings)[0], batch)
        wanted["gradients"] = without_noise(wanted["gradients"], precise["gradients"])
    for name in ("y", "inferred"):
        assert_close(found[name], wanted[name], tolerance, name=name)
    assert_each_close(found["gradients"], wanted["gradients"], tolerance)
    # In order: these are the moving statistics, and all else as it was.
    for a, b in zip(model.get_weights(), stock.get_weights(), strict=True):
        assert_close(a, b, tolerance, 1, "a weight")
    assert len(model.trainable_weights) == len(stock.trainable_weights)
