"""torch.compile's fusions for some problems, replayed as CUDA graphs.

It compiles one function at a time and slowly, so several processes share the problems.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchbn import timing
from benchbn.problems import Problem
from benchmarks import common


def activation(name: str) -> Callable[[Any], Any]:
    from torch.nn import functional

    others: dict[str, Callable[[Any], Any]] = {
        "none": lambda v: v,
        "hard_silu": functional.hardswish,
        "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    }
    return others.get(name) or getattr(functional, name)


@functools.cache
def _compiled(problem: Problem) -> Callable[..., Any]:
    import torch
    from torch.nn import functional

    activate = activation(problem.activation)

    def norm(x: Any, side: Any, shift: Any, *vectors: Any) -> Any:
        if problem.groups:
            parameters = (vector.to(x.dtype) for vector in vectors[2:])
            y = functional.group_norm(x + shift, problem.groups, *parameters, problem.epsilon)
        else:
            y = functional.batch_norm(x, *vectors, problem.training, 0.1, problem.epsilon)
        return common.finish(problem, y, side, activate)

    # Every problem compiles the same code object.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    return torch.compile(norm, dynamic=False, fullgraph=True)  # type: ignore


def _step(problem: Problem) -> timing.Work:
    import torch

    def tensor(learns: bool) -> Any:
        last = problem.layout == "nhwc"
        dtype = getattr(torch, common.DTYPES[problem.dtype])
        values = torch.randn(common.tensor_shape(problem), dtype=dtype, device="cuda")
        return (values.movedim(-1, 1) if last else values).requires_grad_(learns)

    x, side, dy = tensor(problem.training), tensor(problem.training), tensor(False)
    vectors = [
        torch.ones(problem.channels, device="cuda", requires_grad=learns and problem.training)
        for learns in (False, False, True, True)
    ]

    shift = x.new_zeros(*x.shape[:2], *[1] * len(problem.image), requires_grad=True)

    def step() -> Any:
        y = _compiled(problem)(x, side, shift, *vectors)
        sources = [x, *vectors[2:], *[side] * problem.add, *[shift] * bool(problem.groups)]
        return y, torch.autograd.grad(y, sources, dy) if problem.training else None

    return step


def _compile(problem: Problem) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import torch

    _step(problem)()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _seconds(problem: Problem) -> float:
    import torch

    steps = [_step(problem) for _ in range(timing.copies_to_defeat_cache(problem))]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [step() for step in steps]  # Kept, or the copies would share their memory.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [a.elapsed_time(b) for a, b in itertools.pairwise(events[1:])]
    return float(statistics.median(times)) / 1e3 / len(outputs)


def _measure(problem: Problem) -> float:
    import torch

    seconds = _seconds(problem)
    torch.cuda.empty_cache()
    return seconds


@contextlib.contextmanager
def prepare(problems: Sequence[Problem]) -> Iterator[Callable[[], dict[Problem, float]]]:
    """Starts to compile. Yields what waits for that and then measures, in seconds per step."""
    count = min(len(problems), len(os.sched_getaffinity(0)))
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(count)]
        owners = dict(zip(problems, itertools.cycle(workers)))
        compiling = [worker.submit(_compile, problem) for problem, worker in owners.items()]

        def measure() -> dict[Problem, float]:
            for future in compiling:
                future.result()
            return {p: worker.submit(_measure, p).result() for p, worker in owners.items()}

        yield measure
