"""Real cuDNN 8 and 9 from PyPI, with no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchbn import capi
from tests.support import pip_installed
from tools import bazel, locate

VERSIONS = {"8.9.7": "8.9.7.29", "9.10.2": "9.10.2.21"}
pytestmark = pytest.mark.skipif(bazel.cpu_only(), reason="a CPU-only build")


def installed(version):
    folder = pip_installed(f"nvidia-cudnn-cu12=={VERSIONS[version]}")
    for library in folder.rglob("libcudnn_*"):
        if "_ops" not in library.name and "_graph" not in library.name:
            library.unlink(missing_ok=True)  # A gigabyte that only a GPU would use.
    return folder / "nvidia/cudnn"


def library_of(version):
    return installed(version) / f"lib/libcudnn.so.{version[0]}"


def description(library, then="", **environment):
    code = f"""
from benchbn import capi
try: print(capi.describe("cudnn"))
except capi.Declined as reason: print(reason)
{then}"""
    environment = {
        **os.environ,
        "LD_LIBRARY_PATH": "",
        "FUSED_BN_CUDNN_LIBRARY": str(library),
        **environment,
    }
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


DESCRIPTORS = """
import ctypes, os
cudnn, tensor, vector = ctypes.CDLL(os.environ["FUSED_BN_CUDNN_LIBRARY"]), ctypes.c_void_p(), ctypes.c_void_p()
assert not any(cudnn.cudnnCreateTensorDescriptor(ctypes.byref(d)) for d in (tensor, vector))
shapes = {"tall": (1, 64, 2**24, 1), "huge": (1, 128, 2**24, 1), "empty": (0, 1, 1, 1)}
print({name: cudnn.cudnnSetTensor4dDescriptor(tensor, 1, 2, *shape) == 0 for name, shape in shapes.items()})
assert not cudnn.cudnnSetTensor4dDescriptor(tensor, 1, 9, 1, 8, 100, 1)
assert not any(cudnn.cudnnDeriveBNTensorDescriptor(vector, tensor, mode) for mode in range(3))
"""


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.slow
def test_real_library(version, tmp_path):
    found = description(library_of(version), DESCRIPTORS)
    assert f"cuDNN {version}; shims: " in found and ("Ex needs float16" in found) == (version < "9")
    assert "no Ex calls" not in found and "graph API" not in found
    assert "{'tall': True, 'huge': False, 'empty': False}" in found
    assert ("graph API" in description(library_of(version), FUSED_BN_CUDNN_GRAPH="1")) == (
        version > "9"
    )
    assert "capped at 6.99.99; shims: no persistent mode, no Ex" in description(
        library_of(version), FUSED_BN_CUDNN_MAX_VERSION="6"
    )

    alone = shutil.copy(library_of(version), tmp_path)
    if not list(Path("/usr/lib").glob(f"*/libcudnn_ops*.so.{version[0]}")):
        assert "lacks a sub-library" in description(alone)

    includes = [bazel.ROOT, installed(version) / "include", locate.cuda()["include"]]
    compiler = ["c++", "-std=c++17", "-fsyntax-only", "-w", *(f"-I{path}" for path in includes)]
    subprocess.run([*compiler, bazel.ROOT / "tests/cc/cudnn_declarations_test.cc"], check=True)


def test_bad_settings_are_reasons():
    assert "FUSED_BN_CUDNN_LIBRARY cannot be opened" in description("/nowhere/libcudnn.so.9")
    assert "must be named libcudnn.so.<major" in description(capi.LIBRARY)
    assert "MAX_VERSION is 'seven'" in description("", FUSED_BN_CUDNN_MAX_VERSION="seven")


def test_graph_api_is_chosen_where_the_old_symbols_are_gone(tmp_path):
    names = ["Create", "Destroy", "SetStream"]
    names += [
        f"Backend{n}"
        for n in (
            "CreateDescriptor",
            "DestroyDescriptor",
            "SetAttribute",
            "GetAttribute",
            "Finalize",
            "Execute",
        )
    ]
    source = "long cudnnGetVersion() { return 100100; }" + "".join(
        f"int cudnn{name}() {{ return 0; }}" for name in names
    )
    for part in ("", "_graph", "_ops"):
        subprocess.run(
            ["cc", "-shared", "-xc", "-", "-o", tmp_path / f"libcudnn{part}.so.10"],
            input=source,
            text=True,
            check=True,
        )
    found = description(tmp_path / "libcudnn.so.10")
    assert "cuDNN 10.1.0" in found and "the graph API replaces the plain calls" in found
