"""How much memory a step takes, on the GPU if there is one."""

from collections.abc import Callable

import tensorflow as tf


def peak_bytes(step: Callable[[], object]) -> int:
    """Beyond what was in use before. It is 0 where TensorFlow's allocator does not count."""
    device = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
    try:
        tf.config.experimental.reset_memory_stats(device)
    except ValueError:
        return 0
    before = tf.config.experimental.get_memory_info(device)["current"]
    step()
    return int(tf.config.experimental.get_memory_info(device)["peak"] - before)
