"""Replaces functions of TensorFlow and Keras, in parts that are each installed whole or not at all."""

import dataclasses
import functools
import inspect
import pkgutil
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import wrapt

from tf_fused_bn import _tensorflow

LOCK = threading.RLock()
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def _find(place: str) -> tuple[Any, str]:
    """The module or class that defines it, and its name there.

    In a class that only inherits it, ours would look to Keras like a method of the user's own.
    """
    module, _, path = place.partition(":")
    holder, _, name = path.rpartition(".")
    found = pkgutil.resolve_name(f"{module}:{holder}")
    return next((base for base in getattr(found, "__mro__", ()) if name in vars(base)), found), name


def _is_others(function: Any) -> bool:
    """Whether another library has put it there. functools.wraps copies names, but not globals."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return not inspect.isfunction(function) or module.partition(".")[0] not in (
        *("tensorflow", "keras", "tf_keras", "tf_fused_bn"),
    )


@dataclasses.dataclass(eq=False)
class Part:
    """Functions that work only together.

    Attributes:
        what: It runs stock if one of them is missing.
        replacements: By place, all in one package. Each takes the original, and then its arguments.
            The original must have those that it takes by name.
        stays_beneath: Whether ours is left where it is once another library has wrapped it.
    """

    what: str
    replacements: Mapping[str, Callable[..., Any]]
    stays_beneath: bool = False
    _is_wanted: bool = False
    _is_awaited: bool = False
    _has_warned: bool = False
    _installed: dict[str, Any] = dataclasses.field(default_factory=dict)

    def is_available(self) -> bool:
        """If not, it warns the first time."""
        reason = next(filter(None, map(self._why_not, self.replacements)), None)
        if reason and not self._has_warned:
            warnings.warn(
                f"tf_fused_bn leaves {self.what} stock: {reason}. Upgrade tf_fused_bn, or use a "
                "version of TensorFlow and Keras that it was tested with.",
                stacklevel=1,
            )
        self._has_warned = bool(reason)
        return not reason

    def switch(self, is_wanted: bool) -> None:
        """A package that has not been imported gets its part when it is."""
        with LOCK:
            self._is_wanted = is_wanted
            package = next(iter(self.replacements)).partition(":")[0].partition(".")[0]
            if not is_wanted:
                self._remove()
            elif package in sys.modules:
                if self.is_available():
                    for place in self.replacements:
                        self._install(place)
            elif not self._is_awaited:
                self._is_awaited = True
                wrapt.register_post_import_hook(lambda _: self.switch(self._is_wanted), package)

    def _why_not(self, place: str) -> str | None:
        try:
            has = inspect.signature(getattr(*_find(place))).parameters
        except (ImportError, AttributeError, TypeError):
            return f"{place.replace(':', '.')} is missing"
        if any(parameter.kind == parameter.VAR_KEYWORD for parameter in has.values()):
            return None
        for taken in inspect.signature(self.replacements[place]).parameters.values():
            if taken.kind not in (*_VARIADIC, taken.POSITIONAL_ONLY) and taken.name not in has:
                return f"{place.replace(':', '.')} has no argument {taken.name!r}"
        return None

    def _install(self, place: str) -> None:
        owner, name = _find(place)
        original, replacement = getattr(owner, name), self.replacements[place]
        if place in self._installed:
            if original is self._installed[place] or self.stays_beneath and _is_others(original):
                return

        @functools.wraps(original)
        def installed(*args: Any, **kwargs: Any) -> Any:
            # Others' patches may hold on to an earlier one of ours. Only the latest acts.
            if self._is_wanted and self._installed.get(place) is installed:
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        # tf_keras reads a layer's arguments from it, and does not look through wrappers.
        vars(installed)["__signature__"] = inspect.signature(original)
        self._installed[place] = _tensorflow.never_converted(installed)
        setattr(owner, name, installed)

    def _remove(self) -> None:
        for place, installed in list(self._installed.items()):
            owner, name = _find(place)
            # One that another library has wrapped since must stay, and now only passes calls on.
            original = installed.__wrapped__
            if getattr(owner, name, None) is installed:
                setattr(owner, name, original)
                del self._installed[place]
