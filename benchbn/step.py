"""One problem's buffers, and its forward and backward calls."""

import dataclasses
from typing import Any

from benchbn import capi
from benchbn.memory import Buffer, Device
from benchbn.problems import POOLS, Problem
from benchbn.reference import NEGATIVE_SLOPE


@dataclasses.dataclass(frozen=True)
class Usage:
    """A way to call the C API."""

    absent: tuple[str, ...] = ()  # Buffers passed as NULL.
    absent_in_backward: tuple[str, ...] = ()
    in_place: tuple[tuple[str, str], ...] = ()  # Outputs, and the inputs that they overwrite.
    data_blend: tuple[float, float] = (1, 0)
    parameter_blend: tuple[float, float] = (1, 0)
    shift: int = 0  # Misaligns every tensor by this many elements.
    factor: float = 0.25
    bessel: bool = True
    in_phases: bool = False
    backward: bool = True
    shares_device: bool = False
    replays: bool = False


def description(device: Device, problem: Problem, usage: Usage) -> capi.Struct:
    outer, channels, inner = problem.shape
    return capi.new(
        "problem",
        epsilon=problem.epsilon,
        factor=usage.factor,
        negative_slope=NEGATIVE_SLOPE,
        training=problem.training,
        bessel=usage.bessel,
        outer=outer,
        channels=channels,
        inner=inner,
        dtype=capi.DTYPES.index(problem.dtype),
        mode=capi.MODES.index(problem.mode),
        activation=capi.ACTIVATIONS.index(problem.activation),
        has_side_input=problem.add,
        add_after_activation=problem.adds_after,
        shares_device=usage.shares_device,
        device=device.is_gpu,
        backend=capi.BACKENDS.index(device.backend),
    )


def _neighbours(problem: Problem) -> capi.Struct | None:
    if not problem.has_neighbours:
        return None
    return capi.new(
        "private_neighbours",
        pooling=_pooling(problem) if problem.pool else (),
        keeps_unpooled=problem.skip,
        input_activation=capi.ACTIVATIONS.index(problem.input_activation),
        input_negative_slope=NEGATIVE_SLOPE,
        samples=problem.batch * problem.gate,
        grouping=(problem.groups, problem.batch) if problem.groups else (),
    )


def _pooling(problem: Problem) -> dict[str, int]:
    window, zeros = POOLS[problem.pool]
    names = "height", "width", "pooled_height", "pooled_width", "top", "left"
    sizes = dict(zip(names, (*problem.image, *problem.pooled_image, *problem.padding), strict=True))
    is_first = problem.layout == "nchw"
    return sizes | {"window": window, "pads_with_zeros": bool(zeros), "channels_first": is_first}


