"""Whole `model.fit` steps on the CPU, fused and stock: `python -m benchmarks.cpu_models`.

keras.applications' networks at 224 x 224 in float32, with SGD. Each runs in a process of its own.
"""

import resource
import statistics
import time
from collections.abc import Sequence

import numpy as np
from absl import app, flags

from benchmarks import common

_ONE = flags.DEFINE_list("one", None, "A network and a variant: times them in this process.")
_BATCH = flags.DEFINE_integer("batch", 32, "Images per step.", 1)
_STEPS = flags.DEFINE_integer("steps", 4, "Timed steps, after one that traces.", 1)

_NETWORKS = ("ResNet50", "MobileNetV2", "EfficientNetB0")


def _seconds_per_step(network: str, variant: str) -> float:
    import keras

    import tf_fused_bn

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, network)(weights=None)
    if variant == "fused":
        model = tf_fused_bn.fuse(model)
    model.compile(keras.optimizers.SGD(1e-3, momentum=0.9), "sparse_categorical_crossentropy")
    images = np.random.default_rng(0).standard_normal((_BATCH.value, 224, 224, 3), "float32")
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    labels = np.arange(len(images)) % 1000
    model.fit(images, labels, len(images), epochs=_STEPS.value + 1, verbose=0, callbacks=[clock])
    return float(statistics.median(np.diff(ends)))


def _spawn(network: str, variant: str) -> list[float]:
    settings = [f"--batch={_BATCH.value}", f"--steps={_STEPS.value}"]
    return common.run_without_gpu(
        ["benchmarks.cpu_models", f"--one={network},{variant}", *settings], {}
    )


def main(_: Sequence[str]) -> None:
    if one := _ONE.value:
        print(_seconds_per_step(*one), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
        return
    print(f"batch {_BATCH.value:<8}stock, s  fused, s  speed-up  peak MB, stock  fused")
    for network in _NETWORKS:
        (stock, stock_peak), (fused, fused_peak) = (_spawn(network, v) for v in ("stock", "fused"))
        times = f"{stock:8.2f}{fused:10.2f}{stock / fused:10.2f}"
        print(f"{network:14}{times}{stock_peak / 1e6:16.0f}{fused_peak / 1e6:7.0f}", flush=True)


if __name__ == "__main__":
    app.run(main)
