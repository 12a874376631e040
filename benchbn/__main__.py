"""Checks and times tf_fused_bn's back ends. Needs no TensorFlow.

  benchbn check [PROBLEM...]   against float64; by default the suite `awkward`
  benchbn time [PROBLEM...]    against the memory floor; by default the suite `resnet50`

A PROBLEM is a string such as mb32ic64ih56,f16,add,relu, a suite's name, or @FILE.
"""

import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any

from absl import app, flags

from benchbn import capi, check, problems, timing
from benchbn.memory import Device
from benchbn.problems import Problem

_BACKEND = flags.DEFINE_enum("backend", None, capi.BACKENDS[1:], "By default, all present.")
_DTYPE = flags.DEFINE_enum("dtype", None, capi.DTYPES, "For problems that state none.")
_LAYOUT = flags.DEFINE_enum("layout", None, ["nhwc", "nchw"], "For problems that state none.")
_INFERENCE = flags.DEFINE_bool("inference", False, "For problems that do not state `training`.")
_BATCH = flags.DEFINE_integer("mb", None, "Replaces every batch size.", 0, 2**31)
_THREADS = flags.DEFINE_integer("threads", 0, "For `cpu`; 0 is one per core.", 0, 4096)
_CHECK = flags.DEFINE_enum("check", None, list(check.CHECKS), "Runs this check alone.")
_SEED = flags.DEFINE_integer("seed", 0, "Of the checks' inputs.", 0)
_JSON = flags.DEFINE_bool("json", False, "Prints times as JSON.")


def _problems(arguments: Sequence[str]) -> list[Problem]:
    chosen: dict[str, Any] = {"dtype": _DTYPE.value, "layout": _LAYOUT.value}
    chosen = {name: value for name, value in chosen.items() if value}
    if _INFERENCE.value:
        chosen["training"] = False
    found = [
        dataclasses.replace(problem.with_defaults(**chosen), stated=problem.stated | set(chosen))
        for problem in problems.load(arguments)
    ]
    return found if _BATCH.value is None else [p.with_batch(_BATCH.value) for p in found]


def _devices() -> list[Device]:
    if _BACKEND.value:
        return [Device(_BACKEND.value, _THREADS.value)]
    devices = [Device("cpu", _THREADS.value)]
    for backend in ("cuda", "cudnn"):
        try:
            devices.append(Device(backend))
        except capi.Declined as reason:
            print(f"{backend}: left out: {reason}", file=sys.stderr)
    return devices


def _check(device: Device, chosen: Sequence[Problem]) -> bool:
    counts = {"passed": 0, "failed": 0, "declined": 0}
    reasons = set()
    for problem in (variant for stated in chosen for variant in check.expand(stated)):
        for name in [_CHECK.value] if _CHECK.value else check.CHECKS:
            if not check.applies(name, device, problem):
                continue
            try:
                faults = check.run(name, device, problem, _SEED.value)
            except capi.Error as error:
                if isinstance(error, capi.Declined) and not device.is_native:
                    counts["declined"] += 1
                    reasons.add(str(error))
                    continue
                faults = [str(error)]
            counts["failed" if faults else "passed"] += 1
            if faults:
                options = f"--backend={device.backend} --check={name} --seed={_SEED.value}"
                print(f"FAILED: {'; '.join(faults)}\n  benchbn check {options} {problem}")
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    print(f"{device.backend} on {device.description}: {summary}", *sorted(reasons), sep="\n  ")
    return counts["failed"] == 0


def _row(name: str, repeats: int, took: timing.Timing, size: float, rate: float) -> dict[str, Any]:
    return {
        "problem": name,
        "repeats": repeats,
        "forward_ms": took.forward * 1e3,
        "backward_ms": took.backward * 1e3,
        "gb_per_s": size / took.total / 1e9 if size else None,
        "times_floor": took.total * rate / size if size else None,
    }


def _time(device: Device, chosen: Sequence[Problem]) -> dict[str, Any]:
    rate = timing.stream_rate(device)
    rows, forward, backward, moved = [], 0.0, 0.0, 0
    for problem in chosen:
        try:
            took = timing.time_steps(device, timing.filled_steps(device, problem))
        except capi.Declined as reason:
            print(f"{problem}: left out: {reason}", file=sys.stderr)
            continue
        size = sum(timing.floor_bytes(problem))
        rows.append(_row(str(problem), problem.repeats, took, size, rate))
        forward += took.forward * problem.repeats
        backward += took.backward * problem.repeats
        moved += size * problem.repeats
    return {
        "backend": device.backend,
        "device": device.description + ("" if device.is_gpu else f", {device.threads} threads"),
        "stream_gb_per_s": rate / 1e9,
        "problems": rows,
        "total": _row("total", 1, timing.Timing(forward, backward), moved, rate),
    }


def _print_times(report: dict[str, Any]) -> None:
    print("{backend} on {device}: memory streams {stream_gb_per_s:.1f} GB/s".format(**report))
    print(f"{'':60}{'forward ms':>12}{'backward ms':>12}{'GB/s':>9}{'x floor':>9}")
    for row in [*report["problems"], report["total"]]:
        name = row["problem"] + (f",x{row['repeats']}" if row["repeats"] > 1 else "")
        rates = "{gb_per_s:9.1f}{times_floor:9.2f}".format(**row) if row["gb_per_s"] else ""
        print(f"{name:60}{row['forward_ms']:12.4f}{row['backward_ms']:12.4f}{rates}")


def _run(argv: Sequence[str]) -> int:
    command, *arguments = argv[1:] or [""]
    if command not in ("check", "time"):
        raise app.UsageError(f"The command is {command!r}: use check or time.", exitcode=2)
    try:
        chosen = _problems(arguments or ["awkward" if command == "check" else "resnet50"])
        if command == "check":
            passed = [_check(device, chosen) for device in _devices()]
            return 0 if all(passed) else 1
        reports = [_time(device, chosen) for device in _devices()]
    except (problems.ParseError, capi.Error, MemoryError) as error:
        print(f"benchbn: {error}", file=sys.stderr)
        return 2
    if _JSON.value:
        print(json.dumps(reports, indent=2))
    else:
        for report in reports:
            _print_times(report)
    return 0


def main() -> None:
    # absl's --help describes the module __main__, which an entry point's script is not.
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(__doc__, flags.FLAGS.module_help(sys.modules[__name__]), sep="")
        return
    app.run(_run)


if __name__ == "__main__":
    main()
