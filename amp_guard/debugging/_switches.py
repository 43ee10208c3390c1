"""Paddle's tools are switched on and off in any order; torch's modes must nest."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

Block = AbstractContextManager[Any]


class _Open(NamedTuple):
    switch: "Switch"
    make: Callable[[], Block]
    block: Block


_open: list[_Open] = []


class Switch:
    """Holds one `with` block open between two calls."""

    @property
    def is_on(self) -> bool:
        return any(each.switch is self for each in _open)

    def on(self, make: Callable[[], Block]) -> None:
        self.off()
        block = make()
        block.__enter__()
        _open.append(_Open(self, make, block))

    def off(self) -> None:
        lifted = []
        try:
            while self.is_on:
                top = _open.pop()
                if top.switch is not self:
                    lifted.append(top)
                top.block.__exit__(None, None, None)
        finally:
            for each in reversed(lifted):
                each.switch.on(each.make)
