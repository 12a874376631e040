import os

import numpy as np
import pytest

from benchbn import capi, problems
from benchbn.reference import GroupReference, Reference, activate
from benchbn.step import Step, Usage

TOLERANCE = {"f16": 2.0**-11, "bf16": 2.0**-8, "f32": 1e-5, "f64": 1e-12}
layouts = pytest.mark.parametrize("layout", ["nhwc", "nchw"])
dtypes = pytest.mark.parametrize("dtype", TOLERANCE)


def prepared(device, layout, columns, options, usage=None, **values):
    """Each column of values becomes eight channels, so that vector kernels run."""
    count, channels = len(columns), 8 * columns.shape[1]
    shape = f"mb{count}ic{channels}" if layout == "nhwc" else f"mb1ic{channels}iw{count},nchw"
    step = Step(device, problems.parse(f"{shape},{options}"), usage or Usage(factor=1))
    values = {
        "x": columns,
        "dy": np.cos(np.arange(count))[:, None],
        "scale": 1,
        "offset": 0.5,
        "mean": 9,
        "variance": 8,
    } | values
    for name, value in values.items():
        buffer, value = step.buffers[name], np.asarray(value, "float64")
        if buffer.array.ndim == 3:
            value = np.broadcast_to(value, columns.shape).repeat(8, 1)
            value = value[..., None] if layout == "nhwc" else value.T[None]
        buffer.write(np.broadcast_to(value, buffer.array.shape).copy())
    return step


def results(step):
    step.forward()
    step.backward()
    found = {name: step.buffers[name].read() for name in step.buffers if "workspace" not in name}
    return found, {
        name: np.moveaxis(v, 1, -1).reshape(-1, v.shape[1])[:, ::8] if v.ndim == 3 else v[::8]
        for name, v in found.items()
    }


def relative(found, wanted, size=None):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted if size is None else size)


