import os

import numpy as np
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.mark.parametrize(
    "dtype, tolerance", [("float32", 1e-5), ("float16", 2.0**-11), ("bfloat16", 2.0**-8)]
)
@pytest.mark.parametrize(
    "activation, axis, adds",
    [("relu", -1, True), ("relu6", 1, False), ("none", -1, True), ("silu", -1, True)],
)
def test_agrees_with_float64(cuda, activation, axis, adds, dtype, tolerance):
    jax = pytest.importorskip("jax")
    from benchbn import problems, reference
    from benchmarks import jax_binding

    rng, shape = np.random.default_rng(0), (24, 40, 12, 64)
    x, side, dy = (
        jax.device_put(rng.normal(size=shape).astype(jax.numpy.dtype(dtype))) for _ in range(3)
    )
    scale, offset = rng.uniform(0.5, 2, (2, shape[axis])).astype("float32")

    def flat(tensor):
        return np.asarray(tensor, "float64").reshape((-1, 64, 1) if axis == -1 else (24, 40, -1))

    given = {
        "x": flat(x),
        "side_input": flat(side) * adds,
        "scale": scale,
        "offset": offset,
        "mean": 0,
        "variance": 1,
    }
    exact = reference.Reference(np, problems.parse(f"ic1,{activation}"), given)
    for kink in reference.KINKS.get(activation, ()):
        dy = jax.device_put(
            np.asarray(dy) * (abs(exact.before_activation - kink) > 1e-4).reshape(shape)
        )

    @jax.jit
    def step(x, side, scale, offset, dy):
        y, pull = jax.vjp(
            lambda *a: jax_binding.fused((activation, axis), *a, (offset, scale))[0],
            x,
            side,
            scale,
            offset,
        )
        return dict(zip(("y", "dx", "dz", "dscale", "doffset"), (y, *pull(dy)), strict=True))

    wanted = exact.gradients(flat(dy)) | {"y": exact.y}
    for _ in range(3):  # Later runs may replay a command buffer.
        for name, found in step(x, side if adds else None, scale, offset, dy).items():
            if found is not None:
                error = np.asarray(found, "float64").ravel() - wanted[name].ravel()
                assert np.linalg.norm(error) <= tolerance * np.linalg.norm(wanted[name]), name


def test_no_copies_between_convolutions(cuda):
    jax = pytest.importorskip("jax")
    from benchmarks import jax_binding

    def loss(kernel, x, vector):
        def convolve(v):
            return jax.lax.conv_general_dilated(
                v, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )

        return (
            convolve(
                jax_binding.fused(("relu", -1), convolve(x), x, vector, vector, (vector, vector))[0]
            )
            .astype("float32")
            .var()
        )

    shapes = [
        jax.ShapeDtypeStruct(*s)
        for s in (((3, 3, 64, 64), "float16"), ((32, 28, 28, 64), "float16"), ((64,), "float32"))
    ]
    lines = jax.jit(jax.grad(loss)).lower(*shapes).compile().as_text().splitlines()
    assert any("fused_bn_backward" in line for line in lines)
    assert not [
        line for line in lines if (" copy(" in line or " transpose(" in line) and "28,28" in line
    ]
