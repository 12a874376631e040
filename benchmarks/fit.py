"""`model.fit` and its step alone, beside stock: `python -m benchmarks.fit cpu|gpu [PATTERN...]`.

A PATTERN is a regular expression that picks rows by name. Each row has a process of its own.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence

from absl import app, flags

from benchmarks import caps, rows, turns
from benchmarks.rounds import Result
from benchmarks.rows import Row

_VARIANTS = flags.DEFINE_list(
    "variants",
    None,
    "In place of each row's own. Each is stock, enable or recompute, then -NAME for each name of "
    "FUSED_BN_SKIP, or stock+loop or autoclustered. Ratios are to the first.",
)
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Each gives each variant at least a second.", 1)
_JOBS = flags.DEFINE_integer(
    "jobs", 1, "Rows that prepare at once, in 10 GB each. While one is timed, the rest wait.", 1
)


def _prepare(
    row: Row, device: str, variants: list[str], count: int
) -> Callable[[], dict[str, Result]]:
    os.environ["TF_USE_LEGACY_KERAS"] = str(int(row.keras == "tf_keras"))
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    os.environ["FUSED_BN_TWO_PASS"] = str(int(row.two_pass))
    if row.channels_first:
        os.environ["XLA_FLAGS"] += " --xla_gpu_force_conv_nchw=true"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if row.megabytes:
        caps.limit_memory(row.megabytes)
    import tensorflow as tf

    from benchmarks import training

    if not tf.config.list_logical_devices(device.upper()):
        sys.exit(f"TensorFlow sees no {device}.")
    trainings = training.prepare(row, variants)

    def measure() -> dict[str, Result]:
        with turns.busy_neighbours(2 * len(os.sched_getaffinity(0)) * row.is_host_busy):
            return training.measure(trainings, variants, count)

    return measure


def _lines(results: dict[str, Result]) -> list[str]:
    base = next(iter(results.values()))
    return [f"  {name:24}{_columns(result, base)}" for name, result in results.items()]


def _columns(result: Result, base: Result) -> str:
    times = [
        f"{name} {time} {first.seconds / time.seconds:.2f}x"
        for name, time, first in (("fit", result.fit, base.fit), ("step", result.step, base.step))
        if time and first
    ]
    if result.peak and base.peak:
        times.append(f"{result.peak / 1e6:6.0f} MB {result.peak / base.peak:.2f}")
    return "   ".join(times)


def run(device: str, chosen: Sequence[Row]) -> bool:
    """Returns whether every row was timed."""
    preparations = [
        functools.partial(_prepare, row, device, _VARIANTS.value or row.variants, _ROUNDS.value)
        for row in chosen
    ]
    is_whole = True
    for index, results in turns.take(preparations, _JOBS.value):
        print(chosen[index], *(_lines(results) if results else ["  failed"]), sep="\n", flush=True)
        is_whole &= bool(results)
    return is_whole


def main(argv: Sequence[str]) -> int:
    device, *patterns = argv[1:] or [""]
    if device not in ("cpu", "gpu"):
        raise app.UsageError(f"The device is {device!r}: name one, cpu or gpu.")
    for variant in _VARIANTS.value or ():
        if not re.fullmatch(r"(stock|enable|recompute)(-\w+)*|stock\+loop|autoclustered", variant):
            raise app.UsageError(f"--variants has {variant!r}: use stock, enable or recompute.")
    table = rows.GPU if device == "gpu" else rows.CPU
    matches = [row for text in patterns or [""] for row in table if re.search(text, str(row))]
    chosen = list(dict.fromkeys(matches))
    if not chosen:
        raise app.UsageError(f"No row matches {patterns}. They are {' '.join(map(str, table))}")
    with turns.shared_tuning():
        return 0 if run(device, chosen) else 1


if __name__ == "__main__":
    app.run(main)
