"""The examples, the self-test, and the code in the manual."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import largest_batch, training
from benchmarks.rows import Row
from tests.support import ROOT, numbers_after, run_module, run_python, unless_brief


@pytest.mark.slow
def test_demo(tmp_path):
    printed = run_module("examples.demo", "--epochs=1", f"--output={tmp_path}")
    stock, fused = numbers_after(r"\n(?:stock|enabled)", printed)
    assert fused > 0.75 and abs(stock - fused) < 0.05
    assert len(printed.partition("accuracy  step, ms")[2].split("reloading")[0].splitlines()) == 5
    assert (tmp_path / "loss.png").stat().st_size and "same results after reloading" in printed


@pytest.mark.slow
@unless_brief
def test_fine_tuning():
    _, frozen, unfrozen = numbers_after("accuracy", run_module("examples.fine_tune", "--epochs=2"))
    assert 0.5 < frozen < unfrozen


@pytest.mark.slow
@unless_brief
@pytest.mark.parametrize("option", ["--nojit_compile", "--jit_compile"])
def test_two_workers(option):
    printed = run_module("examples.two_workers", "--steps=80", option)
    first, second = numbers_after("accuracy", printed)
    assert min(first, second) > 0.6 and (first == second or option == "--jit_compile")


@pytest.mark.slow
def test_notebook():
    cells = json.loads((ROOT / "examples/quickstart.ipynb").read_text())["cells"]
    install, *code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    assert install.startswith("%pip install")
    checks = """
(stock, _), (ours, _) = runs.values()
assert ours[-1] < ours[0] / 4 and np.allclose(ours, stock, atol=0.02), runs
assert len(left.lines) == len(right.patches) == 2 and figures.agrees
"""
    assert "fused 4 of 4 norms" in run_python("\n".join([*code, checks]), MPLBACKEND="agg")


def test_benchmarks_need_a_device():
    assert "name one device, cpu or gpu" in run_module("benchmarks", "tpu", status=1)


def test_self_test_and_log():
    printed = run_module("tf_fused_bn", FUSED_BN_LOG="1")
    assert "built against" in printed and "CPU:0 auto float16 XLA: ok" in printed
    assert "model.fit with the layer: ok" in printed and "enable(), XLA: ok" in printed
    assert "forward training [324, 24, 1] float32 add+relu: chose cpu" in printed


def test_self_test_can_fail():
    printed = run_module(
        "tf_fused_bn", status=1, FUSED_BN_CPU_TARGET="z80", CUDA_VISIBLE_DEVICES=""
    )
    assert "eager: FAILED" in printed and "the layer: FAILED" in printed
    assert "enable(): FAILED" in printed


def test_help():
    assert "--input_shape" in run_module("tf_fused_bn", "--help")


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_manual(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    run_python(f"import os, tf_fused_bn\nos.chdir({str(tmp_path)!r})\n" + "\n".join(blocks))


def test_the_benchmark_refuses_to_skip_what_a_network_lacks():
    row = Row("activation_first", compiles=False, policy="float32", batch=2, side=8)
    with pytest.raises(ValueError, match="enable-gate has the ops of enable"):
        training.prepare(row, ["enable", "enable-pool", "enable-gate"])


@given(limit=st.integers(0, 2000), guess=st.integers(0, 500))
def test_the_search_for_the_largest_batch(limit, guess):
    tried = []
    found = largest_batch.largest(lambda batch: tried.append(batch) or batch <= limit, guess)
    assert limit / 1.05 <= found <= limit and len(set(tried)) == len(tried) < 20
