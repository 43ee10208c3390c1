"""Paddle's tools are switched on and off in any order; torch's modes must nest."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

_open: list["Switch"] = []
"""Those that are on, outermost first."""


class Switch:
    """Holds one `with` block open between two calls."""

    @property
    def is_on(self) -> bool:
        return self in _open

    def on(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self.off()
        self.make, self.block = make, make()
        self.block.__enter__()
        _open.append(self)

    def off(self) -> None:
        """End the block. Those that were opened inside it end first, and are then made anew."""
        ended = []
        try:
            while self.is_on:
                ended.append(_open.pop())
                ended[-1].block.__exit__(None, None, None)
        finally:
            for inner in reversed(ended):
                if inner is not self:
                    inner.on(inner.make)
