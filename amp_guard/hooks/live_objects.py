"""Finds the objects that a loop has made and has not yet shown to the guard."""

import gc
import inspect
import sys
from itertools import repeat
from operator import is_
from types import FrameType
from typing import Any, TypeVar

from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import is_users_class, is_users_namespace

Kind = TypeVar("Kind")
_TRAINER_PACKAGES = ("lightning", "pytorch_lightning", "transformers")
NOT_FOLLOWED: tuple[type, ...] = (FrameType,)
_MOST_ITEMS = 20_000
"""A larger container holds a data set's rows, which are often what `gc.freeze()` is called for."""


def live(kind: type[Kind]) -> list[Kind]:
    """Slow: it asks the garbage collector."""
    objects = gc.get_objects()
    # Not isinstance: it would wake up lazy proxies by asking for their `__class__`.
    found = [each for each in objects if issubclass(type(each), kind)]
    if any(map(is_, objects, repeat(sys.modules))):
        return found
    # After `gc.freeze()`, the collector lists only the objects that are newer than that call.
    del objects  # It holds frames' snapshots, which `locals_of` would then not clear.
    found += (each for each in _held_by_the_loop(sys._getframe(1)) if issubclass(type(each), kind))
    return list({id(each): each for each in found}.values())


def _held_by_the_loop(frame: FrameType | None) -> list[Any]:
    """Return what the running code and the user's modules refer to, however indirectly."""
    waiting: list[Any] = []
    is_past_user = False
    while frame is not None:
        # A trainer that the user has called holds the loop. A launcher that calls them does not.
        is_own = is_users_namespace(frame.f_globals)
        if is_own or not is_past_user:
            waiting += frame.f_globals, compat.locals_of(frame)
        frame, is_past_user = frame.f_back, is_past_user or is_own
    found: dict[int, Any] = {}
    while waiting:
        if id(each := waiting.pop()) not in found:
            found[id(each)] = each
            waiting += filter(gc.is_tracked, _referents(each))
    return list(found.values())


def _referents(value: Any) -> list[Any]:
    """Leave out the libraries' globals and classes, which lead to every object in the process."""
    kind = type(value)
    if kind is dict and "__spec__" in value:
        variables = list(value.items()) if is_users_namespace(value) else []
        return [each for name, each in variables if not str(name).startswith("__")]
    if issubclass(kind, NOT_FOLLOWED) or (issubclass(kind, type) and not is_users_class(value)):
        return []
    referents = gc.get_referents(value)
    return referents if len(referents) <= _MOST_ITEMS else []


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
