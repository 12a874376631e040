"""The examples, `python -m tf_fused_bn`, and the code in the manual."""

import os
import re
import subprocess
import sys

import pytest

from tests.models import residual_network
from tests.support import ROOT, run_python


def run_module(*arguments, status=0, **environment):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def numbers_after(pattern, text):
    return [float(found) for found in re.findall(pattern + r" +([0-9.]+)", text)]


def test_demo(tmp_path):
    printed = run_module("examples.demo", "--epochs=1", f"--output={tmp_path}")
    stock, fused = numbers_after(r"\n(?:stock|fused)", printed)
    assert fused > 0.75 and abs(stock - fused) < 0.05
    assert (tmp_path / "loss.png").stat().st_size and "same results after reloading" in printed


def test_fine_tuning():
    _, frozen, unfrozen = numbers_after("accuracy", run_module("examples.fine_tune", "--epochs=2"))
    assert 0.5 < frozen < unfrozen


def test_two_workers():
    first, second = numbers_after("accuracy", run_module("examples.two_workers", "--steps=80"))
    assert first == second > 0.6


def test_benchmarks_need_a_device():
    assert "name one device, cpu or gpu" in run_module("benchmarks", "tpu", status=1)


def test_self_test_and_log():
    printed = run_module("tf_fused_bn", FUSED_BN_LOG="1")
    assert "built against" in printed and "CPU:0 auto float16 XLA: ok" in printed
    assert "forward training [324, 24, 1] float32 add+relu: chose cpu" in printed


def test_self_test_can_fail():
    assert "FAILED: " in run_module("tf_fused_bn", status=1, FUSED_BN_CPU_TARGET="z80")


def test_model_report(tmp_path):
    residual_network().save(tmp_path / "m.keras")
    printed = run_module("tf_fused_bn", tmp_path / "m.keras", "--steps=2")
    assert "Fused 5 of 5" in printed and len(numbers_after(r"\n(?:before|after)", printed)) == 2
    (tmp_path / "m.keras").write_text("not a model")
    printed = run_module("tf_fused_bn", tmp_path / "m.keras", status=1)
    assert "cannot be loaded" in printed and "Traceback" not in printed


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_manual(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    run_python(f"import os, tf_fused_bn\nos.chdir({str(tmp_path)!r})\n" + "\n".join(blocks))
