"""What several benchmarks need."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

from benchbn.problems import Problem

DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}


def tensor_shape(problem: Problem) -> tuple[int, ...]:
    """With all of the image's axes, as a framework takes it."""
    if problem.layout == "nchw":
        return problem.batch, problem.channels, *problem.image
    return problem.batch, *problem.image, problem.channels


def run_without_gpu(arguments: Sequence[str], settings: Mapping[str, str]) -> list[float]:
    """Runs a module in a process of its own. Returns the last two numbers that it printed."""
    environment = {**os.environ, **settings, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr}")
    return [float(word) for word in done.stdout.split()[-2:]]
