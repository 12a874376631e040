"""The networks whose whole steps are timed."""

from typing import Any

import tensorflow as tf

keras, layers = tf.keras, tf.keras.layers


def _unet(side: int, widths: tuple[int, ...], is_3d: bool, per_instance: bool = False) -> Any:
    """Two biased convolutions a level, and transposed ones on the way up."""
    kinds = "Conv{}D", "Conv{}DTranspose", "MaxPooling{}D"
    convolution, transposed, pool = (getattr(layers, kind.format(2 + is_3d)) for kind in kinds)

    def level(x: Any, width: int) -> Any:
        for _ in range(2):
            norm = layers.GroupNormalization(-1) if per_instance else layers.BatchNormalization()
            x = norm(convolution(width, 3, padding="same")(x))
            x = layers.LeakyReLU(0.01)(x) if is_3d or per_instance else layers.ReLU()(x)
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


def _diffusion_unet(side: int, widths: tuple[int, ...]) -> Any:
    """Residual blocks with 32 groups, SiLU and a time embedding. Each image's mean is its time."""

    def convolved(x: Any, width: int) -> Any:
        x = layers.Activation("silu")(layers.GroupNormalization(32)(x))
        return layers.Conv2D(width, 3, padding="same")(x)

    def block(x: Any, width: int) -> Any:
        embedding = layers.Reshape((1, 1, width))(layers.Dense(width)(time))
        shortcut = x if x.shape[-1] == width else layers.Conv2D(width, 1)(x)
        return shortcut + convolved(convolved(x, width) + embedding, width)

    images = keras.Input((side, side, 3))
    time = layers.Dense(256, "silu")(layers.GlobalAveragePooling2D()(images))
    x, skips = layers.Conv2D(widths[0], 3, padding="same")(images), []
    for width in widths[:-1]:
        skips.append(block(block(x, width), width))
        x = layers.Conv2D(width, 3, 2, "same")(skips[-1])
    x = block(block(x, widths[-1]), widths[-1])
    for width in widths[-2::-1]:
        x = layers.Concatenate()([layers.UpSampling2D()(x), skips.pop()])
        x = block(block(x, width), width)
    return keras.Model(images, layers.Softmax()(convolved(x, 4)))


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
    if name == "instance_unet":
        return _unet(side, (32, 64, 128, 256, 512), False, per_instance=True)
    if name == "diffusion_unet":
        return _diffusion_unet(side, (64, 128, 256))
    if name == "activation_first":
        return _activation_first(side)
    if name == "small_convolutions":
        return _small_convolutions(side)
    if name == "narrow_dense":
        return _narrow_dense(side)
    return getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3))
