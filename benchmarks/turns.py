"""Processes that prepare side by side. While one is timed, the rest are suspended."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

Preparation = Callable[[], Callable[[], Any]]  # It returns the measurement.


@contextlib.contextmanager
def shared_tuning() -> Iterator[None]:
    """XLA's tuning takes most of a run. The processes share its results, and skip its checks of cuDNN."""
    with tempfile.TemporaryDirectory() as tuned:
        tuning = f"--xla_gpu_per_fusion_autotune_cache_dir={tuned} --xla_gpu_autotune_level=2"
        os.environ["XLA_FLAGS"] = f"{tuning} {os.environ.get('XLA_FLAGS', '')}"
        yield


@contextlib.contextmanager
def busy_neighbours(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
            stack.callback(stack.enter_context(process).kill)
        yield


def _work(prepare: Preparation, parent: Connection) -> None:
    measure = prepare()
    parent.send("ready")
    parent.recv()
    parent.send(measure())


def _measure_alone(worker: Connection, others: list[psutil.Process]) -> Any:
    worker.recv()
    for process in others:
        process.suspend()
    try:
        worker.send("go")
        return worker.recv()
    finally:
        for process in others:
            process.resume()


def take(preparations: Sequence[Preparation], jobs: int) -> Iterator[tuple[int, Any]]:
    """Each one's index and result, as they come. The result is None if its process failed."""
    spawn, waiting = multiprocessing.get_context("spawn"), list(enumerate(preparations))
    running: dict[Connection, tuple[int, multiprocessing.process.BaseProcess]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            (index, prepare), (ours, theirs) = waiting.pop(0), spawn.Pipe()
            started = spawn.Process(target=_work, args=(prepare, theirs))
            started.start()
            theirs.close()
            running[ours] = index, started
        worker = next(iter(running.keys() & wait(running)))
        index, process = running.pop(worker)
        others = [psutil.Process(other.pid) for _, other in running.values() if other.is_alive()]
        try:
            result = _measure_alone(worker, others)
        except EOFError:
            result = None
        process.kill()  # Freeing a large graph takes seconds.
        process.join()
        yield index, result
