"""The C header's enums are the one source. Every other list of them must be whole and in order."""

import re

import numpy as np
import pytest
import tensorflow as tf

from benchbn import capi, reference
from tests import support
from tf_fused_bn._ops import activations, library
from tf_fused_bn._trace.patterns import formulas

HEADER = (support.ROOT / "cc/include/fused_bn.h").read_text()
NAMES = (support.ROOT / "cc/core/names.h").read_text()


def members(enum):
    body = re.search(rf"enum {enum} {{(.*?)}}", HEADER, re.DOTALL)[1]
    found = re.findall(r"(FBN_\w+) = (\d+)", body)
    assert [int(value) for _, value in found] == list(range(body.count("FBN_"))) != []
    return [name for name, _ in found]


def words(enum):
    return [name.removeprefix(f"{enum.upper()}_").lower() for name in members(enum)]


@pytest.mark.parametrize("enum", ["device", "backend", "dtype", "mode", "activation"])
def test_each_value_has_a_name(enum):
    assert [name for name in members(f"fbn_{enum}") if f"Name{{{name}," not in NAMES] == []


def test_activations():
    names = words("fbn_activation")
    assert list(capi.ACTIVATIONS) == list(activations.FORMULAS) == names
    # The pass knows leaky ReLU by its two slopes.
    assert {"none", "leaky_relu", *formulas._known(tf.float32)[1]} == set(names)
    assert [name or "none" for name in support.ACTIVATIONS] == names
    values = {tuple(reference.activate(np, name, np.array([-1.0, 7]))[0]) for name in names}
    assert len(values) == len(names)
    with pytest.raises(NotImplementedError):
        reference.activate(np, "forgotten", np.ones(1))


def test_back_ends_modes_and_dtypes():
    assert list(capi.BACKENDS) == list(library.BACKENDS) == words("fbn_backend")
    assert list(capi.MODES) == words("fbn_mode")
    dtypes = [name.removeprefix("FBN_").lower() for name in members("fbn_dtype")]
    assert list(capi.DTYPES) == [name.replace("float", "f") for name in dtypes]
    assert sorted(support.DTYPES) == sorted(dtypes)
