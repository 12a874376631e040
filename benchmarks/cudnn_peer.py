"""cuDNN's Ex calls on a Step's buffers, called directly: no code of ours is in the timing."""

import ctypes
import functools
import math
from ctypes import byref, c_double, c_float, c_size_t, c_void_p
from typing import Any

from benchbn.problems import Problem
from benchbn.step import Step

_DATA_TYPES = {"f32": 0, "f16": 2, "bf16": 9}
_SPATIAL, _PERSISTENT = 1, 2


def can_fuse(problem: Problem) -> bool:
    if problem.groups:
        return False
    if problem.activation == "none" and not problem.add:
        return True
    ends_in_relu = problem.activation == "relu" and not problem.adds_after
    return (
        ends_in_relu and problem.training and problem.layout == "nhwc" and problem.channels % 4 == 0
    )


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcudnn.so.9")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cudnn{name}")(*arguments):
        raise RuntimeError(f"cudnn{name} returned {status}")


def _create(kind: str) -> c_void_p:
    created = c_void_p()
    _call(f"Create{kind}", byref(created))
    return created


@functools.cache
def _shared_handle() -> c_void_p:
    return _create("")


class CudnnStep:
    def __init__(self, step: Step) -> None:
        self.problem = problem = step.problem
        self._xp = step.device.xp
        self._at = {name: c_void_p(buffer.address) for name, buffer in step.buffers.items()}
        last = problem.layout == "nhwc"
        self._mode = _PERSISTENT if last and problem.training else _SPATIAL
        self._ops = (problem.activation == "relu") + problem.add
        self._tensor, self._vector = _create("TensorDescriptor"), _create("TensorDescriptor")
        *rows, width = problem.image or (1,)
        shape = problem.batch, problem.channels, math.prod(rows), width
        _call("SetTensor4dDescriptor", self._tensor, last, _DATA_TYPES[problem.dtype], *shape)
        _call("DeriveBNTensorDescriptor", self._vector, self._tensor, self._mode)
        self._relu = _create("ActivationDescriptor") if self._ops else None
        if self._relu:
            _call("SetActivationDescriptor", self._relu, 1, 1, c_double(0))
        self._side = self._tensor if problem.add else None
        if problem.training:
            self._allocate()

    def _allocate(self) -> None:
        t, z, v, relu = self._tensor, self._side, self._vector, self._relu
        sizes = []
        for query, arguments in {
            "ForwardTrainingExWorkspace": (t, z, t, v, relu),
            "BackwardExWorkspace": (t, t, t, z, t, v, relu),
            "TrainingExReserveSpace": (relu, t),
        }.items():
            size = c_size_t()
            head = _shared_handle(), self._mode, self._ops
            _call(f"GetBatchNormalization{query}Size", *head, *arguments, byref(size))
            sizes.append(size.value)
        self._memory = [self._xp.empty(size, "uint8") for size in (max(sizes[:2]), sizes[2])]
        self._scratch = [v for m in self._memory for v in (c_void_p(m.data.ptr), c_size_t(m.size))]

    def _run(self, name: str, *arguments: Any) -> None:
        """Strings among the arguments name the step's buffers."""
        _call("SetStream", _shared_handle(), c_void_p(self._xp.cuda.get_current_stream().ptr))
        passed = [self._at.get(a) if isinstance(a, str) else a for a in arguments]
        _call(f"BatchNormalization{name}", _shared_handle(), self._mode, *passed)

    def forward(self) -> None:
        t, epsilon = self._tensor, c_double(self.problem.epsilon)
        blend = byref(c_float(1)), byref(c_float(0))
        parameters = self._vector, "scale", "offset"
        if not self.problem.training:
            given = "mean", "variance", epsilon
            return self._run("ForwardInference", *blend, t, "x", t, "y", *parameters, *given)
        tensors = t, "x", self._side, "side_input", t, "y"
        running = c_double(0.25), "running_mean", "running_variance"
        rest = epsilon, "saved_mean", "saved_inv_variance", self._relu, *self._scratch
        return self._run(
            "ForwardTrainingEx", self._ops, *blend, *tensors, *parameters, *running, *rest
        )

    def backward(self) -> None:
        t, epsilon = self._tensor, c_double(self.problem.epsilon)
        blends = (byref(c_float(1)), byref(c_float(0))) * 2
        tensors = t, "x", t, "y", t, "dy", self._side, "dz", t, "dx"
        parameters = self._vector, "scale", "offset", "dscale", "doffset"
        rest = epsilon, "saved_mean", "saved_inv_variance", self._relu, *self._scratch
        self._run("BackwardEx", self._ops, *blends, *tensors, *parameters, *rest)
