"""How `cpu` scales on ResNet-50's sites, through the C API: `python -m benchmarks.cpu_threads`.

Each row is what `benchbn time --threads=N resnet50` totals, from fewer runs.
"""

from collections.abc import Sequence

from absl import app

from benchbn import problems, timing
from benchbn.memory import Device


def main(_: Sequence[str]) -> None:
    whole = Device("cpu")
    devices = [Device("cpu", 1 << power) for power in range(whole.threads.bit_length())]
    seconds, traffic = [0.0] * len(devices), 0
    for site in problems.load(["resnet50"]):
        traffic += sum(timing.floor_bytes(site)) * site.repeats
        steps = timing.filled_steps(whole, site)
        for index, device in enumerate(devices):
            for step in steps:
                step.device = device
            for calls in ([s.forward for s in steps], [s.backward for s in steps]):
                seconds[index] += timing.seconds_per_call(device, calls, 3) * site.repeats
    print(f"{whole.description}\nthreads      ms  speed-up  floor, ms")
    for device, total in zip(devices, seconds, strict=True):
        floor = traffic / timing.stream_rate(device)
        print(f"{device.threads:7}{total * 1e3:8.0f}{seconds[0] / total:10.1f}{floor * 1e3:11.0f}")


if __name__ == "__main__":
    app.run(main)
