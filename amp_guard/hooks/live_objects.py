"""Finds the objects that a loop has made and has not yet shown to the guard."""

import gc
import inspect
import sys
from itertools import repeat
from operator import is_
from types import FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import is_users_module, is_users_namespace

Kind = TypeVar("Kind")
_TRAINER_PACKAGES = ("lightning", "pytorch_lightning", "transformers")
_MOST_ITEMS = 20_000
"""A larger container holds a data set's rows, which are often what `gc.freeze()` is called for."""


def live(kind: type[Kind]) -> list[Kind]:
    """Slow: it asks the garbage collector."""
    objects = gc.get_objects()
    # After `gc.freeze()`, the collector lists only the objects that are newer than that call.
    is_frozen = not any(map(is_, objects, repeat(sys.modules)))
    if is_frozen:
        objects += _held_by_the_loop(sys._getframe(1))
    # Not isinstance: it would wake up lazy proxies by asking for their `__class__`.
    return list({id(each): each for each in objects if issubclass(type(each), kind)}.values())


def _held_by_the_loop(frame: FrameType | None) -> list[Any]:
    """Return what the running code and the user's modules refer to, however indirectly."""
    found: dict[int, Any] = {}
    waiting: list[Any] = []
    is_past_user = False
    while frame is not None:
        # A trainer that the user has called holds the loop. A launcher that calls them does not.
        is_own = is_users_namespace(frame.f_globals)
        if is_own or not is_past_user:
            waiting += _variables(compat.locals_of(frame))
        if is_own:
            waiting += _variables(frame.f_globals)
        frame, is_past_user = frame.f_back, is_past_user or is_own
    while waiting:
        if gc.is_tracked(each := waiting.pop()) and id(each) not in found:
            found[id(each)] = each
            waiting += _referents(each)
    return list(found.values())


def _referents(value: Any) -> list[Any]:
    """Leave out the libraries' modules and classes, which lead to every object in the process."""
    kind = type(value)
    if issubclass(kind, ModuleType | FrameType):
        # A module of another class may be a lazy one, which a look would import.
        return _variables(vars(value)) if kind is ModuleType and is_users_module(value) else []
    if issubclass(kind, type):
        home = sys.modules.get(str(vars(value).get("__module__")))
        return [home, *value.__bases__, *_variables(vars(value))] if is_users_module(home) else []
    if kind is FunctionType:
        return [sys.modules.get(str(value.__module__)), value.__closure__, value.__defaults__]
    referents = gc.get_referents(value)
    return referents if len(referents) <= _MOST_ITEMS else []


def _variables(namespace: Any) -> list[Any]:
    return [value for name, value in list(namespace.items()) if not str(name).startswith("__")]


def running_trainers() -> list[Any]:
    """Return Lightning's and Hugging Face's trainers on the stack, the innermost first."""
    found, frame = {}, inspect.currentframe()
    while frame is not None:
        owner = compat.first_local(frame) if frame.f_code.co_varnames[:1] == ("self",) else None
        bases = (kind for kind in type(owner).__mro__ if kind.__name__ == "Trainer")
        if any(kind.__module__.startswith(_TRAINER_PACKAGES) for kind in bases):
            found[id(owner)] = owner
        frame = frame.f_back
    return list(found.values())
