"""Seeded random ways to differentiate and to run a random model."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tests import random_models
from tests.models import L


def loss_of(model, x, training):
    """Unlike a sine, it stays well conditioned for outputs in the hundreds."""
    y = tf.cast(model(x, training=training), "float32")
    return tf.reduce_sum(tf.sqrt(1 + (y - 0.5) ** 2))


def backward(loss, x, weights):
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = loss(x)
    return value, tape.gradient(value, [x, *weights])


def twice_on_one_tape(loss, x, weights):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        value = loss(x)
    return tape.gradient(value, weights), tape.gradient(value, x)


def inside_the_block(loss, x, weights):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        value = loss(x)
        penalty = tf.reduce_sum(tf.cast(tape.gradient(value, x), "float32") ** 2)
    return tape.gradient([value, penalty], weights)


def nested(loss, x, weights):
    with tf.GradientTape() as outer:
        penalty = backward(loss, x, [])[1][0] ** 2
    return outer.gradient(penalty, weights)


def jacobian(loss, x, weights):
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = loss(x)
        values = tf.stack([value, tf.sqrt(value)])
    return tape.jacobian(values, [x, *weights[:1]])


def forward(loss, x, weights):
    with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
        value = tf.function(loss, autograph=False)(x)
    return accumulator.jvp(value)


def forward_over_backward(loss, x, weights):
    with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
        gradient = backward(loss, x, [])[1][0]
    return accumulator.jvp(gradient)


def around_a_function(loss, x, weights):
    return backward(tf.function(loss, autograph=False), x, weights)


FIRST_ORDER = [backward, twice_on_one_tape, jacobian, forward, around_a_function]
SECOND_ORDER = [inside_the_block, nested, forward_over_backward]


@dataclasses.dataclass
class Program:
    model: object
    batch: tf.Tensor
    tolerance: float
    style: Callable
    training: bool
    loss_scale: float
    spec: tf.TensorSpec
    compiles: bool
    recomputes: bool

    def trace(self):
        def run(x):
            def loss(v):
                return self.loss_scale * loss_of(self.model, v, self.training)

            return self.style(loss, x, self.model.trainable_weights)

        function = tf.function(run, autograph=False, jit_compile=self.compiles)
        return function.get_concrete_function(self.spec)


def norms_of(model):
    return [layer for layer in model._flatten_layers() if isinstance(layer, L.BatchNormalization)]


def fit_statistics(model, batch):
    """As pretrained ones fit their inputs."""
    norms = norms_of(model)
    settings = [(norm.momentum, norm.trainable) for norm in norms]
    for norm in norms:
        norm.momentum, norm.trainable = 0.0, True
    model(batch, training=True)
    for norm, (momentum, trainable) in zip(norms, settings, strict=True):
        norm.momentum, norm.trainable = momentum, trainable


def draw(seed, styles):
    """Equal seeds give equal copies. The seeds take the styles in turn."""
    rng = np.random.default_rng([seed, 1])
    style = styles[seed % len(styles)]
    is_narrow = style in (backward, twice_on_one_tape, around_a_function) and rng.random() < 0.6
    policies = ["mixed_float16", "mixed_bfloat16"] if is_narrow else ["float32", "float64"]
    model, batch, tolerance = random_models.build(
        seed,
        policy=rng.choice(policies),
        blocks=int(rng.integers(1, 3)),
        has_norms=is_narrow or rng.random() < 0.8,
        is_smooth=is_narrow or style in (forward, *SECOND_ORDER),
    )
    training, loss_scale = bool(rng.random() < 0.6), 1.0
    if is_narrow:  # Pixels that nobody scaled, and a scaled loss.
        batch, loss_scale = batch * 128, 8.0
        fit_statistics(model, batch)
    sizes = [size if rng.random() < 0.6 else None for size in batch.shape[:-1]]
    compiles = bool(rng.random() < 0.4) and style is not jacobian
    if not (training or compiles) and style is backward and sizes[0] is None:
        batch = batch[:0]
    spec = tf.TensorSpec([*sizes, batch.shape[-1]], batch.dtype)
    recomputes = bool(rng.random() < 0.5)
    return Program(model, batch, tolerance, style, training, loss_scale, spec, compiles, recomputes)
