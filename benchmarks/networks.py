"""The networks whose whole steps are timed."""

from typing import Any

import tensorflow as tf

keras, layers = tf.keras, tf.keras.layers


class Unit(tf.keras.layers.Layer):
    def __init__(self, width: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = layers.Conv2D(width, size, stride, "same", use_bias=False)
        self.norm = layers.BatchNormalization()

    def call(self, x: Any, training: bool = False) -> Any:
        return self.norm(self.convolution(x), training=training)


class Block(tf.keras.layers.Layer):
    def __init__(self, width: int, stride: int, is_first: bool) -> None:
        super().__init__()
        self.narrow, self.middle = Unit(width, 1), Unit(width, 3, stride)
        self.widen = Unit(4 * width, 1)
        self.project = Unit(4 * width, 1, stride) if is_first else None

    def call(self, x: Any, training: bool = False) -> Any:
        shortcut = self.project(x, training=training) if self.project else x
        for unit in (self.narrow, self.middle):
            x = tf.nn.relu(unit(x, training=training))
        return tf.nn.relu(self.widen(x, training=training) + shortcut)


def _resnet_in_custom_layers(side: int) -> Any:
    """ResNet-50 v1.5, as model libraries write it."""
    stem = [Unit(64, 7, 2), layers.ReLU(), layers.MaxPooling2D(3, 2, "same")]
    blocks = [
        Block(width, stride if index == 0 else 1, index == 0)
        for width, stride, depth in ((64, 1, 3), (128, 2, 4), (256, 2, 6), (512, 2, 3))
        for index in range(depth)
    ]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(1000, activation="softmax")]
    return keras.Sequential([keras.Input((side, side, 3)), *stem, *blocks, *head])


def build(name: str, side: int) -> Any:
    """A classifier of square images that gives probabilities."""
    if name == "custom":
        return _resnet_in_custom_layers(side)
    if name == "demo":
        from examples import digits

        logits = digits.classifier(digits.backbone())
        return keras.Model(logits.input, layers.Softmax()(logits.output))
    return getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3))
