import re
from pathlib import Path

import pytest

from tests import support

LAYERS = ["_installed", "_tensorflow", "_patches", "_ops", "_keras", "_layer", "_trace", "_rewrite"]
LAYERS += ["_report", "_cli"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    package = support.ROOT / "tf_fused_bn"
    sources = [*package.glob(f"{layer}.py"), *package.glob(f"{layer}/**/*.py")]
    imports = "\n".join(
        re.findall(r"^ *(?:from|import) .*", "".join(map(Path.read_text, sources)), re.M)
    )
    later = LAYERS[LAYERS.index(layer) + 1 :]
    assert imports and not re.findall(rf"\b({'|'.join(['benchbn', *later])})\b", imports)
