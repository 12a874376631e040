"""The networks whose whole steps are timed."""

from typing import Any

import tensorflow as tf

keras, layers = tf.keras, tf.keras.layers


def _unet(side: int, widths: tuple[int, ...], is_3d: bool) -> Any:
    """Two biased convolutions a level, and transposed ones on the way up."""
    kinds = "Conv{}D", "Conv{}DTranspose", "MaxPooling{}D"
    convolution, transposed, pool = (getattr(layers, kind.format(2 + is_3d)) for kind in kinds)

    def level(x: Any, width: int) -> Any:
        for _ in range(2):
            x = layers.BatchNormalization()(convolution(width, 3, padding="same")(x))
            x = layers.LeakyReLU(0.01)(x) if is_3d else layers.ReLU()(x)
        return x

    x = images = keras.Input((side, side, side, 1) if is_3d else (side, side, 3))
    skips = []
    for width in widths[:-1]:
        skips.append(level(x, width))
        x = pool()(skips[-1])
    x = level(x, widths[-1])
    for width in widths[-2::-1]:
        x = level(layers.Concatenate()([transposed(width, 2, 2)(x), skips.pop()]), width)
    return keras.Model(images, convolution(4, 1, activation="softmax")(x))


def _activation_first(side: int) -> Any:
    """As most tutorials write it."""
    model = keras.Sequential([keras.Input((side, side, 3))])
    for width in (64, 128, 256):
        for _ in range(2):
            model.add(layers.Conv2D(width, 3, padding="same", activation="relu"))
            model.add(layers.BatchNormalization())
        model.add(layers.MaxPooling2D())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(10, activation="softmax"))
    return model


def _small_convolutions(side: int) -> Any:
    """So little work that starting it takes most of the step."""
    model = keras.Sequential([keras.Input((side, side, 3))])
    for _ in range(8):
        model.add(layers.Conv2D(64, 3, padding="same"))
        model.add(layers.BatchNormalization())
        model.add(layers.ReLU())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(10, activation="softmax"))
    return model


def _narrow_dense(side: int) -> Any:
    """Its width is not a multiple of 4."""
    model = keras.Sequential([keras.Input((side, side, 3)), layers.Flatten()])
    for _ in range(8):
        model.add(layers.Dense(50))
        model.add(layers.BatchNormalization())
        model.add(layers.ReLU())
    model.add(layers.Dense(10, activation="softmax"))
    return model


def build(name: str, side: int) -> Any:
    """It takes square images, and gives probabilities for each image or for each pixel."""
    if name == "unet":
        return _unet(side, (64, 128, 256, 512, 1024), False)
    if name == "unet3d":
        return _unet(side, (32, 64, 128, 256, 320), True)
    if name == "activation_first":
        return _activation_first(side)
    if name == "small_convolutions":
        return _small_convolutions(side)
    if name == "narrow_dense":
        return _narrow_dense(side)
    return getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3))
