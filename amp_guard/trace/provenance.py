"""The rules of blame: which birth each non-finite storage goes back to."""

import itertools
import math
from collections.abc import Container, Iterable

import torch

from amp_guard.hooks import compat
from amp_guard.hooks.compat import StorageKey
from amp_guard.trace.events import Birth, BirthKind, Operand, OpEvent, Origin, Taint
from amp_guard.trace.exports import ExportLines
from amp_guard.trace.ops import Role
from amp_guard.vocabulary.stats import TensorStats

_Key = StorageKey | None
_Carried = list[tuple[Operand, Taint]]
"""An op's non-finite inputs, each with its taint."""
_LONGEST_PATH, _MOST_EXPORTS = 500, 8
_BLAME_ORDER = {BirthKind.DELIBERATE: 3, BirthKind.REMOTE: 2, BirthKind.UNINITIALISED: 0}


class Provenance:
    """Owns the taints of the storages. It must be given the events in the order they ran in."""

    def __init__(self) -> None:
        self.taints: dict[_Key, Taint] = {}
        self.suspects: dict[_Key, Taint] = {}
        """What a custom kernel may have written. It explains a bad value that has no taint."""
        self.packed: set[_Key] = set()
        self.unchanged: Container[_Key] | None = None
        """In a replay, the outside storages that are known to be as the step found them."""
        self.made: Container[_Key] = ()
        """In a replay, the storages that its own ops have made."""
        self.sent: Taint | None = None
        """The earliest bad value that this rank gave to a collective."""
        self._order = itertools.count()
        self.functions: list[Taint] = []
        """For each running custom autograd function, the taint of whatever it writes unseen."""
        self._copies: dict[_Key, tuple[tuple[_Key, ...], Origin | None]] = {}
        """The `storages` and `lifted_by` of outside values that have only been moved so far."""
        self.exports: list[Taint] = []
        """The last bad values that went to Python or NumPy."""
        self.export_lines = ExportLines()

    def taint_of(self, tensor: torch.Tensor) -> Taint | None:
        """Ask only about a non-finite tensor: a taint may be on another part of its storage."""
        return self.taint_at(compat.storage_key(tensor))

    def alive(self) -> list[torch.Tensor]:
        """Tensors that came out of an op non-finite, and that something still holds."""
        references = (taint.alive for taint in self.taints.values() if taint.alive)
        return [tensor for tensor in map(compat.revive, references) if tensor is not None]

    def prune(self) -> None:
        """Forget dead storages, and let go of the values that were kept as evidence."""
        self.sent, self.suspects, self._copies = None, {}, {}
        self.taints = {key: taint for key, taint in self.taints.items() if _lives(key)}
        self.packed = set(filter(_lives, self.packed))
        # A number that one step hands to Python is often used by the next.
        self.exports = [taint for taint in self.exports if not taint.birth.event.is_old]
        for taint in (*self.taints.values(), *self.exports):
            taint.birth.event.release()

    def enter_function(self, event: OpEvent) -> None:
        """A custom autograd function begins. It is the op behind all that its kernels write."""
        blamed = [
            (operand, taint)
            for operand, taint in self._bad_inputs(event)
            if taint.birth.kind is not BirthKind.DELIBERATE and not is_mask(operand.stats)
        ]
        if blamed:
            taint = _passed_on(self._likeliest(blamed, event, True), event, True)
        else:
            taint = self._born(BirthKind.MADE, event)
        self.functions.append(taint)
        self.suspect(operand.key for operand in event.inputs if not operand.bad)

    def exit_function(self, event: OpEvent) -> Taint | None:
        """Returns its taint if its first result is bad, and no torch op inside it explains that."""
        taint, first = self.functions[-1], event.outputs[0] if event.outputs else None
        self.suspect(output.key for output in event.outputs)
        self.functions.pop()
        taint.has_nan = all(output.has_nan for output in event.outputs if output.bad)
        if first is None or not first.bad or first.key in self.taints:
            return None
        taint.has_nan, taint.alive = first.has_nan, first.alive
        self.taints[first.key] = taint
        return taint

    def suspect(self, keys: Iterable[_Key]) -> None:
        if self.functions:
            self.suspects.update(dict.fromkeys(filter(None, keys), self.functions[-1]))

    def send(self, event: OpEvent) -> None:
        """Its inputs go to other ranks. An infinity that is only negative is taken for a mask."""
        taints = (
            taint
            for operand, taint in self._bad_inputs(event)
            if operand.stats and (operand.stats.num_nan or operand.stats.num_pos_inf)
        )
        self.sent = _earliest_accident([self.sent, *taints])

    def export(self, event: OpEvent) -> None:
        """Its input has gone to Python or NumPy, where no op is traced."""
        operand = event.inputs[0]
        if operand.bad and (taint := self.taint_at(operand.key)) and taint.birth.is_accident:
            passed = _passed_on(taint, event, operand.has_nan)
            self.exports = [*self.exports[1 - _MOST_EXPORTS :], passed]
            self.export_lines.note(event.origin.site)

    def _export_behind(self, has_nan: bool) -> Taint | None:
        """Return the last export that may have come back. Python makes no infinity of a NaN."""
        fitting = (taint for taint in reversed(self.exports) if has_nan or not taint.has_nan)
        return next((t for t in fitting if self.export_lines.is_new(t.origin.site)), None)

    def record(self, event: OpEvent) -> Taint | None:
        """Taint the event's outputs, and return the taint of the first that is non-finite."""
        if event.info.role is Role.ALLOCATES and not self.functions:
            self._taint_unscanned(event, self._born(BirthKind.UNINITIALISED, event))
            return None
        if event.info.role is Role.COMMUNICATES:
            # Buffers in flight are not scanned: what comes back bad is ours if we sent any.
            sent = (self.taints.get(operand.key) for operand in event.inputs)
            self.sent = _earliest_accident([*sent, self.sent])
            self._taint_unscanned(event, self.sent or self._born(BirthKind.REMOTE, event))
            return None
        carried, first = self._bad_inputs(event), None
        self.suspect(output.key for output in event.outputs)
        if event.info.moves and any(operand.key in self.packed for operand in event.inputs):
            self.packed.update(output.key for output in event.outputs)
        for number, output in enumerate(event.outputs):
            if not output.bad or output.key in self.packed:
                if not output.partial:
                    self.taints.pop(output.key, None)
                continue
            taint = self._trace_back(event, output, carried)
            if taint is None or output.key is None:
                continue
            if event.info.is_custom and number and not event.outputs[0].bad:
                # An auxiliary result, such as the log-sum-exp of a padded row.
                self.suspects[output.key] = taint
                self.taints.pop(output.key, None)
                continue
            taint.alive = output.alive
            earlier = self.taints.get(output.key) if output.partial else None
            if earlier is not None and earlier.birth.kind is BirthKind.UNINITIALISED:
                earlier = None if taint.birth.kind is BirthKind.REMOTE else earlier
            self.taints[output.key] = min(taint, earlier or taint, key=lambda m: _standing(m.birth))
            first = first or taint
        return first

    def taint_at(self, key: _Key) -> Taint | None:
        return self.taints.get(key) or self.suspects.get(key)

    def _bad_inputs(self, event: OpEvent) -> _Carried:
        self.packed.update(operand.key for operand in event.inputs if operand.is_packed)
        bad = [each for each in event.inputs if each.bad and each.key not in self.packed]
        carried = [(operand, self._carried(operand, event)) for operand in bad]
        if not event.info.is_custom:
            return carried
        written = {event.info.arguments[position] for position in event.info.written}

        def is_scratch(operand: Operand, taint: Taint) -> bool:
            """A buffer for the op to fill, or what its forward kept for its backward."""
            unwritten = operand.key not in self.taints and operand.key in self.suspects
            if operand.argument in written:
                return unwritten or taint.birth.kind is BirthKind.UNINITIALISED
            return unwritten and (event.origin.phase, taint.origin.phase) == ("backward", "forward")

        return [each for each in carried if not is_scratch(*each)]

    def _trace_back(self, event: OpEvent, output: Operand, carried: _Carried) -> Taint | None:
        stats = output.stats
        assert stats is not None
        has_nan = stats.num_nan > 0
        if event.info.role is Role.LIFTS:
            return self._lift(event, output, stats)
        if not carried:
            is_computed = event.constants and not event.info.fills
            if is_computed and (back := self._export_behind(any(map(math.isnan, event.constants)))):
                return _passed_on(back, event, has_nan)
            is_meant = not (has_nan or event.info.draws)
            handed = any(math.isnan(c) or is_meant for c in event.constants)
            return self._born(BirthKind.DELIBERATE if handed else BirthKind.MADE, event, has_nan)

        best = self._likeliest(carried, event, has_nan)
        if best.origin is event.origin and event.info.moves and not event.origin.site.modules:
            # Collating a batch or sending it to a device does not spread it yet.
            self._copies[output.key] = best.birth.storages, best.birth.lifted_by
            self.suspects.pop(output.key, None)
            return None
        if best.birth.kind is BirthKind.DELIBERATE and _adds_to(stats, event, carried):
            taint = self._born(BirthKind.MADE, event, has_nan)
            taint.birth.mask = best.birth
            return taint
        return _passed_on(best, event, has_nan)

    def _likeliest(self, carried: _Carried, event: OpEvent, made_nan: bool) -> Taint:
        """Return the taint of the input that best explains the op's output."""

        def doubts(each: tuple[Operand, Taint]) -> tuple[int, ...]:
            operand, taint = each
            # In training, running statistics are only written. A kernel's weights may be codes.
            unread = str(operand.argument).startswith("running_")
            unread |= event.info.is_custom and operand.is_parameter
            return (
                unread,
                _standing(taint.birth),
                operand.key not in self.taints and operand.key in self.suspects,
                made_nan and not operand.has_nan,
                _likeness_to_mask(operand.stats, taint.birth),
                taint.birth.order,
                taint.origin is event.origin,
            )

        return min(carried, key=doubts)[1]

    def _lift(self, event: OpEvent, output: Operand, stats: TensorStats) -> Taint | None:
        """Python or NumPy values become a tensor: a constant, data, or a value coming back."""
        has_nan, has_numbers = stats.num_nan > 0, stats.num_negative + stats.num_positive > 0
        exported = self._export_behind(has_nan)
        is_constant = not (has_nan or has_numbers or is_numpy(output.key))
        if self.functions and not is_constant:
            return self.functions[-1]
        is_recent = exported and (stats.numel == 1 or not exported.birth.event.is_old)
        if exported and is_recent and not is_mask(stats):
            return _passed_on(exported, event, has_nan)
        # A list that a model itself converts, such as the edges of its bins, is not the batch.
        is_models_own = event.origin.site.modules and not is_numpy(output.key)
        if is_constant or not output.shape or (is_models_own and not (has_nan and has_numbers)):
            return self._born(BirthKind.DELIBERATE, event, has_nan)
        self._copies[output.key] = (), event.origin
        return None

    def _carried(self, operand: Operand, event: OpEvent) -> Taint:
        if (taint := self.taint_at(operand.key)) is not None:
            return taint
        is_array = is_numpy(operand.key) and not (operand.is_parameter or is_mask(operand.stats))
        exported = is_array and self._export_behind(operand.has_nan)
        if exported and not exported.birth.event.is_old:
            return exported
        masks = event.info.takes_masks and is_mask(operand.stats)
        taint = self._born(BirthKind.DELIBERATE if masks else BirthKind.OUTSIDE, event)
        birth = taint.birth
        # It was there before any op of this step ran.
        birth.source, birth.order = operand, -1
        earlier, birth.lifted_by = self._copies.get(operand.key, ((), None))
        birth.storages = (*earlier, operand.home)
        if self.unchanged is not None and birth.lifted_by is None:
            birth.is_older = birth.root not in self.made
            birth.may_be_later = birth.is_older and birth.root not in self.unchanged
        return taint

    def _born(self, kind: BirthKind, event: OpEvent, has_nan: bool = True) -> Taint:
        return Taint(Birth(kind, next(self._order), event), event.origin, has_nan)

    def _taint_unscanned(self, event: OpEvent, taint: Taint) -> None:
        for output in event.outputs:
            if output.key is not None:
                self.taints[output.key] = taint


