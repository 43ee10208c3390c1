"""Finds the objects that a loop has made and has not yet shown to the guard."""

import gc
import inspect
from typing import Any, TypeVar

from amp_guard.hooks import compat

Kind = TypeVar("Kind")
_TRAINER_PACKAGES = ("lightning", "pytorch_lightning", "transformers")


def live(kind: type[Kind]) -> list[Kind]:
    """Slow: it asks the garbage collector."""
    # Not isinstance: it would wake up lazy proxies by asking for their `__class__`.
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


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
