"""`fit` under MirroredStrategy, on logical GPUs of one card: `python -m benchmarks.replicas NETWORK`.

Each replica's batch is 64, in mixed float16.
"""

import functools
import os
from collections.abc import Sequence

from absl import app, flags

from benchmarks import rounds
from benchmarks.rows import Row

_REPLICAS = flags.DEFINE_integer("replicas", 2, "The number of logical GPUs.", 1)
_MEGABYTES = flags.DEFINE_integer("megabytes", 24576, "Of each.", 1)
_BATCH = 64
# The variant of benchmarks.fit, whether it has jit_compile=True, and whether it has the strategy.
_COMPILED = {"enable(), jit_compile=True": ("enable", True, True)}
_FOR_ONE = {"enable(), with no strategy": ("enable", True, False), **_COMPILED}
_FOR_SEVERAL = {
    "stock, autoclustered": ("autoclustered", False, True),
    "stock": ("stock", False, True),
    "enable()": ("enable", False, True),
    **_COMPILED,
}


def main(argv: Sequence[str]) -> None:
    if len(argv) != 2:
        raise app.UsageError(f"Got {argv[1:]}: name one network, such as ResNet50.")
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "false"
    import tensorflow as tf

    parts = [tf.config.LogicalDeviceConfiguration(_MEGABYTES.value)] * _REPLICAS.value
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], parts)
    from benchmarks import training

    # NCCL needs several physical GPUs.
    strategy = tf.distribute.MirroredStrategy(None, tf.distribute.ReductionToOneDevice())
    timers: dict[str, rounds.Timer] = {}
    variants = _FOR_ONE if _REPLICAS.value == 1 else _FOR_SEVERAL
    for name, (variant, compiles, is_replicated) in variants.items():
        row = Row(argv[1], compiles=compiles, batch=_BATCH * _REPLICAS.value)
        one = training.Training(row, variant, strategy if is_replicated else None)
        timers[name] = functools.partial(one.fit, variant)
        print(f"{name}: loss {one.loss:.3f}", flush=True)
    times = rounds.measure(timers, seconds=3)
    print(f"{argv[1]} on {_REPLICAS.value}, with {one.gradient_bytes / 1e6:.0f} MB of gradients")
    first = next(iter(times.values()))
    for name, time in times.items():
        print(f"  {name:30}{time} {first.seconds / time.seconds:.2f}x")


if __name__ == "__main__":
    app.run(main)
