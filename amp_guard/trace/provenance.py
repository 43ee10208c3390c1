"""The rules of blame: which birth each non-finite storage goes back to."""

import itertools
import math
import weakref
from collections.abc import Iterable

import torch

from amp_guard.hooks import compat
from amp_guard.hooks.compat import StorageKey
from amp_guard.trace.events import Birth, BirthKind, Operand, OpEvent, Taint
from amp_guard.trace.ops import Role
from amp_guard.vocabulary.stats import TensorStats

_LONGEST_PATH = 500
_LONGEST_LITERAL = 16
_BLAME_ORDER = {BirthKind.DELIBERATE: 3, BirthKind.REMOTE: 2, BirthKind.UNINITIALISED: 0}


class Provenance:
    def __init__(self) -> None:
        self.taints: dict[StorageKey | None, Taint] = {}
        self._order = itertools.count()
        self.sent: Taint | None = None
        """The earliest bad value that this rank gave to a collective."""

    def taint_of(self, tensor: torch.Tensor) -> Taint | None:
        """Ask only about a non-finite tensor: a taint may be on another part of its storage."""
        return self.taints.get(compat.storage_key(tensor))

    def alive(self) -> list[torch.Tensor]:
        """Tensors that came out of an op non-finite, and that something still holds."""
        references = (taint.alive for taint in self.taints.values() if taint.alive)
        return [tensor for tensor in map(compat.revive, references) if tensor is not None]

    def prune(self) -> None:
        """Forget dead storages, and let go of the values that were kept as evidence."""
        self.sent = None
        self.taints = {
            key: taint for key, taint in self.taints.items() if key and key() is not None
        }
        for taint in self.taints.values():
            taint.birth.event.release()

    def record(self, event: OpEvent) -> Taint | None:
        """Taint the event's outputs, and return the taint of the first that is non-finite."""
        if event.info.role is Role.ALLOCATES:
            self._taint_unscanned(event, self._born(BirthKind.UNINITIALISED, event))
            return None
        if event.info.role is Role.COMMUNICATES:
            self._communicate(event)
            return None
        carried = [(item, self._carried(item, event)) for item in event.inputs if item.bad]
        first = None
        for output in event.outputs:
            if not output.bad:
                if not output.partial:
                    self.taints.pop(output.key, None)
                continue
            taint = self._trace_back(event, output, carried)
            if taint is None or output.key is None:
                continue
            taint.alive = output.alive
            earlier = self.taints.get(output.key) if output.partial else None
            if earlier is not None and earlier.birth.kind is BirthKind.UNINITIALISED:
                earlier = None if taint.birth.kind is BirthKind.REMOTE else earlier
            self.taints[output.key] = min(taint, earlier or taint, key=lambda m: _standing(m.birth))
            first = first or taint
        return first

    def _trace_back(
        self, event: OpEvent, output: Operand, carried: list[tuple[Operand, Taint]]
    ) -> Taint | None:
        stats = output.stats
        assert stats is not None
        has_nan = stats.num_nan > 0
        if event.info.role is Role.LIFTS:
            # A short literal is a constant. An array with NaN in it is data, and stays outside.
            storage = output.key and output.key()
            literal = storage and storage.resizable()
            if not literal or (has_nan and stats.numel > _LONGEST_LITERAL):
                return None
            return self._born(BirthKind.DELIBERATE, event, has_nan)
        if not carried:
            handed = any(math.isnan(c) or not has_nan for c in event.constants)
            return self._born(BirthKind.DELIBERATE if handed else BirthKind.MADE, event, has_nan)

        # In training, running statistics are only written: any other bad input is the likelier.
        carried = [c for c in carried if not str(c[0].argument).startswith("running_")] or carried
        _, best = min(carried, key=lambda pair: _claim(pair[0], pair[1], has_nan))
        fresh = best.origin is event.origin
        if fresh and event.info.moves and not event.origin.site.modules:
            # Collating a batch or sending it to a device does not spread it yet.
            return None
        if best.birth.kind is BirthKind.DELIBERATE and _adds_to(
            stats, event, [c for c, _ in carried]
        ):
            taint = self._born(BirthKind.MADE, event, has_nan)
            taint.birth.mask = best.birth
            return taint
        if fresh:
            return Taint(best.birth, event.origin, has_nan)
        parent = best if best.length < _LONGEST_PATH else best.parent
        return Taint(best.birth, event.origin, has_nan, parent, min(best.length + 1, _LONGEST_PATH))

    def _carried(self, operand: Operand, event: OpEvent) -> Taint:
        taint = self.taints.get(operand.key)
        if taint is None:
            masks = event.info.takes_masks and is_mask(operand.stats)
            taint = self._born(BirthKind.DELIBERATE if masks else BirthKind.OUTSIDE, event)
            taint.birth.source = operand
            # It was there before any op of this step ran.
            taint.birth.order = -1
        return taint

    def _born(self, kind: BirthKind, event: OpEvent, has_nan: bool = True) -> Taint:
        return Taint(Birth(kind, next(self._order), event), event.origin, has_nan)

    def _communicate(self, event: OpEvent) -> None:
        """Buffers in flight are not scanned: what comes back bad is ours if we sent any."""
        sent = [self.taints.get(operand.key) for operand in event.inputs]
        ours = [
            m
            for m in (*sent, self.sent)
            if m and m.birth.kind in (BirthKind.MADE, BirthKind.OUTSIDE)
        ]
        self.sent = earliest(ours)
        self._taint_unscanned(event, self.sent or self._born(BirthKind.REMOTE, event))

    def _taint_unscanned(self, event: OpEvent, taint: Taint) -> None:
        for output in event.outputs:
            if output.key is not None:
                self.taints[output.key] = taint


def earliest(taints: Iterable[Taint | None]) -> Taint | None:
    """The one to blame: the earliest birth that is not deliberate."""
    known = (taint for taint in taints if taint is not None)
    return min(known, key=lambda taint: (_standing(taint.birth), taint.birth.order), default=None)


def _standing(birth: Birth) -> int:
    if birth.kind is BirthKind.OUTSIDE and birth.event.origin.phase == "backward":
        return 1  # It may be this rank's own forward fault, come back from a later pipeline stage.
    return _BLAME_ORDER.get(birth.kind, 0)


def _claim(operand: Operand, taint: Taint, made_nan: bool) -> tuple[int, bool, int, int]:
    """Which input explains an output; the smallest wins."""
    stats = operand.stats
    assert stats is not None
    # A mask is often born by accident, as log(0) or as finfo.min cast down. It is still a mask.
    only_low = not (stats.num_nan or stats.num_pos_inf)
    likeness = 2 if is_mask(stats) else int(only_low and taint.birth.kind is BirthKind.OUTSIDE)
    return _standing(taint.birth), made_nan and not stats.num_nan, likeness, taint.birth.order


def is_mask(stats: TensorStats | None) -> bool:
    """Zeros and -inf, and nothing else."""
    return stats is not None and 0 < stats.num_zero == stats.numel - stats.num_neg_inf


def _adds_to(output: TensorStats, event: OpEvent, inputs: list[Operand]) -> bool:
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
    whole = compat.base(tensor)
    return None if isinstance(whole, torch.nn.Parameter) else compat.TensorRef(whole)