@layouts
@pytest.mark.parametrize("usage", [Usage(), Usage(in_phases=True)], ids=["one kernel", "three"])
@pytest.mark.parametrize(
    "kind", ["mean 1e6", "outlier first", "outliers", "sorted", "two clusters", "float16 range"]
)
def test_accuracy(cuda, kind, usage, layout):
    x = np.random.default_rng(0).normal(size=(2**20, 1))
    if kind == "mean 1e6":
        x += 1e6
    elif kind == "sorted":
        x = np.sort(x, 0) + 1e3
    elif kind == "two clusters":
        x[len(x) // 2 :] += 1e5
    elif kind == "float16 range":
        x = np.sign(x) * 65504
    else:
        x[0 if kind == "outlier first" else slice(0, None, 4096)] = 1e7
    dtype = "f16" if kind == "float16 range" else "f32"
    step = prepared(cuda, layout, x, dtype, usage)
    found, _ = results(step)
    reference = Reference(np, step.problem, found)
    assert relative(found["y"], reference.y) < TOLERANCE[dtype]
    if dtype == "f32":  # In float16 this dx is subnormal.
        assert (
            relative(
                found["dx"], reference.gradients(found["dy"])["dx"], reference.gain * found["dy"]
            )
            < 1e-5
        )


@layouts
@pytest.mark.parametrize("shares_device", [False, True])
@pytest.mark.parametrize("shape", ["mb64ic3ih35", "mb64ic50ih17", "mb4ic48ih35,groups6"])
def test_channels_that_share_vectors(cuda, shape, shares_device, layout):
    """Each has a mean of millions of deviations, and the last is all NaN."""
    problem = problems.parse(f"{shape},{layout}")
    step, rng = Step(cuda, problem, Usage(shares_device=shares_device)), np.random.default_rng(0)
    width = problem.channels // (problem.groups or problem.channels)
    means = 1e6 * (np.arange(problem.channels) // width % 3 - 0.9)
    means[-1] = np.nan
    given = {
        "x": rng.normal(size=problem.shape) + means[:, None],
        "scale": 1,
        "offset": 0,
        "shift": 0,
    }
    given["dy"] = rng.normal(size=problem.shape)
    for name in given.keys() & step.buffers.keys():
        step.buffers[name].write(np.full(step.buffers[name].array.shape, given[name], "float64"))
    step.forward()
    step.backward()
    found = {name: buffer.read() for name, buffer in step.buffers.items()}
    reference = (GroupReference if problem.groups else Reference)(np, problem, found)
    for name, wanted in ("y", reference.y), ("dx", reference.gradients(found["dy"], 0)["dx"]):
        assert relative(found[name][:, :-width], wanted[:, :-width]) < 1e-5
        assert np.isnan(found[name][:, -width:]).all()


@layouts
@dtypes
def test_constant_channel(cuda, dtype, layout):
    _, found = results(prepared(cuda, layout, np.full((1000, 1), 12345.678), dtype))
    assert (found["y"] == 0.5).all() and found["running_variance"] == 0


@dtypes
def test_one_sample(gpu, dtype):
    _, found = results(prepared(gpu, "nhwc", np.array([[7.0]]), dtype))
    assert (
        abs(found["y"] - 0.5) < 1e-4
        and found["running_variance"] == 0
        and found["running_mean"] == 7
    )


@layouts
@dtypes
def test_small_epsilon(gpu, dtype, layout):
    _, found = results(
        prepared(gpu, layout, np.array([[0], [1e-4]] * 4), f"{dtype},eps1e-12", offset=0)
    )
    assert relative(found["y"][:2, 0], [-0.9998, 0.9998]) < max(TOLERANCE[dtype], 1e-6)


@layouts
@dtypes
@pytest.mark.parametrize(
    "fusion",
    ["none", "relu", "add,relu", "add,relu6", "silu", "add,hard_silu"]
    + ["gelu", "add,gelu_tanh", "add_after,mish", "add,elu"],
)
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_bad_values(gpu, bad, fusion, dtype, layout):
    x = np.tile(np.arange(1.0, 5)[:, None], (2, 2))
    x[2, 0] = bad
    side = (
        {"side_input": np.where(np.arange(8) == 5, np.nan, 0)[:, None]} if "add" in fusion else {}
    )
    _, found = results(prepared(gpu, layout, x, f"{dtype},{fusion}", **side))
    assert np.isnan(found["y"][:, 0]).all()
    assert list(np.flatnonzero(np.isnan(found["y"][:, 1]))) == [5] * len(side)
    np.testing.assert_allclose(
        [found["running_mean"], found["running_variance"]], [[9, 2.5], [8, 10 / 7]], 1e-5
    )


def test_variance_conversions(cuda):
    values = cuda.xp.array([0, 0.5, 3])
    at, one = capi.pointer(values.data.ptr), (1, 3, 3, 0.1)
    capi.call("variance_to_inv_variance", *one, at, at, capi.ffi.NULL)
    np.testing.assert_allclose(values.get(), np.array([0.1, 0.6, 3.1]) ** -0.5, 1e-14)
    capi.call("inv_variance_to_variance", *one, 5, at, at, capi.ffi.NULL)
    np.testing.assert_allclose(values.get(), [0, 0.625, 3.75], atol=1e-14)


@pytest.mark.skipif(
    not os.environ.get("FUSED_BN_TEST_HUGE"),
    reason="needs 60 GB on the GPU: set FUSED_BN_TEST_HUGE=1",
)
@pytest.mark.parametrize("elements", [2**31 + 4096, 2**32 + 4096])
@layouts
def test_past_two_to_the_31_elements(cuda, layout, elements):
    count = elements // 64
    step = Step(
        cuda,
        problems.parse(
            f"mb{count}ic64,f16,add,relu"
            if layout == "nhwc"
            else f"mb1ic64iw{count},nchw,f16,add,relu"
        ),
    )

    def by_fours(name):
        array = step.buffers[name].array
        return (
            array.reshape(-1, 4, 64).transpose(0, 2, 1)
            if layout == "nhwc"
            else array.reshape(64, -1, 4)
        )

    for name, value in {"scale": 1, "offset": 0, "mean": 0, "variance": 1, "side_input": 0}.items():
        step.buffers[name].array[...] = value
    by_fours("x")[...] = by_fours("dy")[...] = cuda.xp.arange(1, 5, dtype="float16")
    step.forward()
    step.backward()
    for name, wanted in (
        ("y", [0, 0, 0.447035, 1.341104]),
        ("dx", [0.445427, -0.894606, 0.447571, 0.001608]),
    ):
        for end in (0, -1):
            np.testing.assert_allclose(by_fours(name)[end, end].get(), wanted, atol=1e-3)
    step.buffers.clear()
    cuda.xp.get_default_memory_pool().free_all_blocks()


@layouts
@dtypes
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "mish", "elu"])
def test_extreme_inputs_of_activations(cuda, activation, dtype, layout):
    sizes = np.concatenate([np.geomspace(1e-3, 6e4, 255), [0]])
    x = np.concatenate([sizes, -sizes])[:, None]
    given = dict(mean=0, variance=1, offset=0, dy=1)
    _, found = results(prepared(cuda, layout, x, f"{dtype},{activation},inference,eps0", **given))
    value, slope = activate(np, activation, found["x"])
    np.testing.assert_allclose(found["y"], value, 1.1 * TOLERANCE[dtype], 1e-7)
    np.testing.assert_allclose(found["dx"], slope, 1.1 * TOLERANCE[dtype], 3e-6)
