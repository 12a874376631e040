"""What was built, and which adapter in it fits this TensorFlow.

A C++ op loads within one minor version only, so there is an adapter for each. This is imported first,
since the other modules may fail under a TensorFlow that is not supported.
"""

import json
from pathlib import Path
from typing import Any

import tensorflow as tf

FOLDER = Path(__file__).parent
REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir <tf_fused_bn's source>"
_PREFIX = "libfused_bn_ops_"
ADAPTERS = {path.stem.removeprefix(_PREFIX): path for path in sorted(FOLDER.glob(f"{_PREFIX}*.so"))}

if not ADAPTERS:
    raise ImportError(
        f"tf_fused_bn in {FOLDER} is not built: run `make build` in its checkout, or leave that "
        "folder to import the installed package."
    )
BUILD_INFO: dict[str, Any] = json.loads((FOLDER / "_build_info.json").read_text())


def _adapter() -> Path:
    minor, supported = ".".join(tf.__version__.split(".")[:2]), BUILD_INFO["supported_tensorflows"]
    if minor not in supported:
        raise ImportError(
            f"tf_fused_bn supports TensorFlow {', '.join(supported)}, but {tf.__version__} is "
            f"installed: install 'tensorflow=={[*ADAPTERS][-1]}.*', or a newer tf_fused_bn."
        )
    if minor not in ADAPTERS:
        raise ImportError(
            f"tf_fused_bn was built for TensorFlow {', '.join(ADAPTERS)}, but {tf.__version__} is "
            f"installed: install a release's wheel, or rebuild it with `{REBUILD}`."
        )
    return ADAPTERS[minor]


ADAPTER = _adapter()
