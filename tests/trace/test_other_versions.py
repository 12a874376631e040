"""Under a TensorFlow or a Keras that we do not know, what we cannot follow runs stock, and says so."""

import functools
import gc
import pkgutil
import sys
import warnings

import pytest
import tensorflow as tf

from tests.models import L
from tests.support import assert_close, fusions
from tests.traced import X
from tf_fused_bn import _patches, _tensorflow, disable, enable
from tf_fused_bn._keras import IS_LEGACY, norms
from tf_fused_bn._trace import stock, switch

STOCK_CALL = list(norms.STOCK_CALLS)[IS_LEGACY]


@pytest.fixture(autouse=True)
def no_hooks():
    gc.collect()
    disable()
    stock._warn_once.cache_clear()
    yield
    disable()


def traced(**arguments):
    norm = L.BatchNormalization(**({"fused": False} if IS_LEGACY else {}))
    function = tf.function(lambda: tf.nn.relu(norm(X, training=True, **arguments)))
    return function.get_concrete_function()


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with enable():
                action()
    return [str(w.message) for w in caught if "tf_fused_bn" in str(w.message)]


@pytest.mark.stays_stock
@pytest.mark.parametrize("place", [*switch._PASS.replacements, *switch._EXITS.replacements])
def test_without_a_name_that_the_pass_needs_nothing_is_replaced(place, monkeypatch):
    others = [name for name in (*switch._PASS.replacements, STOCK_CALL) if name != place]
    before = list(map(pkgutil.resolve_name, others))
    part = switch._PASS if place in switch._PASS.replacements else switch._EXITS
    moved = {f"{name}_moved" if name == place else name: f for name, f in part.replacements.items()}
    monkeypatch.setattr(part, "replacements", moved)

    def action():
        assert list(map(pkgutil.resolve_name, others)) == before and not fusions(traced().graph)

    (warning,) = warnings_of(action)
    assert "leaves all batch norms stock" in warning and "_moved is missing" in warning
    monkeypatch.undo()
    assert part.is_available()


def test_without_a_name_that_one_part_needs_the_others_work(monkeypatch):
    monkeypatch.delattr(*_patches._find(_tensorflow.FUSED_BATCH_NORM))
    found = []
    (warning,) = warnings_of(lambda: found.extend(fusions(traced().graph)))
    assert "fused_batch_norm stock" in warning and found == ["relu"] * 2


@pytest.mark.stays_stock
def test_a_function_whose_arguments_were_renamed(monkeypatch):
    monkeypatch.setattr(*_patches._find(_tensorflow.TAPE_WATCH), lambda tape, value: None)
    (warning,) = warnings_of(traced)
    assert "has no argument 'tensor'" in warning


@pytest.mark.stays_stock(not IS_LEGACY)  # There the layer calls a function that we take over.
def test_a_keras_whose_module_has_moved(monkeypatch):
    module = STOCK_CALL.partition(":")[0]
    monkeypatch.setitem(sys.modules, module, None)
    (warning,) = warnings_of(lambda: L.BatchNormalization()(X))
    assert f"leaves BatchNormalization stock: {module}" in warning


@pytest.mark.stays_stock
@pytest.mark.parametrize("method", ["call", "__init__"])
def test_a_keras_whose_layer_takes_more(method, monkeypatch):
    owner = norms._stock_base(L.BatchNormalization())
    wanted, usual = traced()(), getattr(owner, method)

    def call(self, inputs, training=None, mask=None, gain=2):
        return gain * usual(self, inputs, training=training, mask=mask)

    def __init__(self, *args, gain=2, **kwargs):
        usual(self, *args, **kwargs)

    newer = call if method == "call" else __init__
    monkeypatch.setattr(owner, method, functools.update_wrapper(newer, usual, updated=()))
    del newer.__wrapped__

    def action():
        function = traced(**({"gain": 3} if method == "call" else {}))
        assert not fusions(function.graph)
        assert_close(function(), wanted * (3 if method == "call" else 1), 1e-6)

    (warning,) = warnings_of(action)
    assert "gives it the argument" in warning
