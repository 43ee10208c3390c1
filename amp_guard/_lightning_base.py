"""A Callback base class that both `lightning.pytorch` and `pytorch_lightning` accept."""

import contextlib
import importlib
from typing import TYPE_CHECKING


def _bases() -> tuple[type, ...]:
    bases: dict[type, None] = {}
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            bases[importlib.import_module(package).Callback] = None
    if not bases:
        raise ImportError(
            "amp_guard's callbacks need Lightning: install the `lightning` extra. "
            "Without it, use `with amp_guard.check():`."
        )
    return tuple(bases)


if TYPE_CHECKING:

    class Callback: ...

else:

    class Callback(*_bases()):
        """Passed bare, outside a list, a callback must be of its Trainer's own class."""