class Step:
    def __init__(self, device: Device, problem: Problem, usage: Usage | None = None) -> None:
        self.device, self.problem = device, problem
        self.usage = usage = usage or Usage()
        self.description = description(device, problem, usage)
        self.neighbours = _neighbours(problem)
        self.buffers = self._allocate()
        self.forward_args = capi.new("forward_args", blend=usage.data_blend)
        self.backward_args = capi.new(
            "backward_args", data_blend=usage.data_blend, parameter_blend=usage.parameter_blend
        )
        self._bind(self.forward_args, ())
        self._bind(self.backward_args, usage.absent_in_backward)
        self._forward_buffers = self._private_buffers(
            "unpooled input_bias means mean_sums gate shift"
        )
        self._backward_buffers = self._private_buffers(
            "dunpooled input_bias dbias dmeans mean_sums gate dgate gate_sums dshift"
        )

    def _allocate(self) -> dict[str, Buffer]:
        device, problem, usage = self.device, self.problem, self.usage
        tensors = ["x", "y"] + ["side_input"] * problem.add + ["unpooled"] * problem.skip
        if usage.backward:
            tensors += ["dy", "dx"] + ["dz"] * problem.add + ["dunpooled"] * problem.skip
        vectors = ["scale", "offset", "mean", "variance", "dscale", "doffset"]
        if problem.training:
            vectors += ["running_mean", "running_variance", "saved_mean", "saved_inv_variance"]
        if problem.input_activation != "none":
            vectors += ["input_bias", "dbias"]
        real = "f64" if problem.dtype == "f64" else "f32"
        shapes = {n: problem.result_shape if n in ("y", "dy") else problem.shape for n in tensors}
        buffers = {n: Buffer(device, shapes[n], problem.dtype, usage.shift) for n in tensors}
        buffers |= {name: Buffer(device, problem.shape[1:2], real) for name in vectors}
        if problem.gate:
            for name in ("means", "dmeans", "gate", "dgate", "mean_sums", "gate_sums"):
                rows = (2,) * name.endswith("sums")
                buffers[name] = Buffer(device, (problem.batch, *rows, problem.channels), real)
        if problem.groups:
            for name in ("mean", "variance", "running_mean", "running_variance"):
                del buffers[name]
            for name in ("saved_mean", "saved_inv_variance", "shift", "dshift"):
                buffers[name] = Buffer(device, (problem.batch, problem.channels), real)
        names = "forward_workspace", "backward_workspace", "reserve"
        for name, size in zip(
            names, capi.query_sizes(self.description, self.neighbours), strict=True
        ):
            buffers[name] = Buffer(device, (size,), "u8")
        if usage.in_phases:
            buffers["table"] = Buffer(device, (3, problem.shape[1]), "f64")
        buffers |= {out: buffers[source] for out, source in usage.in_place if out in buffers}
        return {name: buffer for name, buffer in buffers.items() if name not in usage.absent}

    def _bind(self, args: capi.Struct, absent: tuple[str, ...]) -> None:
        for name, buffer in self.buffers.items():
            if hasattr(args, name) and name not in absent:
                setattr(args, name, capi.pointer(buffer.address))
        args.reserve_bytes = self.buffers["reserve"].size if args.reserve else 0

    def _private_buffers(self, names: str) -> capi.Struct:
        given = self.buffers.keys() & names.split()
        return capi.new(
            "private_buffers", **{n: capi.pointer(self.buffers[n].address) for n in given}
        )

    def _call(self, name: str, args: capi.Struct, *rest: Any) -> None:
        """The public function where there is one that serves, and otherwise the private."""
        if self.neighbours is None and name != "replay":
            return capi.call(name, self.description, args, *rest)
        is_forward = hasattr(args, "blend")
        buffers = self._forward_buffers if is_forward else self._backward_buffers
        neighbours = self.neighbours or capi.new("private_neighbours")
        capi.call(f"private_{name}", self.description, neighbours, args, buffers, *rest)

    def forward(self) -> None:
        on, args = self.device.execution(self.buffers["forward_workspace"]), self.forward_args
        if self.usage.in_phases:
            table = capi.pointer(self.buffers["table"].address)
            capi.call("moments", self.description, args.x, table, on)
            args.replica_moments, args.replicas = table, 1
        if self.problem.gate:
            self._call("squeeze", args, on)
        if self.problem.gate and self.problem.training:
            self.replay()
        else:
            self._call("forward", args, on)

    def replay(self) -> None:
        """Writes y again, from what forward saved."""
        args = capi.new("forward_args", blend=(1, 0))
        self._bind(args, ("running_mean", "running_variance"))
        args.mean, args.variance = args.saved_mean, args.saved_inv_variance
        args.saved_mean = args.saved_inv_variance = capi.ffi.NULL
        on = self.device.execution(self.buffers["forward_workspace"])
        self._call("replay", args, on)

    def backward(self) -> None:
        on, args = self.device.execution(self.buffers["backward_workspace"]), self.backward_args
        if self.problem.gate:
            self._call("gate_gradient", args, on)
        if self.usage.in_phases:
            table = capi.pointer(self.buffers["table"].address)
            self._call("gradient_sums", args, table, on)
            args = capi.ffi.new("fbn_backward_args*", args[0])
            args.replica_sums, args.replicas = table, 1
            args.dscale = args.doffset = capi.ffi.NULL
        self._call("backward", args, on)
