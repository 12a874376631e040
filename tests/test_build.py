"""The libraries as built, and the wheel that carries them."""

import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import tensorflow as tf

import tf_fused_bn
from tests.support import ROOT
from tf_fused_bn import _installed
from tf_fused_bn._ops import library as _library
from tools import bazel, locate, tensorflows


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", f"--outdir={folder}", cwd=ROOT
    )
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


@pytest.mark.slow
def test_wheel(wheel):
    package = wheel / "tf_fused_bn"
    assert (package / "py.typed").exists()
    minor = ".".join(tf.__version__.split(".")[:2])
    metadata = next(wheel.glob("*.dist-info/METADATA")).read_text()
    assert f"Requires-Dist: tensorflow=={minor}.*" in metadata
    assert "Requires-Dist: numpy<2.6" in metadata
    assert f"\nVersion: {tf_fused_bn.__version__}\n" in metadata
    assert "AND LicenseRef-NVIDIA" in metadata and next(wheel.glob("*.dist-info/licenses/NOTICE"))
    for path in filter(Path.is_file, wheel.rglob("*")):
        assert not any(
            bytes(place) + b"/" in path.read_bytes()
            for place in (ROOT, locate.cache_directory(), Path(sys.prefix))
        ), path

    for library in package.glob("*.so"):
        exported = output(
            "nm", "--dynamic", "--defined-only", "--format=just-symbols", library
        ).split()
        assert all(name.startswith("fbn_") for name in exported)
        dynamic = output("readelf", "--dynamic", library)
        assert set(re.findall(r"path: \[(.*)\]", dynamic)) <= {"$ORIGIN"}
        needed = {
            name.partition(".")[0] for name in re.findall(r"Shared library: \[lib(.*)\]", dynamic)
        }
        versions = re.findall(r"GLIBC_2\.(\d+)", output("readelf", "--version-info", library))
        assert max(map(int, versions)) <= 28
        assert needed <= {
            "c",
            "m",
            "dl",
            "rt",
            "pthread",
            "gcc_s",
            "fused_bn",
            "tensorflow_cc",
            "tensorflow_framework",
        }

    assert "XLA: ok" in output(sys.executable, "-m", "tf_fused_bn", cwd=wheel)
    assert "0 failed" in output(
        sys.executable, "-m", "benchbn", "check", "dense", "--mb=2", "--check=random", cwd=wheel
    )

    flags = [
        "-std=c99",
        "-pedantic",
        "-Werror",
        f"-I{package}/include",
        f"-L{package}",
        f"-Wl,-rpath,{package}",
    ]
    output("cc", ROOT / "examples/c_api.c", *flags, "-lfused_bn", "-o", wheel / "example")
    assert output(wheel / "example").split("\n")[:4] == [
        "y 0.0000 dx 0.1785",
        "y 0.0000 dx -0.0895",
        "y 0.4470 dx -0.3575",
        "y 1.3411 dx 0.2685",
    ]


@pytest.mark.skipif(
    bazel.cpu_only() or max(locate.cuda_archs()) < 90, reason="descriptors came with Hopper"
)
def test_no_copy_has_an_odd_descriptor_register():
    """ptxas can emit this illegal instruction: see ZeroPerThread in cc/cuda/ring/async_memory.cuh."""
    tools = (
        locate.provision("disassembler", "cuda-cuobjdump 12.9.*", "cuda-nvdisasm 12.9.*") / "bin"
    )
    environment = {**os.environ, "PATH": f"{tools}:{os.environ['PATH']}"}
    code = output(
        tools / "cuobjdump", "-sass", ROOT / "bazel-bin/cc/cuda/ring_half.pic.o", env=environment
    )
    registers = set(map(int, re.findall(r"LDGSTS[^;]*desc\[UR(\d+)\]", code)))
    assert registers and not [number for number in registers if number % 2]


@pytest.mark.parametrize("installer", ["pip", "pip --user", "uv"])
@pytest.mark.parametrize(
    "name, version, wanted",
    [
        ("tensorflow_cpu", "2.21.0", "['tensorflow-cpu==2.21.*', 'numpy<2.6']"),
        ("tensorflow", "2.19.1", "supports TensorFlow 2.20 to 2.22"),
    ],
)
def test_the_build_takes_the_installed_tensorflow(name, version, wanted, installer, tmp_path):
    """In an environment that holds only TensorFlow's metadata, hidden as pip hides it."""
    venv.create(tmp_path / "env", system_site_packages=installer == "pip --user")
    python, environment = tmp_path / "env/bin/python", {**os.environ, "HOME": str(tmp_path)}
    place = "getusersitepackages()" if installer == "pip --user" else "getsitepackages()[0]"
    site = output(python, "-c", f"import site; print(site.{place})", env=environment).strip()
    (info := Path(site) / f"{name}-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name.replace('_', '-')}\nVersion: {version}\n")
    environment |= {"PYTHONNOUSERSITE": "1", "PYTHONPATH": sysconfig.get_path("purelib")}
    if installer == "uv":  # It builds with a Python of its own.
        python, environment["FUSED_BN_PYTHON"] = sys.executable, str(python)
    code = "from tools.build_backend import *; print(get_requires_for_build_wheel())"
    done = subprocess.run(
        [python, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert wanted in done.stdout + done.stderr


def test_our_own_metadata_is_not_taken_for_tensorflows(tmp_path, monkeypatch):
    (tmp_path / "PKG-INFO").write_text("Name: tf_fused_bn\nVersion: 0.4.0\n")

    class AnyName(importlib.metadata.DistributionFinder):
        def find_spec(self, *_):
            return None

        def find_distributions(self, context):
            return [importlib.metadata.Distribution.at(tmp_path)]

    monkeypatch.setattr(sys, "meta_path", [AnyName(), *sys.meta_path])
    assert tensorflows.required().version == tf.__version__


def test_the_command_for_rebuilding_gets_its_own_build_tools():
    """Without isolation it would need py-rattler, which a user does not have."""
    assert _installed.REBUILD.startswith("pip install") and "isolation" not in _installed.REBUILD


def test_a_wheel_with_every_adapter_names_no_tensorflow(tmp_path):
    code = "import sys, tools.build_backend as b; b.prepare_metadata_for_build_wheel(sys.argv[1])"
    environment = os.environ | {"FUSED_BN_OTHER_PYTHONS": sys.executable}
    output(sys.executable, "-c", code, tmp_path, cwd=ROOT, env=environment)
    metadata = next(tmp_path.glob("*.dist-info/METADATA")).read_text()
    (needed,) = re.findall("Requires-Dist: tensorflow.*", metadata)
    assert needed.endswith('extra == "tensorflow"')


def test_a_cpu_only_build_warns_once_beside_a_gpu(monkeypatch):
    monkeypatch.setitem(_library.BUILD_INFO, "cuda_archs", [])
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["a GPU"])
    _library.leaves_gpu_unused.cache_clear()
    with pytest.warns(UserWarning, match="CPU-only build") as caught:
        layers = [tf_fused_bn.FusedBatchNormalization() for _ in range(2)]
    _library.leaves_gpu_unused.cache_clear()
    assert len(caught) == 1 and not layers[0].supports_jit
