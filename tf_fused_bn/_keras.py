"""The Keras behind tf.keras: Keras 3, or tf_keras under TF_USE_LEGACY_KERAS=1."""

from typing import Any

import tensorflow as tf

keras: Any = tf.keras
Layer: Any = keras.layers.Layer
StockBatchNormalization: Any = keras.layers.BatchNormalization

IS_LEGACY: bool = StockBatchNormalization.__module__.startswith("tf_keras")

register = keras.utils.register_keras_serializable(package="tf_fused_bn")
