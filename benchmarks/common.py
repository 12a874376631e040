"""What several benchmarks need."""

import dataclasses
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from benchbn.problems import Problem

DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}
FUSIONS = ("gelu", "gelu_tanh", "mish", "elu", "add_after")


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


def finish(problem: Problem, y: Any, side: Any, activation: Callable[[Any], Any]) -> Any:
    """What follows a peer's normalization."""
    if not problem.add:
        return activation(y)
    return activation(y) + side if problem.adds_after else activation(y + side)


def with_fusion(sites: Iterable[Problem], fusion: str) -> list[Problem]:
    """The sites that have an activation, with another, or with their add after it."""
    if fusion == "add_after":
        return [dataclasses.replace(site, adds_after=True) for site in sites if site.add]
    activated = [site for site in sites if site.activation != "none"]
    return [dataclasses.replace(site, activation=fusion) for site in activated]
