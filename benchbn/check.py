"""Compares one problem, called in one way, with float64."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from benchbn import capi, inputs, memory
from benchbn.memory import Array, Device
from benchbn.problems import Problem
from benchbn.reference import KINKS, GroupReference, Pool, Reference
from benchbn.step import Step, Usage, description

_SAVED = ("saved_mean", "saved_inv_variance")
_RUNNING = ("running_mean", "running_variance")
CHECKS = {
    "random": Usage(),
    "exact": Usage(factor=1, bessel=False),
    "bare": Usage(
        absent=("scale", "offset", "dscale", "doffset", "dz", "shift", "dshift", *_RUNNING)
    ),
    "unsaved": Usage(absent=_SAVED, absent_in_backward=("reserve",)),
    "alpha": Usage(data_blend=(2, 0), parameter_blend=(-0.5, 0)),
    "beta": Usage(data_blend=(0.5, 2), parameter_blend=(2, 1)),
    "dx_over_dy": Usage(in_place=(("dx", "dy"), ("dz", "x"))),
    "y_over_x": Usage(in_place=(("y", "x"),), absent=("reserve",), backward=False),
    "misaligned": Usage(shift=1),
    "phases": Usage(in_phases=True),
    "shared_device": Usage(shares_device=True),
    "replay": Usage(replays=True),
}
# The checks that go with each neighbour, beside these.
_WITH_NEIGHBOURS = ("random", "bare", "misaligned")
_ALSO_WITH = {
    "pool": ("exact", "phases"),
    "skip": ("phases",),
    "gate": ("phases",),
    "groups": ("replay", "shared_device", "dx_over_dy", "y_over_x"),
    "input_activation": ("replay", "dx_over_dy", "y_over_x"),
}

# Errors in the 2-norm. For 16 bits, the unit roundoff: one rounding of the result.
_TOLERANCE = {"f64": 1e-12, "f32": 1e-5, "f16": 2.0**-11, "bf16": 2.0**-8}
# cuDNN rounds to the tensors' type between the steps that it does not fuse.
_CUDNN_ROUNDINGS = 3


def expand(problem: Problem) -> list[Problem]:
    """The problem with every dtype, layout, fusion and direction that its string left open."""
    apart, before, after = (False, False), (True, False), (True, True)
    usual = [("none", apart), ("relu", apart), ("relu", before), ("none", before), ("relu", after)]
    rare = itertools.cycle(itertools.product(capi.ACTIVATIONS[2:], (apart, before, after)))
    expanded = []
    for training, dtype, layout in itertools.product((True, False), capi.DTYPES, ("nhwc", "nchw")):
        for activation, order in [*usual, *itertools.islice(rare, 5)]:
            add, adds_after = apart if "activation" in problem.stated else order
            fields = dict(training=training, dtype=dtype, layout=layout, activation=activation)
            expanded.append(problem.with_defaults(**fields, add=add, adds_after=adds_after))
    return list(dict.fromkeys(expanded))


def applies(name: str, device: Device, problem: Problem) -> bool:
    is_native_training = device.is_native and problem.training
    plain_slopes = problem.activation in ("none", "relu")
    for neighbour, others in _ALSO_WITH.items():
        is_there = getattr(problem, neighbour) != getattr(Problem, neighbour)
        if is_there and not (device.is_native and name in (*_WITH_NEIGHBOURS, *others)):
            return False
    return {
        "replay": is_native_training,
        "exact": is_native_training and problem.dtype == "f32" and plain_slopes,
        "phases": is_native_training,
        "unsaved": problem.training,
        "shared_device": device.is_native and device.is_gpu,
    }.get(name, True)


def _norm(values: Array) -> float:
    return math.sqrt(float((values * values).sum()))


def _largest(values: Array) -> float:
    return float(abs(values).max()) if values.size else 0.0


class _Trial:
    def __init__(self, name: str, device: Device, problem: Problem, seed: int) -> None:
        self.exact, self.problem = name == "exact", problem
        # A GPU computes a small reference more slowly than the host.
        self.xp = device.xp if math.prod(problem.shape) > 2**18 else np
        self.native, usage = device.is_native, CHECKS[name]
        self.keeps_mask = capi.backward_needs(description(device, problem, usage)).mask
        if self.keeps_mask or not self.native:
            usage = dataclasses.replace(usage, absent_in_backward=())
        self.usage = usage
        self.step = Step(device, problem, usage)
        self.buffers = self.step.buffers
        made = (inputs.exact_inputs if self.exact else inputs.random_inputs)(self.xp, problem, seed)
        made["dy"] = made["dy"][: problem.result_shape[0], :, : problem.result_shape[2]]
        self.given = {"scale": made["scale"] * 0 + 1, "offset": made["offset"] * 0}
        self.given |= {key: self.put(key, made[key]) for key in made if key in self.buffers}
        self.reference = (GroupReference if problem.groups else Reference)(
            self.xp, problem, self.given
        )
        self.old: dict[str, Array] = {}

    def put(self, name: str, values: Array) -> Array:
        """Returns the values as rounded."""
        self.buffers[name].write(values)
        return self.buffers[name].read(self.xp)

    def blend_of(self, name: str) -> tuple[float, float]:
        is_parameter = name in ("dscale", "doffset")
        return self.usage.parameter_blend if is_parameter else self.usage.data_blend

    def blended(self, name: str, result: Array) -> Array:
        alpha, beta = self.blend_of(name)
        return alpha * result + beta * self.old.get(name, 0)

    def fill_destinations(self, *names: str) -> None:
        """With beta 0 they stay NaN, which no result may pick up."""
        for name in names:
            if name in self.buffers and self.blend_of(name)[1]:
                like = self.given["offset" if name in ("dscale", "doffset") else "x"]
                self.old[name] = self.put(name, self.xp.sin(like))

    def compare(self, name: str, wanted: Array, size: float = 0) -> Iterator[str]:
        """`size` is the norm of the terms, where the result may cancel to less."""
        if name not in self.buffers:
            return
        actual = self.buffers[name].read(self.xp)
        # With epsilon 0, a constant channel has no finite result. Ours must have none either.
        agrees = ~(self.xp.isfinite(actual) | self.xp.isfinite(wanted))
        actual, wanted = (self.xp.where(agrees, 0, values) for values in (actual, wanted))
        error, size = actual - wanted, size if math.isfinite(size) else 0
        if self.exact and name in ("saved_mean", "running_mean", "doffset", "dz"):
            found, allowed = _largest(error), 0.0
        elif self.exact and name == "running_variance":
            ulp = 2.0 ** (self.xp.floor(self.xp.log2(wanted + 1e-300)) - 23)
            found, allowed = _largest(error / ulp), 1.0
        elif self.exact and name != "dx":
            found, allowed = _largest(error), 5e-7 * _largest(wanted)
        else:
            # dbias may be summed from dx as it was rounded.
            dtype = (
                self.buffers[name].dtype if self.native and name != "dbias" else self.problem.dtype
            )
            tolerance = 2e-7 if self.exact else _TOLERANCE[dtype]
            tolerance *= 1 if self.native else _CUDNN_ROUNDINGS
            found, allowed = _norm(error), tolerance * max(_norm(wanted), size)
        if not found <= allowed:
            yield f"{name} errs by {found:.3g}, and {allowed:.3g} is allowed"

    def forward(self) -> Iterator[str]:
        reference = self.reference
        self.fill_destinations("y")
        self.step.forward()
        terms = 0 if self.native else _norm(reference.before_activation)
        yield from self.compare("y", self.blended("y", reference.y), terms)
        yield from self.compare("unpooled", reference.unpooled)
        if self.problem.gate:
            yield from self.compare(
                "means",
                reference.means,
                _norm(reference.unpooled) / math.sqrt(math.prod(self.problem.image) or 1),
            )
        if not self.problem.training:
            return
        if not self.problem.groups:
            yield from self.running_statistics()
        if reference.y.size:
            yield from self.compare("saved_mean", reference.mean, _norm(reference.variance**0.5))
            yield from self.compare("saved_inv_variance", reference.inv_variance)
        if self.keeps_mask and "reserve" in self.buffers and not self.problem.groups:
            yield from self.mask()
        if self.usage.replays:
            yield from self.replay()

    def running_statistics(self) -> Iterator[str]:
        reference, count = self.reference, self.reference.count
        factor = self.usage.factor if reference.y.size else 0
        variance = reference.variance * (count / max(count - 1, 1) if self.usage.bessel else 1)
        for name, batch in (("mean", reference.mean), ("variance", variance)):
            wanted = (1 - factor) * self.given[name] + factor * batch
            yield from self.compare(f"running_{name}", wanted, _norm(batch))

    def replay(self) -> Iterator[str]:
        first = self.buffers["y"].read(self.xp)
        self.put("y", first + 1)
        self.step.replay()
        if not self.xp.array_equal(self.buffers["y"].read(self.xp), first, equal_nan=True):
            yield "the replayed y differs from the first"

    def mask(self) -> Iterator[str]:
        outer, channels, inner = self.problem.shape
        v = self.reference.before_activation
        if inner == 1 and channels % 64 == 0:
            v = v.reshape(outer, channels // 64, 64).transpose(1, 0, 2)
        v = v.ravel()
        mask = self.buffers["reserve"].stored(self.xp)[8 * channels :]
        bits = (mask[:, None] >> self.xp.arange(8, dtype="uint8") & 1).ravel()
        if wrong := int(((bits[: v.size] != (v > 0)) & (abs(v) > 1e-4)).sum()):
            yield f"{wrong} bits of the ReLU mask are wrong"
        if bits[v.size :].any():
            yield "the ReLU mask's padding is not zero"

    def backward(self) -> Iterator[str]:
        reference, dy = self.reference, self.given["dy"]
        dunpooled = self.given.get("dunpooled", 0)
        # Rounding may put a value on either side of a kink, so no gradient arrives near one.
        margin = 1e-4 if self.native else 32 * max(_TOLERANCE[self.problem.dtype], 1e-5)
        for kink in KINKS.get(self.problem.activation, ()):
            is_near = abs(reference.before_activation - kink) <= margin
            dunpooled = dunpooled * ~is_near
            if reference.pool:
                is_near = Pool(self.xp, self.problem, is_near * 1.0).y > 0
            dy = dy * ~is_near
        if reference.pool:
            dy = dy * reference.pool.is_clear(4 * max(_TOLERANCE[self.problem.dtype], 1e-5))
        self.put("dy", dy)
        if self.problem.skip:
            self.put("dunpooled", dunpooled)
        if self.usage.data_blend != (1, 0):
            self.put("y", reference.y)
        self.fill_destinations("dx", "dz", "dscale", "doffset")
        self.step.backward()
        sizes = {"dx": _norm(reference.gain * dy), "dz": 0.0}
        sizes["dbias"] = sizes["dshift"] = sizes["dx"]
        for name, wanted in reference.gradients(dy, dunpooled).items():
            yield from self.compare(name, self.blended(name, wanted), sizes.get(name, _norm(dy)))

    def untouched(self) -> Iterator[str]:
        overwritten = [source for output, source in self.usage.in_place if output in self.buffers]
        for name, buffer in self.buffers.items():
            if not buffer.guards_are_intact():
                yield f"the guard bytes around {name} were overwritten"
            if name in self.given and name not in ("dy", "dunpooled", *overwritten):
                if (buffer.stored(self.xp) != memory.encode(self.given[name], buffer.dtype)).any():
                    yield f"the input {name} was changed"


def run(name: str, device: Device, problem: Problem, seed: int = 0) -> list[str]:
    """Returns what is wrong. Raises capi.Declined."""
    with np.errstate(divide="ignore", invalid="ignore"):
        trial = _Trial(name, device, problem, seed)
        has_gradients = trial.usage.backward and math.isfinite(_norm(trial.reference.y))
        backward = trial.backward() if has_gradients else ()
        return [*trial.forward(), *backward, *trial.untouched()]
