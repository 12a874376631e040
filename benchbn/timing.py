"""Times problems, and the memory floor to compare them with."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchbn.memory import ELEMENT_BYTES, Device, encode
from benchbn.problems import Problem
from benchbn.step import Step, Usage

Work = Callable[[], object]


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds per call. Inference has no backward."""

    forward: float
    backward: float

    @property
    def total(self) -> float:
        return self.forward + self.backward


def tensor_bytes(problem: Problem) -> int:
    return math.prod(problem.shape) * ELEMENT_BYTES[problem.dtype]


def floor_bytes(problem: Problem) -> tuple[int, int]:
    """The traffic of forward and backward, if each tensor moves once."""
    size, writes_dz = tensor_bytes(problem), problem.add and not problem.adds_after
    result = math.prod(problem.result_shape) * ELEMENT_BYTES[problem.dtype]
    forward, backward = (1 + problem.add) * size + result, (2 + writes_dz) * size + result
    skip = problem.skip * size
    return forward + skip, (backward + skip) * problem.training


def copies_to_defeat_cache(problem: Problem) -> int:
    return min(max(-(-200_000_000 // max(tensor_bytes(problem), 1)), 2), 24)


def seconds_per_call(device: Device, calls: Sequence[Work], runs: int = 9) -> float:
    """The median over `runs` of all the calls in turn; on a GPU, replayed as a CUDA graph."""

    def run_all() -> None:
        for call in calls:
            call()

    if not device.is_gpu:
        times = []
        for _ in range(runs + 1):
            start = time.perf_counter()
            run_all()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:]) / len(calls)

    cuda = device.xp.cuda
    cuda.Device().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        run_all()
        stream.begin_capture()
        run_all()
        graph = stream.end_capture()
        events = [cuda.Event() for _ in range(runs + 2)]
        for event in events:
            graph.launch()
            graph.launch()
            event.record()
        stream.synchronize()
    times = [
        cuda.get_elapsed_time(a, b) / 2e3 for a, b in zip(events[1:-1], events[2:], strict=True)
    ]
    return float(statistics.median(times)) / len(calls)


def stream_rate(device: Device) -> float:
    """Bytes per second, read plus written, of negating an array far larger than the cache."""
    xp = device.xp
    # Only with elements this wide does CuPy reach the memory's rate.
    source = xp.ones(1 << 26, "complex128" if device.is_gpu else "float32")
    target = xp.ones_like(source)
    if device.is_gpu:
        seconds = seconds_per_call(device, [lambda: xp.negative(source, target)])
        return float(2 * source.nbytes / seconds)
    pieces = xp.array_split(source, device.threads), xp.array_split(target, device.threads)
    with ThreadPoolExecutor(device.threads) as pool:
        seconds = seconds_per_call(device, [lambda: list(pool.map(xp.negative, *pieces))])
    return float(2 * source.nbytes / seconds)


def filled_steps(device: Device, problem: Problem, shares_device: bool = False) -> list[Step]:
    """Enough copies of the problem, with random data, that none finds its own in the cache."""
    rng = device.xp.random.default_rng(0)
    noise = {
        name: encode(rng.standard_normal(shape, dtype="float32"), problem.dtype)
        for name, shape in (("x", problem.shape), ("dy", problem.result_shape))
    }
    noise |= {"side_input": noise["dy"], "dunpooled": noise["x"]}
    # After the activation, the side input's gradient is dy itself.
    absent = ("dz",) if problem.adds_after else ()
    usage = Usage(absent, backward=problem.training, shares_device=shares_device)
    steps = [Step(device, problem, usage) for _ in range(copies_to_defeat_cache(problem))]
    for step in steps:
        for name, buffer in step.buffers.items():
            buffer.array[...] = noise.get(
                name, 0 if name in ("offset", "mean", "input_bias", "shift") else 1
            )
    return steps


def time_steps(device: Device, steps: Sequence[Step]) -> Timing:
    forward = seconds_per_call(device, [step.forward for step in steps])
    if not steps[0].problem.training:
        return Timing(forward, 0)
    return Timing(forward, seconds_per_call(device, [step.backward for step in steps]))
