"""Our Keras layer beside its peers on a network's sites: `python -m benchmarks.cpu_sites`.

Each runs in a process of its own, twice: as installed, and with a heap that glibc never returns.
Needs tf_keras and PyTorch.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import app, flags

from benchbn import problems, timing
from benchbn.memory import Device
from benchbn.problems import Problem
from benchmarks import common, torch_peer

_ONE = flags.DEFINE_string("one", None, "Times this row alone, in this process.")
_NETWORK = flags.DEFINE_enum(
    "network", "resnet50", ["resnet50", "mobilenetv2", "efficientnetb0"], "Whose sites to time."
)
_FUSION = flags.DEFINE_enum("fusion", None, common.FUSIONS, "In place of the network's own.")
_ROWS = flags.DEFINE_list("rows", None, "Times only these rows, and ours.")
_ROUNDS = flags.DEFINE_integer("rounds", 2, "Each row counts its best: machines are noisy.", 1)

_PEERS = ("keras_xla", "tf_keras", "torch")
_VARIANTS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours_nchw": {"layout": "nchw"},
    "ours_float16": {"dtype": "f16"},
    "ours_bfloat16": {"dtype": "bf16"},
}
_HEAPS = {
    "as installed": {},
    "retained heap": {
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_TRIM_THRESHOLD_": str(2**40),
    },
}
_POLICIES = {"f32": "float32", "f16": "mixed_float16", "bf16": "mixed_bfloat16"}


def _torch_step(site: Problem, arrays: list[Any]) -> timing.Work:
    import torch

    x, side, dy = (torch.from_numpy(a).permute(0, 3, 1, 2).requires_grad_() for a in arrays)
    norm = torch.nn.BatchNorm2d(site.channels, site.epsilon)
    activate = torch_peer.activation(site.activation)
    if site.activation in ("relu", "relu6", "silu", "elu", "mish"):
        activate = functools.partial(activate, inplace=True)  # type: ignore[call-arg]

    def step() -> Any:
        y = norm(x).add_(side) if site.add and not site.adds_after else norm(x)
        y = activate(y) + side if site.adds_after else activate(y)
        return torch.autograd.grad(y, [x, side, *norm.parameters()], dy.detach(), allow_unused=True)

    return step


def _tensorflow_step(row: str, site: Problem, arrays: list[Any]) -> timing.Work:
    import tensorflow as tf

    import tf_fused_bn

    is_ours = row in _VARIANTS
    settings: dict[str, Any] = {
        "axis": 1 if site.layout == "nchw" else -1,
        "dtype": _POLICIES[site.dtype],
    }
    if is_ours:
        settings |= {"activation": site.activation, "add_after_activation": site.adds_after}
        norm = tf_fused_bn.FusedBatchNormalization(**settings)
    else:
        norm = tf.keras.layers.BatchNormalization(**settings)
    tensors = [tf.cast(array, norm.compute_dtype) for array in arrays]
    norm.build(tensors[0].shape)
    others = {"none": "linear", "gelu_tanh": lambda v: tf.nn.gelu(v, approximate=True)}
    activate = getattr(tf.nn, site.activation, None) or tf.keras.activations.get(
        others.get(site.activation, site.activation)
    )

    def step(x: tf.Tensor, side: tf.Tensor, dy: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch([x, side])
            y = norm([x, side] if is_ours and site.add else x, training=True)
            y = y if is_ours else common.finish(site, y, side, activate)
        return y, tape.gradient(y, [x, side, *norm.trainable_weights], dy)

    traced = tf.function(step, jit_compile=row.endswith("xla"))
    return lambda: traced(*tensors)


def _seconds(row: str, site: Problem, runs: int) -> float:
    site = dataclasses.replace(site, **_VARIANTS.get(row, {}))
    x = np.random.default_rng(0).standard_normal(common.tensor_shape(site), "float32")
    arrays = [x, x[::-1].copy(), np.roll(x, 1)]
    step = _torch_step(site, arrays) if row == "torch" else _tensorflow_step(row, site, arrays)
    step()
    return timing.seconds_per_call(Device("cpu"), [step], runs)


def _spawn(row: str, heap: dict[str, str]) -> list[float]:
    legacy = {"TF_USE_LEGACY_KERAS": str(int(row == "tf_keras")), "TF_ENABLE_ONEDNN_OPTS": "1"}
    arguments = ["benchmarks.cpu_sites", f"--one={row}", f"--network={_NETWORK.value}"]
    arguments += [f"--fusion={_FUSION.value}"] if _FUSION.value else []
    return common.run_without_gpu(arguments, heap | legacy)


def main(_: Sequence[str]) -> None:
    sites = problems.load([_NETWORK.value])
    sites = common.with_fusion(sites, _FUSION.value) if _FUSION.value else sites
    if row := _ONE.value:
        total = sum(_seconds(row, site, 5) * site.repeats for site in sites)
        print(total, _seconds(row, problems.parse("mb2ic8ih4"), 299))
        return
    device = Device("cpu")
    rate = timing.stream_rate(device)
    floor = sum(sum(timing.floor_bytes(site)) * site.repeats for site in sites) / rate
    print(
        f"{device.description}, {device.threads} threads, {rate / 1e9:.1f} GB/s: floor "
        f"{floor * 1e3:.0f} ms"
    )
    for name, heap in _HEAPS.items():
        print(f"{name:16}      ms  x ours  x floor  tiny tensor, us")
        rows = dict.fromkeys(["ours", *(_ROWS.value or [*_VARIANTS, "keras", *_PEERS])])
        rounds = [{row: _spawn(row, heap) for row in rows} for _ in range(_ROUNDS.value)]
        best = {row: np.min([one[row] for one in rounds], 0) for row in rows}
        for row, (total, tiny) in best.items():
            ratios = f"{total / best['ours'][0]:8.2f}{total / floor:9.2f}"
            print(f"  {row:14}{total * 1e3:8.0f}{ratios}{tiny * 1e6:10.0f}", flush=True)


if __name__ == "__main__":
    app.run(main)