def earliest(taints: Iterable[Taint | None]) -> Taint | None:
    """Return the one to blame: the earliest birth that is not deliberate."""
    known = (taint for taint in taints if taint is not None)
    return min(known, key=lambda taint: (_standing(taint.birth), taint.birth.order), default=None)


def _earliest_accident(taints: Iterable[Taint | None]) -> Taint | None:
    return earliest(taint for taint in taints if taint and taint.birth.is_accident)


def _passed_on(taint: Taint, event: OpEvent, has_nan: bool) -> Taint:
    if taint.origin is event.origin:
        return Taint(taint.birth, event.origin, has_nan)
    parent = taint if taint.length < _LONGEST_PATH else taint.parent
    return Taint(taint.birth, event.origin, has_nan, parent, min(taint.length + 1, _LONGEST_PATH))


def _lives(key: _Key) -> bool:
    return key is not None and key() is not None


def is_numpy(key: _Key) -> bool:
    storage = None if key is None else key()
    return storage is not None and not storage.resizable() and not storage.is_shared()


def _standing(birth: Birth) -> int:
    if birth.may_be_later:
        return 1
    if birth.kind is BirthKind.OUTSIDE and birth.event.origin.phase == "backward":
        return 1  # It may be this rank's own forward fault, come back from a later pipeline stage.
    return _BLAME_ORDER.get(birth.kind, 0)


def _likeness_to_mask(stats: TensorStats | None, birth: Birth) -> int:
    """A mask is often born by accident, as log(0) or as finfo.min cast down. It is still a mask."""
    only_low = stats is not None and not (stats.num_nan or stats.num_pos_inf)
    return 2 if is_mask(stats) else int(only_low and birth.kind is BirthKind.OUTSIDE)


def is_mask(stats: TensorStats | None) -> bool:
    """Return whether there are zeros and -inf, and nothing else."""
    return stats is not None and 0 < stats.num_zero == stats.numel - stats.num_neg_inf


def _adds_to(output: TensorStats, event: OpEvent, inputs: _Carried) -> bool:
    """Whether an op that was given only deliberate values made a bad one of its own."""
    given = [operand.stats for operand, _ in inputs if operand.stats is not None]
    if any(stats.num_nan for stats in given) or any(map(math.isnan, event.constants)):
        return False
    if output.num_nan:
        return True
    # One sign went in and both came out: a masked score has overflowed.
    had_high = math.inf in event.constants or any(stats.num_pos_inf for stats in given)
    had_low = -math.inf in event.constants or any(stats.num_neg_inf for stats in given)
    return bool(output.num_pos_inf and output.num_neg_inf) and not (had_high and had_low)
