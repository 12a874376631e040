from concurrent.futures import ThreadPoolExecutor

import pytest

from benchbn import problems, timing

RESULTS = ("y", "dx", "dscale", "doffset", "saved_inv_variance")
# The ring with both kinds of exchange and both layouts, odd sizes, and group norms.
PROBLEMS = [
    "mb32ic128ih28,f16,add,relu",
    "mb16ic2048ih7,bf16,relu",
    "mb32ic48ih14,f32,nchw,add,relu",
    "mb16ic17ih15,f32,add,relu",
    "mb32ic128ih28,f16,add,gelu",
    "mb32ic64ih28,bf16,add_after,mish",
    "mb32ic48ih35,f16,nchw,add,relu",
    "mb8ic128ih32,f16,groups32,silu",
    "mb8ic320ih16,f32,groups32,add,relu",
]


def run(step):
    for name in RESULTS:
        step.buffers[name].array.fill(0)
    step.forward()
    step.backward()
    return step.device.xp.concatenate(
        [step.buffers[name].array.ravel().view("uint16") for name in RESULTS]
    )


@pytest.mark.parametrize("text", PROBLEMS)
def test_same_bits_a_thousand_times(cuda, text):
    step = timing.filled_steps(cuda, problems.parse(text))[0]
    first = run(step)
    assert first.any() and all((run(step) == first).all() for _ in range(1000))


def test_streams_beside_a_long_kernel(gpu):
    xp = gpu.xp
    spin = xp.RawKernel(
        'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 100000000;) {} }',
        "spin",
    )
    taken = [text for text in PROBLEMS if gpu.is_native or "groups" not in text]
    steps = [timing.filled_steps(gpu, problems.parse(text))[0] for text in taken]
    wanted = [run(step) for step in steps]
    xp.cuda.Device().synchronize()

    def repeat(step, first):
        with xp.cuda.Stream(non_blocking=True):
            return all(bool((run(step) == first).all()) for _ in range(100))

    with xp.cuda.Stream(non_blocking=True) as busy, ThreadPoolExecutor(len(steps)) as pool:
        for _ in range(10):
            spin((40,), (1024,), ())
        assert all(pool.map(repeat, steps, wanted))
        busy.synchronize()
