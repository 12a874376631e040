"""Shallow copies of layers: the same variables and settings, with some layers inside replaced."""

import contextlib
import copy
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused_bn._keras import IS_LEGACY, Layer

_ORIGINAL = "_original"
# Keras 3 wraps these methods for each instance.
_WRAPPED = ("build", "quantize")
_INPUT_SPECS = ("_saved_model_inputs_spec", "_saved_model_arg_spec")
_COMPILED_FUNCTIONS = ("train_function", "test_function", "predict_function", "train_tf_function")
_CHECKPOINT_STATE = (
    "_self_unconditional_checkpoint_dependencies",
    "_self_unconditional_dependency_names",
    "_self_unconditional_deferred_dependencies",
)


class SharesFrozenState:
    """A copy whose `trainable` is one setting with that of its original."""

    @property
    def _trainable(self) -> Any:
        return original_of(self)._trainable

    @_trainable.setter
    def _trainable(self, value: bool) -> None:
        original_of(self)._trainable = value


def share_frozen_state(new: SharesFrozenState, original: Layer) -> None:
    vars(new)[_ORIGINAL] = lambda: original  # A closure, which Keras neither tracks nor saves.


def original_of(copy: SharesFrozenState) -> Layer:
    return vars(copy)[_ORIGINAL]()


def _rebound(wrapper: Any, original: Layer, new: Layer) -> Any:
    """A wrapper of one of the original's methods, made anew for the copy."""

    def move(value: Any) -> Any:
        if isinstance(value, types.MethodType) and value.__self__ is original:
            return types.MethodType(getattr(type(new), value.__name__), new)
        return new if value is original else value

    if not isinstance(wrapper, types.FunctionType):
        return move(wrapper)
    cells = tuple(types.CellType(move(cell.cell_contents)) for cell in wrapper.__closure__ or ())
    moved = types.FunctionType(wrapper.__code__, wrapper.__globals__, wrapper.__name__, None, cells)
    vars(moved).update({name: move(value) for name, value in vars(wrapper).items()})
    return moved


def shell(layer: Layer, cls: type | None = None) -> Any:
    """A copy that no graph calls yet. It has no containers of its own until `adopt`."""
    new: Any = object.__new__(cls or layer.__class__)
    state = vars(new)
    state.update(vars(layer))
    state.update({name: _rebound(state[name], layer, new) for name in _WRAPPED if name in state})
    state.update({name: None for name in _COMPILED_FUNCTIONS if name in state})
    state.pop(_ORIGINAL, None)
    state["_trainable"] = layer.trainable
    suffix = "_value" if IS_LEGACY else ""
    state.update({f"_inbound_nodes{suffix}": [], f"_outbound_nodes{suffix}": []})
    state.update({name: copy.copy(state[name]) for name in _CHECKPOINT_STATE if name in state})
    return new


def adopt(new: Layer, original: Layer, replace: Callable[[Layer], Layer]) -> None:
    """Passes each layer among the copy's attributes through `replace`."""
    done: dict[int, Any] = {id(original): new}

    def convert(value: Any) -> Any:
        if id(value) not in done:
            done[id(value)] = value  # In case it holds itself.
            done[id(value)] = rebuilt(value)
        return done[id(value)]

    def rebuilt(value: Any) -> Any:
        if isinstance(value, Layer):
            return replace(value)
        if isinstance(value, types.MethodType) and value.__self__ is original:
            return types.MethodType(value.__func__, new)
        if not isinstance(value, (list, tuple, dict)):
            return value
        old = list(value.values() if isinstance(value, dict) else value)
        items = [convert(item) for item in old]
        if all(a is b for a, b in zip(old, items, strict=True)):
            return value
        if make_named_tuple := getattr(value, "_make", None):
            return make_named_tuple(items)
        kind = tuple if isinstance(value, tuple) else list
        plain = dict(zip(value, items, strict=True)) if isinstance(value, dict) else kind(items)
        is_tracked = isinstance(value, tf.__internal__.tracking.Trackable)
        return tf.__internal__.tracking.wrap(plain) if is_tracked else plain

    state = vars(new)
    for name, value in list(state.items()):
        if name not in _CHECKPOINT_STATE:
            state[name] = convert(value)
    if IS_LEGACY:
        state["_self_tracked_trackables"] = list(state["_self_tracked_trackables"])
    else:
        _give_own_tracker(new, original)


def _give_own_tracker(new: Layer, original: Layer) -> None:
    """Keras 3's tracker appends to the layer's lists of variables, layers and metrics."""
    state = vars(new)
    tracker = state["_tracker"] = copy.copy(original._tracker)
    tracker.config, tracker.stored_ids = {}, {}
    for kind, (matches, store) in original._tracker.config.items():
        name = f"_{kind}"
        own = list(store)  # Sequential's list of layers is not the tracker's.
        if vars(original).get(name) is store:
            own = state[name] = list(state[name])
        elif name in state:
            state[name] = copy.copy(state[name])
        tracker.config[kind] = matches, own
        tracker.stored_ids[kind] = set(map(id, own))


def set_build_shape(layer: Layer, pick: Callable[[Any], Any]) -> None:
    """Changes the input shape that a saved layer is built with when it is loaded."""
    state = vars(layer)
    state.update({name: None for name in _INPUT_SPECS if name in state})  # Its next call sets them.
    if state.get("_build_input_shape") is not None:
        state["_build_input_shape"] = pick(state["_build_input_shape"])
    if state.get("_build_shapes_dict"):
        state["_build_shapes_dict"] = {k: pick(v) for k, v in state["_build_shapes_dict"].items()}


def rename(layer: Layer, name: str) -> None:
    vars(layer)["_name" if IS_LEGACY else "name"] = name


def scope_of(model: Layer) -> Any:
    """That of the distribution strategy that the model was made under."""
    name = "_distribution_strategy" if IS_LEGACY else "_distribute_strategy"
    strategy = getattr(model, name, None)
    return strategy.scope() if strategy else contextlib.nullcontext()
