import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchbn import check, problems

# Several slices in flight, several rounds, and more than fits on chip.
LARGE = [
    "mb64ic256ih28",
    "mb33ic144ih27iw29",
    "mb40ic2048ih7",
    "mb9001ic40ih7",
    "mb24ic64ih112",
    "mb2ic24ih300",
    "mb900ic1ih64",
    "mb40ic50ih35",  # Folded rows, and ragged planes.
]


def benchbn_check(device, checks, **environment):
    def run(name):
        command = [
            sys.executable,
            "-m",
            "benchbn",
            "check",
            f"--backend={device.backend}",
            f"--check={name}",
        ]
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout[:1500] + done.stderr[:1500]
        assert ": 0 passed" not in done.stdout
        return done.stdout

    plain = problems.parse("ic1")
    with ThreadPoolExecutor(10) as pool:
        outputs = list(pool.map(run, [c for c in checks if check.applies(c, device, plain)]))
    return outputs[0]


def test_every_check(gpu):
    assert "0 declined" in benchbn_check(gpu, check.CHECKS)


def test_two_pass_path(cuda):
    benchbn_check(cuda, ["random", "exact", "dx_over_dy"], FUSED_BN_TWO_PASS="1")


@pytest.mark.parametrize(
    "tests", ["test_checks.py::test_large", "test_hard_cases.py", "test_under_load.py"]
)
def test_as_on_an_older_gpu(cuda, tests):
    """The library reads the setting once, so they need a process of their own."""
    command = [sys.executable, "-m", "pytest", "-x", f"tests/gpu/{tests}", "-k", "not cudnn"]
    environment = os.environ | {"FUSED_BN_TWO_PASS": "1", "FUSED_BN_REQUIRE_GPU": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.parametrize("gpu", ["cudnn"], indirect=True)
@pytest.mark.parametrize(
    "setting, shim",
    [
        ({"FUSED_BN_CUDNN_MAX_VERSION": "8.1"}, "Ex needs channels % 4 == 0"),
        ({"FUSED_BN_CUDNN_MAX_VERSION": "7.3"}, "no Ex calls"),
        ({"FUSED_BN_CUDNN_MAX_VERSION": "5.0"}, "no persistent mode"),
    ],
)
def test_cudnn_paths(gpu, setting, shim):
    assert shim in benchbn_check(gpu, ["random", "unsaved"], **setting)


@pytest.mark.parametrize("gpu", ["cudnn"], indirect=True)
def test_cudnn_with_its_graph_api_alone(gpu):
    shapes = ["mb8ic64ih8,f16,nhwc,training,add,relu", "mb8ic64ih8,f32,nhwc,training,silu"]
    command = [sys.executable, "-m", "benchbn", "check", "--backend=cudnn", *shapes]
    environment = os.environ | {"FUSED_BN_CUDNN_GRAPH": "1"}
    printed = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    assert "the graph API" in printed and "14 passed, 0 failed, 2 declined" in printed, printed


@pytest.mark.parametrize("shape", LARGE)
def test_large(gpu, shape):
    for problem in check.expand(problems.parse(shape + ",training")):
        if problem.dtype != "f64" and (gpu.backend == "cuda" or problem.activation == "relu"):
            for name in ("random", "exact", "dx_over_dy"):
                assert not (check.applies(name, gpu, problem) and check.run(name, gpu, problem)), (
                    name,
                    str(problem),
                )


@pytest.mark.parametrize("name", ["random", "bare", "misaligned", "phases", "replay", "dx_over_dy"])
def test_the_neighbours(cuda, name):
    for given in problems.load(["neighbours"]):
        for problem in check.expand(given):
            if check.applies(name, cuda, problem):
                assert not check.run(name, cuda, problem), str(problem)


@pytest.mark.parametrize(
    "shape",
    [
        *("mb16ic64ih112,relu,pool3_zeros", "mb9ic136ih57iw30,relu,pool2_same"),
        *("mb16ic64ih112,in_relu", "mb9ic136ih58,in_relu,pool2,skip", "mb9ic72ih56,nchw,in_gelu"),
        *("mb2ic32ih400,silu,gate", "mb70ic240ih14,silu,gate", "mb3ic8ih300,nchw,silu,gate"),
        *(
            "mb12ic128ih128,groups32,silu",
            "mb9ic320ih64,groups32,add,relu",
            "mb300ic64ih8,groups64",
        ),
        *(
            "mb5ic32ih149,nchw,groups8,add,relu",
            "mb2ic128ih96,groups1,add,gelu",
            "mb3ic50ih100,groups5",
        ),
    ],
)
def test_large_neighbours(cuda, shape):
    for dtype in ("f16", "bf16", "f32"):
        assert not check.run("random", cuda, problems.parse(f"{shape},{dtype}"))


def test_sizes_where_cudnn_takes_its_graph_api(gpu):
    for fusion in ("none", "add,silu"):
        for name in ("random", "unsaved", "beta"):
            assert not check.run(name, gpu, problems.parse(f"mb128ic256ih28,f16,{fusion}"))


def test_inference_past_cudnns_batch_limit(gpu):
    for text in ("mb70000ic3ih2,nchw,inference", "mb70000ic3,per_activation,inference"):
        assert not check.run("random", gpu, problems.parse(text))
