"""Both GPU paths beside a long kernel on another stream: `python -m benchmarks.gpu_neighbour`.

That kernel stands for an all-reduce. The path for a shared device is the two-pass one.
"""

import dataclasses
import statistics
import time
from collections.abc import Sequence

from absl import app

from benchbn import problems, timing
from benchbn.memory import Device
from benchbn.step import Step

_SPIN = """extern "C" __global__ void spin() {
  for (long long start = clock64(); clock64() - start < 100000000;) {}
}"""


def _seconds_beside_a_long_kernel(step: Step) -> float:
    cuda, times = step.device.xp.cuda, []
    spin = step.device.xp.RawKernel(_SPIN, "spin")
    for _ in range(6):
        with cuda.Stream(non_blocking=True) as busy:
            spin((16,), (512,), ())
        time.sleep(0.002)  # Until it runs.
        with cuda.Stream(non_blocking=True) as stream:
            start = time.perf_counter()
            step.forward()
            stream.synchronize()
            times.append(time.perf_counter() - start)
        busy.synchronize()
    return statistics.median(times[1:])


def main(_: Sequence[str]) -> None:
    device, one = Device("cuda"), problems.parse("mb128ic128ih28,f16,relu")
    sites = [dataclasses.replace(p, batch=128, dtype="f16") for p in problems.load(["resnet50"])]
    print(f"{'milliseconds':16}ResNet-50's sites, alone  one forward call, beside the kernel")
    for name, shares in (("own device", False), ("shared device", True)):
        alone = sum(
            timing.time_steps(device, timing.filled_steps(device, site, shares)).total
            * site.repeats
            for site in sites
        )
        beside = _seconds_beside_a_long_kernel(timing.filled_steps(device, one, shares)[0])
        print(f"{name:16}{alone * 1e3:24.3f}{beside * 1e3:37.3f}", flush=True)


if __name__ == "__main__":
    app.run(main)
