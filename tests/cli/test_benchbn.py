import dataclasses
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchbn import check, problems
from benchbn.memory import Device
from benchbn.step import Step


def benchbn(*arguments, status=0, prelude=""):
    code = f"{prelude}\nimport sys\nfrom benchbn.__main__ import main\ntry: main()\nfinally: assert 'tensorflow' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout or done.stderr


def test_default_suite():
    assert " passed, 0 failed, 0 declined" in benchbn("check", "--backend=cpu")


def test_the_neighbours():
    assert " passed, 0 failed, 0 declined" in benchbn("check", "--backend=cpu", "neighbours")


def test_long_sums_are_exact():
    for text in ("mb32ic8ih112,relu", "mb32ic8ih112,nchw,add,relu"):
        assert not check.run("exact", Device("cpu"), problems.parse(text))


def test_a_failure_prints_the_command_that_repeats_it():
    broken = "import benchbn.step; benchbn.step.NEGATIVE_SLOPE = 0.26"
    printed = benchbn("check", "--backend=cpu", "mb9ic3,leaky_relu", status=1, prelude=broken)
    fault, command = printed.splitlines()[:2]
    assert benchbn(*command.split()[1:], status=1, prelude=broken).splitlines()[0] == fault
    assert "1 passed" in benchbn(*command.split()[1:])


@pytest.mark.parametrize(
    "name, spoil, message",
    [
        ("y", lambda b: b.array.__imul__(1.0001), "y errs by"),
        ("x", lambda b: b.array.__iadd__(1), "the input x was changed"),
        ("reserve", lambda b: b.array[-2:].fill(0), "bits of the ReLU mask"),
        ("y", lambda b: b._raw[b._start + b.size :][:1].fill(0), "guard bytes around y"),
    ],
)
def test_the_checks_notice(name, spoil, message, monkeypatch):
    forward = Step.forward
    monkeypatch.setattr(Step, "forward", lambda step: (forward(step), spoil(step.buffers[name])))
    assert message in "".join(
        check.run("random", Device("cpu"), problems.parse("mb16ic8,add,relu"))
    )


def test_time():
    arguments = "time", "--backend=cpu", "mb4ic8ih4,x3", "mb0ic1,inference"
    (report,) = json.loads(benchbn(*arguments, "--json"))
    assert report["total"]["backward_ms"] == pytest.approx(3 * report["problems"][0]["backward_ms"])
    assert "x floor" in benchbn(*arguments)


@pytest.mark.parametrize(
    "text, shape",
    [
        ("mb32ic64ih56", (32 * 56 * 56, 64, 1)),
        ("ic3_ih4_iw5,nchw", (2, 3, 20)),
        ("mb1ic2id3", (27, 2, 1)),
        ("mb5ic2ih3, per_activation", (5, 18, 1)),
    ],
)
def test_shapes(text, shape):
    assert problems.parse(text).shape == shape


@pytest.mark.parametrize(
    "line, message",
    [
        ("mb32ix64", r":2:5: .*expected mb, ic"),
        ("  ic4,rleu", r":2:7: .*did you mean relu\?"),
        ("ic4,f16,f32", r":2:9: .*dtype is given twice"),
        ("mb4", "channels are missing"),
        ("ic4ic5", "ic is given twice"),
        ("ic4ih99999999999", "past the limit"),
        ("ic" + "9" * 5000, "past the limit"),
        ("ic4,eps1e999", "is not an option"),
        ("", "holds no problem"),
    ],
)
def test_a_bad_problem_has_its_place(line, message, tmp_path):
    (tmp_path / "p.txt").write_text(f"# comment\n{line}\n")
    with pytest.raises(problems.ParseError, match=rf"p\.txt.*{message}"):
        problems.load([f"@{tmp_path}/p.txt"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_other_editors(encoding, tmp_path):
    (tmp_path / "p.txt").write_bytes("ic4\t# größe\r\n\r\nic5 ".encode(encoding))
    assert [p.channels for p in problems.read_file(tmp_path / "p.txt")] == [4, 5]


def test_one_value_per_channel_with_epsilon_0():
    assert " passed, 0 failed" in benchbn("check", "--backend=cpu", "mb1ic3,eps0")


def test_errors_exit_with_2():
    assert "past the limit" in benchbn("time", "mb2ic1000000000000", "--mb=2147483648", status=2)
    assert "argument 1:1" in benchbn("check", "nonsense", status=2)
    assert "allocate" in benchbn("check", "--backend=cpu", "mb99999999ic999999", status=2)


PIECES = [
    "mb",
    "ic",
    "ih",
    "iw",
    "id",
    "0",
    "7",
    "99999999",
    ",",
    "_",
    "f16",
    "add",
    "add_after",
    "eps",
    "1e-5",
    "x",
    " ",
]


@settings(max_examples=1000)
@given(
    st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=8).map("".join), st.booleans()
)
def test_any_text_parses_or_is_refused(text, starts_well):
    try:
        problem = problems.parse("ic3" * starts_well + text)
    except problems.ParseError as error:
        assert str(error).startswith("problem:")
    else:
        assert problems.parse(str(problem)) == dataclasses.replace(problem, repeats=1)
