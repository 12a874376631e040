"""The C header's enums are the one source. Every other list of them must be whole and in order."""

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


@pytest.mark.parametrize("struct", [library.Traits, library.Needs])
def test_each_struct_in_python_is_the_headers(struct):
    declared = capi.ffi.typeof(f"fbn_private_{struct.__name__.lower()}").fields
    assert [(name, field.type.cname) for name, field in declared] == [
        (name, "_Bool") for name, _ in struct._fields_
    ]


def test_backward_needs_takes_the_headers_arguments():
    for training, adds, after, pools in itertools.product((False, True), repeat=4):
        problem = capi.new(
            "problem",
            activation=1,
            training=training,
            has_side_input=adds,
            add_after_activation=after,
        )
        attributes = dict(
            backend="auto",
            activation="relu",
            is_training=training,
            add_after_activation=after,
            pool_window=2 * pools,
        )
        needs = library.backward_needs(attributes, adds)
        wanted = capi.backward_needs(problem, pools)
        assert all(getattr(needs, name) == getattr(wanted, name) for name, _ in needs._fields_)
        assert needs.mask == (training and adds and not after)
        assert needs.y_suffices == (not training and not pools and not (adds and after))


def test_op_names():
    source = (support.ROOT / "cc/tf/op_defs.cc").read_text()
    defined = re.findall(r'(?:REGISTER_OP|OpDefBuilderWrapper)\("(\w+)"', source)
    assert set(defined) == {*op_names.BATCH_NORMS, *op_names.CONVERSIONS}


def test_steps_name_only_known_operands():
    known = re.findall(r'{k\w+, "(\w+)"', (support.ROOT / "cc/adapters/operands.h").read_text())
    named = {name for step in library.STEPS.values() for names in step for name in names}
    assert {"y", "dgate"} <= named <= set(known)
