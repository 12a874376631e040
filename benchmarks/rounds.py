"""Times several variants in rounds, in rotating order, so that a drifting machine treats all alike."""

import dataclasses
import gc
import math
import statistics
from collections.abc import Callable

Timer = Callable[[int], float]  # Runs that many steps, and returns the seconds that each took.


@dataclasses.dataclass(frozen=True)
class Time:
    seconds: float  # The median of the rounds.
    spread: float  # Half their range, as a share of that.

    def __str__(self) -> str:
        return f"{self.seconds * 1e3:7.2f} ms ±{self.spread:3.0%}"


@dataclasses.dataclass(frozen=True)
class Result:
    """Of one variant. What does not apply is None."""

    fit: Time | None
    step: Time | None
    peak: int | None  # Bytes.


def measure(timers: dict[str, Timer], rounds: int = 3, seconds: float = 1) -> dict[str, Time]:
    """Each variant runs for at least `seconds` in each round."""
    gc.freeze()  # Or a collection would walk every variant's graphs, in the time of one.
    counts = {name: math.ceil(1.1 * seconds / timer(5)) for name, timer in timers.items()}
    names, found = list(timers), {name: list[float]() for name in timers}
    for _ in range(rounds):
        for name in names:
            found[name].append(timers[name](counts[name]))
            counts[name] = max(counts[name], math.ceil(1.1 * seconds / found[name][-1]))
        names.append(names.pop(0))
    medians = {name: statistics.median(times) for name, times in found.items()}
    return {
        name: Time(medians[name], (max(times) - min(times)) / 2 / medians[name])
        for name, times in found.items()
    }
