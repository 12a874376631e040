"""ResNet-50 v1.5 in custom layers, as model libraries write it."""

import tensorflow as tf

from tests.models import L
from tf_fused_bn._keras import keras


class Unit(L.Layer):
    def __init__(self, width, size, stride=1):
        super().__init__()
        self.convolution = L.Conv2D(width, size, stride, "same", use_bias=False)
        self.norm = L.BatchNormalization()

    def call(self, x, training=False):
        return self.norm(self.convolution(x), training=training)


class Block(L.Layer):
    def __init__(self, width, stride, is_first):
        super().__init__()
        self.narrow, self.middle = Unit(width, 1), Unit(width, 3, stride)
        self.widen = Unit(4 * width, 1)
        self.project = Unit(4 * width, 1, stride) if is_first else None

    def call(self, x, training=False):
        shortcut = self.project(x, training=training) if self.project else x
        for unit in (self.narrow, self.middle):
            x = tf.nn.relu(unit(x, training=training))
        return tf.nn.relu(self.widen(x, training=training) + shortcut)


def build(side):
    stem = [Unit(64, 7, 2), L.ReLU(), L.MaxPooling2D(3, 2, "same")]
    blocks = [
        Block(width, stride if index == 0 else 1, index == 0)
        for width, stride, depth in ((64, 1, 3), (128, 2, 4), (256, 2, 6), (512, 2, 3))
        for index in range(depth)
    ]
    head = [L.GlobalAveragePooling2D(), L.Dense(1000, activation="softmax")]
    return keras.Sequential([keras.Input((side, side, 3)), *stem, *blocks, *head])
