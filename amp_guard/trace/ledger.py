"""The rules of blame: which birth each non-finite storage goes back to."""

import itertools
import math
import weakref
from collections.abc import Iterable

import torch

from amp_guard.trace import internals
from amp_guard.trace.events import Birth, Event, Kind, Mark, Operand
from amp_guard.trace.internals import StorageKey
from amp_guard.trace.ops import Role
from amp_guard.vocabulary.stats import TensorStats

_LONGEST_PATH = 500
_LONGEST_LITERAL = 16
_BLAME_ORDER = {Kind.DELIBERATE: 3, Kind.REMOTE: 2, Kind.UNINITIALISED: 0}


class Ledger:
    def __init__(self) -> None:
        self.marks: dict[StorageKey | None, Mark] = {}
        self._order = itertools.count()
        self.sent: Mark | None = None
        """The earliest bad value that this rank gave to a collective."""

    def mark_of(self, tensor: torch.Tensor) -> Mark | None:
        """Ask only about a non-finite tensor: a mark may be on another part of its storage."""
        return self.marks.get(internals.storage_key(tensor))

    def alive(self) -> list[torch.Tensor]:
        """Tensors that came out of an op non-finite, and that something still holds."""
        references = (mark.alive for mark in self.marks.values() if mark.alive)
        return [tensor for tensor in map(internals.revive, references) if tensor is not None]

    def prune(self) -> None:
        """Forget dead storages, and let go of the values that were kept as evidence."""
        self.sent = None
        self.marks = {key: mark for key, mark in self.marks.items() if key and key() is not None}
        for mark in self.marks.values():
            mark.birth.event.release()

    def record(self, event: Event) -> Mark | None:
        """Mark the event's outputs, and return the mark of the first that is non-finite."""
        if event.info.role is Role.ALLOCATES:
            self._mark_unscanned(event, self._born(Kind.UNINITIALISED, event))
            return None
        if event.info.role is Role.COMMUNICATES:
            self._communicate(event)
            return None
        carried = [(item, self._carried(item, event)) for item in event.inputs if item.bad]
        first = None
        for output in event.outputs:
            if not output.bad:
                if not output.partial:
                    self.marks.pop(output.key, None)
                continue
            mark = self._trace_back(event, output, carried)
            if mark is None or output.key is None:
                continue
            mark.alive = output.alive
            earlier = self.marks.get(output.key) if output.partial else None
            self.marks[output.key] = min(mark, earlier or mark, key=lambda m: _standing(m.birth))
            first = first or mark
        return first

    def _trace_back(
        self, event: Event, output: Operand, carried: list[tuple[Operand, Mark]]
    ) -> Mark | None:
        stats = output.stats
        assert stats is not None
        has_nan = stats.num_nan > 0
        if event.info.role is Role.LIFTS:
            # A short literal is a constant. An array with NaN in it is data, and stays outside.
            storage = output.key and output.key()
            literal = storage and storage.resizable()
            if not literal or (has_nan and stats.numel > _LONGEST_LITERAL):
                return None
            return self._born(Kind.DELIBERATE, event, has_nan)
        if not carried:
            handed = any(math.isnan(c) or not has_nan for c in event.constants)
            return self._born(Kind.DELIBERATE if handed else Kind.MADE, event, has_nan)

        # In training, running statistics are only written: any other bad input is the likelier.
        carried = [c for c in carried if not str(c[0].argument).startswith("running_")] or carried
        _, best = min(carried, key=lambda pair: _claim(pair[0], pair[1], has_nan))
        fresh = best.origin is event.origin
        if fresh and event.info.moves and not event.origin.site.modules:
            # Collating a batch or sending it to a device does not spread it yet.
            return None
        if best.birth.kind is Kind.DELIBERATE and _adds_to(stats, event, [c for c, _ in carried]):
            mark = self._born(Kind.MADE, event, has_nan)
            mark.birth.mask = best.birth
            return mark
        if fresh:
            return Mark(best.birth, event.origin, has_nan)
        parent = best if best.length < _LONGEST_PATH else best.parent
        return Mark(best.birth, event.origin, has_nan, parent, min(best.length + 1, _LONGEST_PATH))

    def _carried(self, operand: Operand, event: Event) -> Mark:
        mark = self.marks.get(operand.key)
        if mark is None:
            masks = event.info.takes_masks and is_mask(operand.stats)
            mark = self._born(Kind.DELIBERATE if masks else Kind.OUTSIDE, event)
            mark.birth.source = operand
            # It was there before any op of this step ran.
            mark.birth.order = -1
        return mark

    def _born(self, kind: Kind, event: Event, has_nan: bool = True) -> Mark:
        return Mark(Birth(kind, next(self._order), event), event.origin, has_nan)

    def _communicate(self, event: Event) -> None:
        """Buffers in flight are not scanned: what comes back bad is ours if we sent any."""
        sent = [self.marks.get(operand.key) for operand in event.inputs]
        ours = [m for m in (*sent, self.sent) if m and m.birth.kind in (Kind.MADE, Kind.OUTSIDE)]
        self.sent = earliest(ours)
        self._mark_unscanned(event, self.sent or self._born(Kind.REMOTE, event))

    def _mark_unscanned(self, event: Event, mark: Mark) -> None:
        for output in event.outputs:
            if output.key is not None:
                self.marks[output.key] = mark


def earliest(marks: Iterable[Mark | None]) -> Mark | None:
    """The one to blame: the earliest birth that is not deliberate."""
    known = (mark for mark in marks if mark is not None)
    return min(known, key=lambda mark: (_standing(mark.birth), mark.birth.order), default=None)


def _standing(birth: Birth) -> int:
    return _BLAME_ORDER.get(birth.kind, 0)


def _claim(operand: Operand, mark: Mark, made_nan: bool) -> tuple[int, bool, int, int]:
    """Which input explains an output; the smallest wins."""
    stats = operand.stats
    assert stats is not None
    # A mask is often born by accident, as log(0) or as finfo.min cast down. It is still a mask.
    only_low = not (stats.num_nan or stats.num_pos_inf)
    likeness = 2 if is_mask(stats) else int(only_low and mark.birth.kind is Kind.OUTSIDE)
    return _standing(mark.birth), made_nan and not stats.num_nan, likeness, mark.birth.order


def is_mask(stats: TensorStats | None) -> bool:
    """Zeros and -inf, and nothing else."""
    return stats is not None and 0 < stats.num_zero == stats.numel - stats.num_neg_inf


def _adds_to(output: TensorStats, event: Event, inputs: list[Operand]) -> bool:
    """Whether an op that was given only deliberate values made a bad one of its own."""
    given = [operand.stats for operand in inputs if operand.stats is not None]
    if any(stats.num_nan for stats in given) or any(map(math.isnan, event.constants)):
        return False
    if output.num_nan:
        return True
    # One sign went in and both came out: a masked score has overflowed.
    had_high = math.inf in event.constants or any(stats.num_pos_inf for stats in given)
    had_low = -math.inf in event.constants or any(stats.num_neg_inf for stats in given)
    return bool(output.num_pos_inf and output.num_neg_inf) and not (had_high and had_low)


def weakly(tensor: torch.Tensor) -> weakref.ref[torch.Tensor] | None:
    # A weak reference to a parameter would make `Module.to` refuse to swap it.
    whole = internals.base(tensor)
    return None if isinstance(whole, torch.nn.Parameter) else weakref.ref(whole)
