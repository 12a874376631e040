"""The C header's enums are the one source. Every other list of them must be whole and in order."""

import ctypes
import itertools
import re

import numpy as np
import pytest
import tensorflow as tf

from benchbn import capi, reference
from tests import support
from tf_fused_bn._ops import activations, library
from tf_fused_bn._ops import names as op_names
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


STRUCTS = {
    "fbn_problem": [capi.Problem],
    "fbn_blend": [capi.Blend],
    "fbn_forward_args": [capi.ForwardArgs],
    "fbn_backward_args": [capi.BackwardArgs],
    "fbn_execution": [capi.Execution],
    "fbn_private_pooling": [capi.Pooling],
    "fbn_private_neighbours": [capi.Neighbours],
    "fbn_private_buffers": [capi.Buffers],
    "fbn_private_traits": [capi.Traits, library.Traits],
    "fbn_private_needs": [capi.Needs, library.Needs],
}
C_TYPES = {
    "bool": ctypes.c_bool,
    "double": ctypes.c_double,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "fbn_blend": capi.Blend,
    "fbn_private_pooling": capi.Pooling,
}
BOTH_HEADERS = re.sub(
    r"/\*.*?\*/|//[^\n]*",
    "",
    HEADER + (support.ROOT / "cc/include/private.h").read_text(),
    flags=re.DOTALL,
)


@pytest.mark.parametrize("name", STRUCTS)
def test_each_struct_in_python_is_the_headers(name):
    body = re.search(rf"struct {name} {{(.*?)}}", BOTH_HEADERS, re.DOTALL)[1]
    declared = [
        (member, ctypes.c_void_p if "*" in kind else C_TYPES[kind])
        for kind, member in re.findall(r"\s*([^;]+?) (\w+);", body)
    ]
    for struct in STRUCTS[name]:
        bases = reversed(struct.__mro__)
        assert [field for base in bases for field in vars(base).get("_fields_", ())] == declared


def test_backward_needs_takes_the_headers_arguments():
    declared = re.search(r"fbn_private_backward_needs\((.*?)\)", BOTH_HEADERS, re.DOTALL)[1]
    flags = ["training", "has_side_input", "add_after_activation", "pools"]
    assert re.findall(r"(\w+)(?:,|$)", declared) == ["backend", "activation", *flags]
    for training, adds, after, pools in itertools.product((False, True), repeat=4):
        problem = capi.Problem(
            activation=1, training=training, has_side_input=adds, add_after_activation=after
        )
        attributes = dict(
            backend="auto",
            activation="relu",
            is_training=training,
            add_after_activation=after,
            pool_window=2 * pools,
        )
        needs = library.backward_needs(attributes, adds)
        assert bytes(needs) == bytes(capi.backward_needs(problem, pools))
        assert needs.mask == (training and adds and not after)
        assert needs.y_suffices == (not training and not pools and not (adds and after))


def test_op_names():
    defined = re.findall(r'REGISTER_OP\("(\w+)"', (support.ROOT / "cc/tf/op_defs.cc").read_text())
    assert set(defined) == {*op_names.BATCH_NORMS, op_names.TO_INV_VARIANCE, op_names.TO_VARIANCE}
