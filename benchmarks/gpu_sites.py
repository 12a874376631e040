"""`cuda` beside its peers, site by site: `python -m benchmarks.gpu_sites [WORKLOAD...]`.

The peer is cuDNN's Ex calls. With channels first, or where cuDNN cannot fuse a site, it is the
fastest of cuDNN, XLA and torch.compile. Needs CuPy, cuDNN 9 and, for those sites, JAX and PyTorch.
"""

import dataclasses
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from absl import app, flags

from benchbn import problems, timing
from benchbn.memory import Device
from benchbn.problems import Problem
from benchmarks import common, cudnn_peer, torch_peer

_SITES = flags.DEFINE_bool("sites", False, "Prints every site, not only the totals.")

_USUAL = {"batch": 128, "dtype": "f16"}
_FIRST = {"layout": "nchw"}
WORKLOADS: dict[str, tuple[str, dict[str, Any]]] = {
    "float16": ("resnet50", _USUAL),
    "bfloat16": ("resnet50", _USUAL | {"dtype": "bf16"}),
    "float32": ("resnet50", _USUAL | {"dtype": "f32"}),
    **{f"batch{n}": ("resnet50", _USUAL | {"batch": n}) for n in (8, 32, 256)},
    "float32_batch32": ("resnet50", {"dtype": "f32"}),
    "nchw": ("resnet50", _USUAL | _FIRST),
    "float32_nchw": ("resnet50", _USUAL | _FIRST | {"dtype": "f32"}),
    "unet3d": ("unet3d", {"dtype": "f16"}),
    "rank2": ("dense", {"dtype": "f16"}),
    **{name: (name, _USUAL) for name in ("mobilenetv2", "efficientnetb0", "inceptionv3")},
    "inceptionv3_nchw": ("inceptionv3", _USUAL | _FIRST | {"dtype": "f32"}),
    **{name: (name, {"dtype": "f16"}) for name in ("diffusion_unet", "instance_unet")},
    "inference": ("resnet50", _USUAL | {"training": False}),
    **dict.fromkeys(common.FUSIONS, ("resnet50", _USUAL)),
}
# As this GPU runs it, as a T4 would, and as a T4 would beside an all-reduce.
_PATHS = ("ours", "two-pass", "shared")

Peer = tuple[float, str]  # Seconds, and the name.


def _sites(name: str) -> list[Problem]:
    suite, changes = WORKLOADS[name]
    sites = [dataclasses.replace(site, **changes) for site in problems.load([suite])]
    return common.with_fusion(sites, name) if name in common.FUSIONS else sites


def _time_compilers(sites: list[Problem]) -> dict[Problem, Peer]:
    """The faster one."""
    if not sites:
        return {}
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from benchmarks import xla_peer

    with torch_peer.prepare(sites) as measure_torch, ThreadPoolExecutor(8) as pool:
        xla = dict(zip(sites, pool.map(xla_peer.prepare, sites), strict=True))
        torch = measure_torch()
    return {site: min((xla[site]().total, "XLA"), (torch[site], "torch")) for site in sites}


def _time_two_pass(site: Problem) -> list[float]:
    """For a process of its own, since the library reads the setting once."""
    os.environ["FUSED_BN_TWO_PASS"] = "1"
    device = Device("cuda")
    times = [
        timing.time_steps(device, timing.filled_steps(device, site, shares)).total
        for shares in (False, True)
    ]
    device.xp.get_default_memory_pool().free_all_blocks()
    return times


def _time_site(
    site: Problem, device: Device, older: Executor, compiled: dict[Problem, Peer]
) -> tuple[Peer, list[float]]:
    """The best peer, and our seconds on each path."""
    steps = timing.filled_steps(device, site)
    peers = [compiled[site]] if site in compiled else []
    if cudnn_peer.can_fuse(site):
        calls: list[Any] = [cudnn_peer.CudnnStep(step) for step in steps]
        peers.append((timing.time_steps(device, calls).total, "cuDNN"))
    return min(peers), [
        timing.time_steps(device, steps).total,
        *older.submit(_time_two_pass, site).result(),
    ]


def _run(
    name: str, device: Device, older: Executor, rate: float, compiled: dict[Problem, Peer]
) -> None:
    sites = _sites(name)
    timed = {site: _time_site(site, device, older, compiled) for site in sites}
    if _SITES.value:
        for site, ((peer, peer_name), times) in timed.items():
            columns = (f"{time * 1e6:7.1f} {peer / time:.2f}" for time in times)
            print(f"  {site!s:60}{peer_name:6}{peer * 1e6:7.1f} us", *columns)
    floor = sum(sum(timing.floor_bytes(site)) * site.repeats for site in sites) / rate
    best = sum(peer[0] * site.repeats for site, (peer, _) in timed.items())
    names = " or ".join(sorted({peer[1] for peer, _ in timed.values()}))
    print(f"{name}: floor {floor * 1e3:.3f} ms, {names} {best * 1e3:.3f} ms")
    for i, path in enumerate(_PATHS):
        total = sum(times[i] * site.repeats for site, (_, times) in timed.items())
        least, worst = min((peer[0] / times[i], str(site)) for site, (peer, times) in timed.items())
        print(
            f"  {path:10}{total * 1e3:8.3f} ms {best / total:5.2f}x, {least:.2f} at {worst}",
            flush=True,
        )


def main(argv: Sequence[str]) -> None:
    if unknown := set(argv[1:]) - set(WORKLOADS):
        raise app.UsageError(f"No workload {min(unknown)}: use {', '.join(WORKLOADS)}.")
    peer, device = Device("cudnn"), Device("cuda")
    rate = timing.stream_rate(device)
    print(f"{device.description}; {peer.description.partition(';')[0]}; {rate / 1e12:.2f} TB/s")
    names = argv[1:] or list(WORKLOADS)
    sites = dict.fromkeys(site for name in names for site in _sites(name))
    compiled = _time_compilers(
        [s for s in sites if s.layout == "nchw" or not cudnn_peer.can_fuse(s)]
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as older:
        for name in names:
            _run(name, device, older, rate, compiled)


if __name__ == "__main__":
    app.run(main)
