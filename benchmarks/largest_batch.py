"""Which batches train under a cap on GPU memory, with stock, `enable()` and `recompute=True`.

`python -m benchmarks.largest_batch NETWORK --stock=96,112,128 --enable=224,256,288`
Each batch has a process of its own, and all run at once.
"""

import dataclasses
import multiprocessing
import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from absl import app, flags

from benchmarks import rows

_CAP = flags.DEFINE_integer("megabytes", 4096, "All that TensorFlow may take of the GPU.", 1)
_BATCHES = {
    name: flags.DEFINE_list(name, [], f"The batch sizes to try with {name}.")
    for name in ("stock", "enable", "recompute")
}


def _trains(row: rows.Row, variant: str, megabytes: int) -> bool:
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    # XLA goes by the card's memory, and is told of the cap as a share of that.
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    share = max(100 * megabytes // int(subprocess.check_output(query)), 1)
    flag = f"--xla_gpu_memory_limit_slop_factor={share}"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"
    import tensorflow as tf

    cap = tf.config.LogicalDeviceConfiguration(megabytes)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], [cap])
    from benchmarks import training

    try:
        training.Training(row, variant)
    except tf.errors.ResourceExhaustedError:
        return False
    return True


def main(argv: Sequence[str]) -> None:
    known = {row.network: row for row in reversed(rows.GPU)}
    if len(argv) != 2 or argv[1] not in known:
        raise app.UsageError(f"Got {argv[1:]}: name one of {', '.join(known)}.")
    tries = [(name, int(batch)) for name, flag in _BATCHES.items() for batch in flag.value]
    with ProcessPoolExecutor(len(tries), multiprocessing.get_context("spawn")) as pool:
        results = [
            pool.submit(_trains, dataclasses.replace(known[argv[1]], batch=batch), name, _CAP.value)
            for name, batch in tries
        ]
        for (name, batch), result in zip(tries, results, strict=True):
            outcome = "trains" if result.result() else "runs out of memory"
            print(f"{argv[1]} in {_CAP.value} MB, {name}, batch {batch}: {outcome}", flush=True)


if __name__ == "__main__":
    app.run(main)
