"""`fit` under MirroredStrategy, on logical GPUs of one card: `python -m benchmarks.replicas NETWORK`.

Each replica's batch is 64, in mixed float16.
"""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from absl import app, flags

from benchmarks import rounds
from benchmarks.rows import Row

_REPLICAS = flags.DEFINE_integer("replicas", 2, "The number of logical GPUs.", 1)
_MEGABYTES = flags.DEFINE_integer("megabytes", 24576, "Of each.", 1)
_BATCH = 64
# The variant of benchmarks.fit, whether it is compiled with jit_compile=True, and autoclustering.
_VARIANTS = {
    "stock": ("stock", False, False),
    "stock, autoclustered": ("stock", False, True),
    "enable()": ("enable", False, False),
    "enable(), jit_compile=True": ("enable", True, False),
}
_ALONE = "enable(), with no strategy"


def main(argv: Sequence[str]) -> None:
    if len(argv) != 2:
        raise app.UsageError(f"Got {argv[1:]}: name one network, such as ResNet50.")
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "false"
    import tensorflow as tf

    parts = [tf.config.LogicalDeviceConfiguration(_MEGABYTES.value)] * _REPLICAS.value
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], parts)
    from benchmarks import training

    @contextlib.contextmanager
    def clustering(is_on: bool) -> Iterator[None]:
        tf.config.optimizer.set_jit("autoclustering" if is_on else False)
        yield
        tf.config.optimizer.set_jit(False)

    def timed(one: Any, variant: str, clusters: bool, count: int) -> float:
        with clustering(clusters):
            return float(one.fit(variant, count))

    # NCCL needs several physical GPUs.
    strategy = tf.distribute.MirroredStrategy(None, tf.distribute.ReductionToOneDevice())
    timers: dict[str, rounds.Timer] = {}
    alone = {_ALONE: ("enable", True, False)} if _REPLICAS.value == 1 else {}
    for name, (variant, compiles, clusters) in (_VARIANTS | alone).items():
        row = Row(argv[1], compiles=compiles, batch=_BATCH * _REPLICAS.value)
        with clustering(clusters):
            one = training.Training(row, variant, None if name == _ALONE else strategy)
        timers[name] = functools.partial(timed, one, variant, clusters)
        timers[name](10)  # Autoclustering compiles only what has run a few times.
        print(f"{name}: loss {one.loss:.3f}", flush=True)
    times = rounds.measure(timers, seconds=3)
    print(f"{argv[1]} on {_REPLICAS.value}, with {one.gradient_bytes / 1e6:.0f} MB of gradients")
    first = next(iter(times.values()))
    for name, time in times.items():
        print(f"  {name:30}{time} {first.seconds / time.seconds:.2f}x")


if __name__ == "__main__":
    app.run(main)
