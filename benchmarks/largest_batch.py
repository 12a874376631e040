"""The largest batch that trains under a cap on GPU memory, with stock and with plain `enable()`.

`python -m benchmarks.largest_batch [NETWORK...] --megabytes=2048,4096,8192`
It then times both steps at stock's largest batch. Each try has a process of its own, since TensorFlow
is not sound after running out of memory.
"""

import dataclasses
import functools
import math
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from absl import app, flags

from benchmarks import caps, rounds, rows, turns
from benchmarks.rows import Row

_CAPS = flags.DEFINE_list("megabytes", "2048,4096,8192", "What TensorFlow may take of the GPU.")
_JOBS = flags.DEFINE_integer("jobs", 1, "Processes at once. The GPU must hold all their caps.", 1)

# Where the search starts: about the megabytes that each variant needs for an image.
_NETWORKS = {
    "ResNet50": {"stock": 32, "enable": 18},
    "MobileNetV2": {"stock": 18, "enable": 10},
    "EfficientNetB0": {"stock": 25, "enable": 10},
    "DenseNet121": {"stock": 32, "enable": 19},
    "unet": {"stock": 117, "enable": 95},
}
_VARIANTS = ("stock", "enable")
_FIRST_STEP, _PRECISION = 1.09, 1.05


def _name(row: Row) -> str:
    return f"{row.network} in {row.megabytes} MB"


def largest(trains: Callable[[int], bool], guess: int) -> int:
    """It trains, and one that is at most 5% larger, or the next, does not. It is 0 if none trains."""
    low, high, step = 0, math.inf, _FIRST_STEP
    batch = max(guess, 1)
    while high > max(low * _PRECISION, low + 1):
        low, high = (batch, high) if trains(batch) else (low, batch)
        if high == math.inf:
            batch = math.ceil(low * step)
        else:
            batch = int((low + high) / 2) if low else max(int(high / step), 1)
        step *= _FIRST_STEP
    return low


def _training(row: Row, variant: str, batch: int) -> Any:
    caps.limit_memory(row.megabytes)
    import tensorflow as tf

    from benchmarks import training

    try:
        return training.Training(dataclasses.replace(row, batch=batch), variant)
    except tf.errors.ResourceExhaustedError:
        return None


def _outcome(row: Row, variant: str, batch: int) -> str:
    if one := _training(row, variant, batch):
        return f"trains, with a peak of {one.peak_bytes(variant) / 1e6:.0f} MB"
    return "runs out"


def _trains(row: Row, variant: str, batch: int) -> bool:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            outcome = pool.submit(_outcome, row, variant, batch).result()
        except BrokenProcessPool:
            outcome = "aborts"
    print(f"  {_name(row)}, {variant}, batch {batch}: {outcome}", flush=True)
    return outcome.startswith("trains")


def _search(row: Row, variant: str) -> int:
    guess = row.megabytes // _NETWORKS[row.network][variant]
    return largest(functools.partial(_trains, row, variant), guess)


def _prepare(row: Row, variant: str, batch: int) -> Callable[[], rounds.Time]:
    timer = functools.partial(_training(row, variant, batch).steps, variant)
    return lambda: rounds.measure({variant: timer}, seconds=0.3)[variant]


def main(argv: Sequence[str]) -> None:
    if not _NETWORKS.keys() >= set(argv[1:]):
        raise app.UsageError(f"Got {argv[1:]}: name any of {', '.join(_NETWORKS)}.")
    known = {row.network: row for row in reversed(rows.GPU)}
    cases = [
        dataclasses.replace(known[name], megabytes=int(cap))
        for name in argv[1:] or _NETWORKS
        for cap in _CAPS.value
    ]
    pairs = [(case, variant) for case in cases for variant in _VARIANTS]
    with turns.shared_tuning():
        with ThreadPoolExecutor(_JOBS.value) as pool:
            batches = dict(zip(pairs, pool.map(lambda pair: _search(*pair), pairs), strict=True))
        preparations = [functools.partial(_prepare, c, v, batches[c, "stock"]) for c, v in pairs]
        times = {pairs[index]: time for index, time in turns.take(preparations, _JOBS.value)}
    for case in cases:
        stock, ours = (batches[case, variant] for variant in _VARIANTS)
        steps = ", ".join(f"{variant} {times[case, variant] or 'failed'}" for variant in _VARIANTS)
        print(f"{_name(case)}: stock's largest is {stock}, and ours {ours}. At {stock}: {steps}")


if __name__ == "__main__":
    app.run(main)
