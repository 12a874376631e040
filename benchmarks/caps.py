"""Makes the GPU look like one with less memory, to TensorFlow and to XLA."""

import os
import subprocess

# Tuning takes minutes under a cap, and loses memory by chance. The first flag makes XLA take cuDNN's
# first choice, and the second keeps the usual gradient of a max pool, which the first would replace.
_WITHOUT_TUNING = (
    "--xla_gpu_exclude_nondeterministic_ops=true "
    "--xla_disable_hlo_passes=scatter_expander,scatter_determinism_expander"
)


def limit_memory(megabytes: int) -> None:
    """Call it before TensorFlow is imported."""
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    # XLA goes by the card's memory, and is told of the cap as a share of that.
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    share = max(100 * megabytes // int(subprocess.check_output(query)), 1)
    os.environ["XLA_FLAGS"] += f" --xla_gpu_memory_limit_slop_factor={share} {_WITHOUT_TUNING}"
    import tensorflow as tf

    cap = tf.config.LogicalDeviceConfiguration(megabytes)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], [cap])
