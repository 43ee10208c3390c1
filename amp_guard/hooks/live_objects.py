"""Finds the objects that a loop has made and has not yet shown to the guard."""

import gc
from typing import TypeVar

Kind = TypeVar("Kind")


def live(kind: type[Kind]) -> list[Kind]:
    """Slow: it asks the garbage collector."""
    # Not isinstance: it would wake up lazy proxies by asking for their `__class__`.
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]
