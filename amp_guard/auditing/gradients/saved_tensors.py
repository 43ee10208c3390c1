"""Finds a tensor that was written between the op that saved it and that op's backward."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from amp_guard import measure
from amp_guard.auditing.by_op.shadows import is_plain
from amp_guard.diagnose.names import NameIndex
from amp_guard.hooks import call_sites, compat
from amp_guard.hooks.call_sites import Site
from amp_guard.trace.events import STANDS_FOR


class Saved(NamedTuple):
    number: int
    """Its place among all that the replay saves."""
    site: Site
    name: str | None


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """It keeps a checksum of each, which costs no memory. Only those in `copied` are copied."""

    def __init__(self, names: NameIndex, copied: Container[int] = ()) -> None:
        super().__init__(self._pack, self._unpack)
        self._names, self._copied, self._count = names, copied, 0
        self._changes: list[tuple[Saved, Tensor]] = []

    def _pack(self, tensor: Tensor) -> tuple[Tensor, Saved, Tensor | None]:
        self._count += 1
        home = getattr(compat.base(tensor), STANDS_FOR, tensor)
        saved = Saved(self._count, call_sites.here(), self._names.storage(compat.storage_key(home)))
        with measure.hidden():
            values = tensor.detach().clone() if self._count in self._copied else tensor.detach()
            return values, saved, _checksum(values)

    def _unpack(self, packed: tuple[Tensor, Saved, Tensor | None]) -> Tensor:
        values, saved, before = packed
        with measure.hidden():
            if before is not None and (now := _checksum(values)) is not None:
                self._changes.append((saved, (now - before).nan_to_num(0, 0, 0) != 0))
        return values

    def overwritten(self) -> list[list[Saved]]:
        """Return those whose values had changed, in a group for each line that saved them."""
        by_line: dict[object, list[Saved]] = {}
        with measure.hidden():
            for saved, has_changed in self._changes:
                if has_changed:
                    by_line.setdefault(call_sites.user_frame(saved.site), []).append(saved)
        return list(by_line.values())


def _checksum(values: Tensor) -> Tensor | None:
    is_float8 = values.is_floating_point() and values.itemsize == 1
    if not is_plain(values) or values.is_complex() or is_float8:
        return None
    return values.sum(dtype=torch.float32)
