"""All of one device's tables: `python -m benchmarks cpu` or `python -m benchmarks gpu`."""

import subprocess
import sys
from collections.abc import Sequence

from absl import app

_BENCHMARKS = {
    "cpu": ("cpu_sites", "cpu_threads", "cpu_models"),
    "gpu": ("gpu_sites",),
}


def main(argv: Sequence[str]) -> None:
    if len(argv) != 2 or argv[1] not in _BENCHMARKS:
        raise app.UsageError(f"Got {argv[1:]}: name one device, cpu or gpu.")
    for name in _BENCHMARKS[argv[1]]:
        print(f"\n# benchmarks.{name}", flush=True)
        # A process each, since frameworks keep the memory that they take.
        if status := subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
            sys.exit(status)


if __name__ == "__main__":
    app.run(main)
