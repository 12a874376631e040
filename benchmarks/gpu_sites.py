"""`cuda` beside its peers, site by site: `python -m benchmarks.gpu_sites [WORKLOAD...]`.

The peer is cuDNN's Ex calls, or at the sites that cuDNN cannot fuse, the faster of XLA and
torch.compile. Needs CuPy, cuDNN 9 and, for those sites, JAX and PyTorch.
"""

import dataclasses
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from absl import app, flags

from benchbn import problems, timing
from benchbn.memory import Device
from benchbn.problems import Problem
from benchmarks import common, cudnn_peer, torch_peer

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
    **dict.fromkeys(common.FUSIONS, ("resnet50", _USUAL)),
}


def _sites(name: str) -> list[Problem]:
    suite, changes = WORKLOADS[name]
    sites = [dataclasses.replace(site, **changes) for site in problems.load([suite])]
    return common.with_fusion(sites, name) if name in common.FUSIONS else sites


def _time_compilers(sites: list[Problem]) -> dict[Problem, tuple[float, str]]:
    """The seconds and the name of the faster one."""
    if not sites:
        return {}
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from benchmarks import xla_peer

    with torch_peer.prepare(sites) as measure_torch, ThreadPoolExecutor(4) as pool:
        xla = dict(zip(sites, pool.map(xla_peer.prepare, sites), strict=True))
        torch = measure_torch()
    return {site: min((xla[site]().total, "XLA"), (torch[site], "torch")) for site in sites}


def _run(
    name: str, device: Device, rate: float, compiled: dict[Problem, tuple[float, str]]
) -> None:
    sites, peers = _sites(name), set()
    totals, ratios = [0.0, 0.0, 0.0], {}
    for site in sites:
        steps = timing.filled_steps(device, site)
        ours = timing.time_steps(device, steps).total
        peer, peer_name = compiled.get(site, (0.0, "cuDNN"))
        peers.add(peer_name)
        if site not in compiled:
            peer = timing.time_steps(device, [cudnn_peer.CudnnStep(step) for step in steps]).total  # type: ignore
        times = sum(timing.floor_bytes(site)) / rate, peer, ours
        totals = [total + time * site.repeats for total, time in zip(totals, times, strict=True)]
        ratios[site] = peer / ours
        if _SITES.value:
            print(
                f"  {site!s:52}",
                *(f"{time * 1e3:8.4f}" for time in times),
                f"{peer / ours:6.2f}",
                peer_name,
            )
    worst = min(ratios, key=ratios.__getitem__)
    print(
        f"{name:15}{' '.join(sorted(peers)):16}",
        *(f"{total * 1e3:8.3f}" for total in totals),
        end="",
    )
    print(f"{totals[1] / totals[2]:8.2f}{ratios[worst]:7.2f} at {worst}", flush=True)


def main(argv: Sequence[str]) -> None:
    if unknown := set(argv[1:]) - set(WORKLOADS):
        raise app.UsageError(f"No workload {min(unknown)}: use {', '.join(WORKLOADS)}.")
    peer, device = Device("cudnn"), Device("cuda")
    rate = timing.stream_rate(device)
    print(f"{device.description}; {peer.description.partition(';')[0]}; {rate / 1e12:.2f} TB/s")
    print(f"{'milliseconds':15}{'peers':16}    floor     peer     ours   ratio  worst site")
    names = argv[1:] or list(WORKLOADS)
    unfused = [site for name in names for site in _sites(name) if not cudnn_peer.can_fuse(site)]
    compiled = _time_compilers(list(dict.fromkeys(unfused)))
    for name in names:
        _run(name, device, rate, compiled)


if __name__ == "__main__":
    app.run(main)
