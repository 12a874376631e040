"""The models behind tests/stored/0.3-rewritten, as they were before `fuse` or `unfuse`."""

from tests.models import Block, L, residual_network
from tf_fused_bn import FusedBatchNormalization
from tf_fused_bn._keras import keras


def sequential():
    layers = [L.Dense(4), L.BatchNormalization(), L.ReLU(), L.BatchNormalization(), L.LeakyReLU()]
    return keras.Sequential([keras.Input((2,)), *layers])


def nested():
    image = keras.Input((6, 6, 3))
    y = Block()(sequential()(residual_network()(image)))
    return keras.Model(image, L.ReLU()(L.BatchNormalization()(y)))


def operator():
    x = keras.Input((4,))
    return keras.Model(x, L.Activation("swish")(L.BatchNormalization()(L.Dense(4)(x)) + x))


def masked():
    """`+` drops the mask, so the pool takes in every step."""
    x = keras.Input((5, 4))
    y = L.BatchNormalization()(L.Dense(4)(L.Masking()(x))) + x
    return keras.Model(x, L.GlobalAveragePooling1D()(L.Activation("swish")(y)))


class HandFused(L.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm = FusedBatchNormalization(activation="relu6")

    def call(self, x):
        return self.norm([x * 2, x])


def own():
    x = keras.Input((4,))
    y = FusedBatchNormalization(activation="elu")([HandFused()(L.Dense(4)(x)), x])
    return keras.Model(x, y)


FUSED, UNFUSED = (sequential, nested, operator, masked), (own,)
CUSTOM_OBJECTS = {"Block": Block, "HandFused": HandFused}
