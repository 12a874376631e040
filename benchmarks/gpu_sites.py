"""`cuda` beside its peers, site by site: `python -m benchmarks.gpu_sites [WORKLOAD...]`.

The peer is cuDNN's Ex calls, or XLA at the sites that cuDNN cannot fuse. Needs CuPy, cuDNN 9 and,
for those sites, JAX.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from absl import app, flags

from benchbn import problems, timing
from benchbn.memory import Device
from benchbn.problems import Problem
from benchmarks import cudnn_peer

_SITES = flags.DEFINE_bool("sites", False, "Prints every site, not only the totals.")

_USUAL = {"batch": 128, "dtype": "f16"}
WORKLOADS: dict[str, tuple[str, dict[str, Any]]] = {
    "float16": ("resnet50", _USUAL),
    "bfloat16": ("resnet50", _USUAL | {"dtype": "bf16"}),
    "float32": ("resnet50", _USUAL | {"dtype": "f32"}),
    **{f"batch{n}": ("resnet50", _USUAL | {"batch": n}) for n in (8, 32, 256)},
    "unet3d": ("unet3d", {"dtype": "f16"}),
    "rank2": ("dense", {"dtype": "f16"}),
    "mobilenetv2": ("mobilenetv2", _USUAL),
    "efficientnetb0": ("efficientnetb0", _USUAL),
    "nchw": ("resnet50", _USUAL | {"layout": "nchw"}),
    "inference": ("resnet50", _USUAL | {"training": False}),
}


def _prepare_xla(sites: list[Problem]) -> dict[Problem, Callable[[], timing.Timing]]:
    if not sites:
        return {}
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from benchmarks import xla_peer

    with ThreadPoolExecutor() as pool:
        return dict(zip(sites, pool.map(xla_peer.prepare, sites), strict=True))


def _run(name: str, device: Device, rate: float) -> None:
    suite, changes = WORKLOADS[name]
    sites = [dataclasses.replace(site, **changes) for site in problems.load([suite])]
    xla = _prepare_xla([site for site in sites if not cudnn_peer.can_fuse(site)])
    totals, ratios = [0.0, 0.0, 0.0], {}
    for site in sites:
        steps = timing.filled_steps(device, site)
        ours = timing.time_steps(device, steps).total
        if site in xla:
            peer = xla[site]().total
        else:
            peer = timing.time_steps(device, [cudnn_peer.CudnnStep(step) for step in steps]).total  # type: ignore
        times = sum(timing.floor_bytes(site)) / rate, peer, ours
        totals = [total + time * site.repeats for total, time in zip(totals, times, strict=True)]
        ratios[site] = peer / ours
        if _SITES.value:
            print(
                f"  {site!s:52}", *(f"{time * 1e3:8.4f}" for time in times), f"{peer / ours:6.2f}"
            )
    worst = min(ratios, key=ratios.__getitem__)
    peers = "cuDNN and XLA" if xla else "cuDNN"
    print(f"{name:15}{peers:14}", *(f"{total * 1e3:8.3f}" for total in totals), end="")
    print(f"{totals[1] / totals[2]:8.2f}{ratios[worst]:7.2f} at {worst}", flush=True)


def main(argv: Sequence[str]) -> None:
    if unknown := set(argv[1:]) - set(WORKLOADS):
        raise app.UsageError(f"No workload {min(unknown)}: use {', '.join(WORKLOADS)}.")
    peer, device = Device("cudnn"), Device("cuda")
    rate = timing.stream_rate(device)
    print(f"{device.description}; {peer.description.partition(';')[0]}; {rate / 1e12:.2f} TB/s")
    print(f"{'milliseconds':15}{'peer':14}    floor     peer     ours   ratio  worst site")
    for name in argv[1:] or WORKLOADS:
        _run(name, device, rate)


if __name__ == "__main__":
    app.run(main)
