"""The product's XLA handlers as a JAX function, for machines with a GPU and no TensorFlow."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchbn import capi

Array = Any
Fusion = tuple[str, int]  # The activation, and the channel axis.

_DTYPES = ("float32", "float16", "bfloat16", "float64")
MOMENTUM, EPSILON = 0.9, 1e-3

for _direction in ("forward", "backward"):
    _handler = getattr(capi.library(), f"fbn_xla_{_direction}_cuda")
    jax.ffi.register_ffi_target(f"fused_bn_{_direction}", jax.ffi.pycapsule(_handler), "CUDA")


def _bytes(count: int) -> Any:
    return jax.ShapeDtypeStruct((count,), "uint8")


def _describe(fusion: Fusion, x: Array, adds: bool) -> tuple[dict[str, Any], tuple[int, int, int]]:
    activation, axis = fusion[0], fusion[1] % x.ndim
    attributes = {
        "outer": np.prod(x.shape[:axis], dtype="int64"),
        "channels": np.int64(x.shape[axis]),
        "inner": np.prod(x.shape[axis + 1 :], dtype="int64"),
        "epsilon": np.float64(EPSILON),
        "factor": np.float64(1 - MOMENTUM),
        "negative_slope": np.float64(0.25),
        "training": np.int32(1),
        "bessel": np.int32(0),
        "activation": np.int32(capi.ACTIVATIONS.index(activation)),
        "has_side_input": np.int32(adds),
    }
    problem = capi.Problem(**attributes, device=1, dtype=_DTYPES.index(x.dtype.name))
    return attributes, capi.query_sizes(problem)


def _forward(
    fusion: Fusion, x: Array, side: Array, scale: Array, offset: Array, running: Any
) -> Any:
    attributes, (workspace, _, reserve) = _describe(fusion, x, side is not None)
    absent = jnp.zeros(0, "uint8")
    results = [x, *[scale] * 4, _bytes(reserve), absent, _bytes(workspace)]
    y, *statistics, reserve, _, _ = jax.ffi.ffi_call(
        "fused_bn_forward", results, input_output_aliases={3: 1, 4: 2}
    )(x, scale, offset, *running, absent if side is None else side, absent, **attributes)
    if side is not None and fusion[0] in ("none", "relu"):
        side = absent
    return (y, tuple(statistics[:2])), (x, scale, offset, *statistics[2:], reserve, side)


def _backward(fusion: Fusion, saved: Any, incoming: Any) -> Any:
    *inputs, side = saved
    x, scale, dy, absent = inputs[0], inputs[1], incoming[0], jnp.zeros(0, "uint8")
    attributes, (_, workspace, _) = _describe(fusion, x, side is not None)
    writes_dz = side is not None and fusion[0] != "none"
    results = [x, x if writes_dz else absent, scale, scale, absent, _bytes(workspace)]
    dx, dz, dscale, doffset, _, _ = jax.ffi.ffi_call("fused_bn_backward", results)(
        dy, *inputs, absent if side is None else side, absent, **attributes
    )
    return dx, None if side is None else dz if writes_dz else dy, dscale, doffset, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def fused(fusion: Fusion, x: Array, side: Array, scale: Array, offset: Array, running: Any) -> Any:
    """Returns y, and the new running mean and variance."""
    return _forward(fusion, x, side, scale, offset, running)[0]


fused.defvjp(_forward, _backward)

ACTIVATIONS = {
    "none": lambda v: v,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": lambda v: jax.nn.leaky_relu(v, 0.25),
    "silu": jax.nn.silu,
    "hard_silu": jax.nn.hard_silu,
}


def stock(
    fusion: Fusion,
    x: Array,
    side: Array,
    scale: Array,
    offset: Array,
    running: Any,
    one_pass: bool = False,
    training: bool = True,
) -> Any:
    """The same, by the arithmetic of Keras' BatchNormalization, Add and Activation."""
    others = tuple(a for a in range(x.ndim) if a != fusion[1] % x.ndim)
    spread = functools.partial(jnp.expand_dims, axis=others)
    wide = x.astype(scale.dtype)
    mean, variance = running
    if training and one_pass:
        mean = wide.mean(others)
        variance = jnp.square(wide).mean(others) - jnp.square(mean)
    elif training:
        mean = wide.mean(others)
        variance = jnp.square(wide - spread(jax.lax.stop_gradient(mean))).mean(others)
    gain = jax.lax.rsqrt(variance + EPSILON) * scale
    y = (wide * spread(gain) + spread(offset - mean * gain)).astype(x.dtype)
    batch = jax.lax.stop_gradient((mean, variance))
    running = tuple(MOMENTUM * a + (1 - MOMENTUM) * b for a, b in zip(running, batch, strict=True))
    return ACTIVATIONS[fusion[0]](y if side is None else y + side), running
