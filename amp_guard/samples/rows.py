"""Finds the rows of a step's batches that an incident goes back to."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from amp_guard.experiments import Budget, OverBudget, ReplayError, StepRunner, Wanted
from amp_guard.hooks import compat
from amp_guard.hooks.model_tree import walk
from amp_guard.replay.calls import RecordedCall, Slot, from_models
from amp_guard.replay.inputs import as_given
from amp_guard.replay.variant import BufferOf
from amp_guard.samples import layout as layouts
from amp_guard.samples import matching
from amp_guard.samples.layout import Loaded, Rows
from amp_guard.samples.matching import is_plain, leading_to, match
from amp_guard.samples.search import Row, RowSearch
from amp_guard.samples.trial import Trial, arguments_of

MOST_REPLAYS, MOST_SECONDS = 48, 60
_NEAR_THE_LIMIT = 0.25
_OVER_BUDGET = (
    f"the search for samples stopped at its limit of {MOST_REPLAYS} replays or {MOST_SECONDS} s"
)


class Found(NamedTuple):
    micro_batch: int
    """Counts the step's backward passes."""
    rows: Rows
    row: int


@dataclass(frozen=True, kw_only=True)
class Symptom:
    """What is known of a non-finite value before its rows are searched for."""

    wanted: Sequence[Wanted] = ()
    """How a replay finds the harmed tensors."""
    is_output: bool = False
    """They are results that no backward followed."""
    is_unfinished: bool = False
    """The step was cut short, so any non-finite value that is not deliberate counts."""
    needs_backward: bool = True
    may_replay: bool = True
    is_input: bool = False
    """The value was not made in the step."""
    is_overflow: bool = False
    inputs: Sequence[Tensor] = ()
    """The blamed op's non-finite inputs."""
    outputs: Sequence[Tensor] = ()
    """Its non-finite outputs."""
    arrived: Collection[object] = ()
    """The storages in which bad values came from outside."""


class RowFinder:
    """Searches one step, and owns what is to be said about that search."""

    def __init__(self, symptom: Symptom, runner: StepRunner, batches: Sequence[Loaded]) -> None:
        self._symptom, self._runner, self._batches = symptom, runner, batches
        self._recording, self._is_input = runner.recording, symptom.is_input
        self._time_is_first = any(
            vars(part).get("batch_first") is False
            for model in runner.models
            for part in walk(model)
        )
        self._outputs = list(filter(is_plain, symptom.outputs))
        self._inputs = list(filter(is_plain, symptom.inputs))
        self.notes: list[str] = []
        self.failed: list[list[RecordedCall]] = []
        """The calls of each micro-batch that is not known to be finite."""
        self.given_up: str | None = None
        """Why a search by replay was given up."""

    def find(self) -> list[Found]:
        """Return the rows that make the symptom's tensors non-finite."""
        trials = list(map(self._trial_of, self._micro_batches()))
        # To reproduce each micro-batch is not counted.
        self._runner.budget = Budget(MOST_REPLAYS + sum(map(bool, trials)), MOST_SECONDS)
        return self.find_in(trials)

    def find_in(self, parts: Sequence[Trial | None]) -> list[Found]:
        """Return the rows that make the trials fail. None is a micro-batch that is sound."""
        found: list[Found] = []
        for number, trial in enumerate(parts):
            if trial is None:
                continue
            try:
                rows = self._by_replay(trial)
            except ReplayError as error:
                rows, self.given_up = self._by_values(trial.calls), str(error)
                if isinstance(error, OverBudget) and not rows:
                    self.notes.append(_OVER_BUDGET)
            found += [Found(number, *row) for row in rows]
        # A batch of one stands out only if it arrived bad, or if another micro-batch was finite.
        if self._is_input or len(self.failed) < len(parts):
            return sorted(found, key=lambda each: each.rows.size == 1)
        return [each for each in found if each.rows.size > 1]

    def _micro_batches(self) -> list[list[RecordedCall]]:
        recording = self._recording
        ends = [[call] for call in recording.calls if call.is_backward]
        if self._symptom.is_output:
            ends = [[each.call for each in self._symptom.wanted if isinstance(each, Slot)]]
        elif any(isinstance(each, BufferOf) for each in self._symptom.wanted):
            # A call whose loss the loop has skipped has written its buffers all the same.
            trained = set(leading_to(recording, [call for (call,) in ends]))
            ends += [[call] for call in recording.models if call not in trained]
        elif not ends or self._symptom.is_unfinished:
            last = recording.calls.index(recording.models[-1]) if recording.models else 0
            ends.append(recording.calls[last:])
        return [leading_to(recording, each) for each in ends]

    def _trial_of(self, calls: list[RecordedCall]) -> Trial | None:
        wanted = [w for w in self._symptom.wanted if not isinstance(w, Slot) or w.call in calls]
        if not calls or not (wanted or self._symptom.is_unfinished):
            return None
        return Trial(self._runner, calls, wanted, self._symptom.needs_backward)

    def _by_replay(self, trial: Trial) -> list[Row]:
        self.failed.append(calls := trial.calls)
        if not self._symptom.may_replay:
            raise ReplayError("the step cannot be replayed")
        data = [a for each in layouts.data_arguments(calls) for a in each if isinstance(a, Slot)]
        outputs = [Slot(call, 0) for call in calls if call.is_model]
        fails, values = trial.reproduce([*data, *outputs])
        if not fails:
            self.failed.pop()
            return []
        answers, is_refuted = [], False
        for dim in (0, 1):
            if dim and not (is_refuted or self._time_is_first):
                break
            for layout in self._layouts(calls, values, outputs, dim):
                if all(rows.size == 1 for rows in layout):
                    if self._is_input:
                        return self._by_values(calls, values)
                    if layout[0].is_certain or dim == self._time_is_first:
                        return [(rows, 0) for rows in layout]
                    break
                layout = [rows for rows in layout if rows.size > 1]
                search = RowSearch(trial, layout)
                if found := self._search(search, layout):
                    if all(rows.is_certain for rows in layout):
                        return found
                    if self._are_samples(search, layout[0], calls, outputs):
                        answers.append(found)
                    else:
                        is_refuted = True
                    break
        if len({tuple(row for _, row in each) for each in answers}) == 1:
            return answers[0]
        return [] if answers else self._by_values(calls, values)

    def _search(self, search: RowSearch, layout: list[Rows]) -> list[Row]:
        found = search.run(self._suspects(layout[0]))
        if search.is_partial:
            if self._is_input or not found:
                raise OverBudget(_OVER_BUDGET)
            self.notes.append(f"{_OVER_BUDGET}, so more may be at fault")
        return found and self._standing_out(found)

    def _are_samples(
        self, search: RowSearch, rows: Rows, calls: list[RecordedCall], outputs: list[Slot]
    ) -> bool:
        if rows.may_be_table:
            # A bad weight of one class spoils a column, and so every row.
            spoilt = (_bad_rows(tensor, rows.size, 0) for tensor in self._outputs)
            if any(len(bad) == rows.size for bad in spoilt) and not rows.dim:
                return False
            # The loss shows whether a target goes with the rows.
            losses = arguments_of(calls[-1]) if calls[-1].is_backward else []
            outputs = outputs + [loss for loss in losses if isinstance(loss, Slot)]
            return search.rows_commute(outputs)
        return search.rows_commute(outputs) or search.rows_are_independent(outputs)

    def _layouts(
        self, calls: list[RecordedCall], values: dict[int, Tensor], outputs: list[Slot], dim: int
    ) -> Iterator[list[Rows]]:
        """Yield the ways to read the rows. `values` has `outputs`, and the calls' arguments."""
        recording = self._recording
        layout = layouts.loaded_rows(calls, self._batches, dim, recording)
        results = [values[id(slot)] for slot in outputs if id(slot) in values] or self._outputs
        values = values | layouts.outside_values(calls)
        prepared = layouts.argument_rows(calls, values, results, dim)
        storages = {compat.storage_key(s.tensor) for rows in layout or () for s in rows.sources}
        if storages & matching.changed_by_libraries(calls):
            return
        if (filled := matching.filled_by_other_ranks(recording, calls[-1])) is not None:
            # Only a loaded batch that no collective has filled is known to hold this rank's rows.
            if layout and not storages & filled:
                yield layout
        elif layout is None:
            sizes = {batch.size for batch in self._batches} - {None}
            if prepared is not None and (not sizes or prepared.size in sizes):
                yield [prepared]
        else:
            yield from filter(None, [layout, self._with_other_count(layout, calls, dim)])
            if not layout or layout[0].batch is None:
                return
            first, batch = layout[0], self._batches[layout[0].batch]
            if len(layout) == 1 and (rows := layouts.with_masks(first, calls, batch, recording)):
                yield [rows]
            # A loop that writes to one row spoils whichever sample is put there.
            writes = any(call.writes for call in set(calls).difference(from_models(calls)))
            if writes and prepared and (rows := layouts.as_loaded(prepared, first, recording)):
                yield [rows]

    def _with_other_count(
        self, layout: list[Rows], calls: list[RecordedCall], dim: int
    ) -> list[Rows]:
        """A collate function that drops or joins samples makes more or fewer rows than indices."""
        unsized = [batch._replace(size=None) for batch in self._batches]
        known = {source.key for rows in layout for source in rows.sources}
        found = layouts.loaded_rows(calls, unsized, dim, self._recording) or []
        return [rows for rows in found if rows.sources and rows.sources[0].key not in known]

    def _suspects(self, rows: Rows) -> list[Row]:
        """Return where the blamed op's bad values lie, if its tensors have the batch's rows."""
        for tensor in self._inputs if self._is_input else self._outputs:
            bad = _bad_rows(tensor, rows.size, rows.dim)
            if 0 < len(bad) < rows.size:
                return [(rows, row) for row in bad]
        return []

    def _standing_out(self, found: list[Row]) -> list[Row]:
        """If most rows overflow, or almost do, the fault is the model's or the whole batch's."""
        rows, usual = found[0][0], 0.0
        if not self._symptom.is_overflow:
            return found
        for output in self._outputs[:1] if self._suspects(rows) else ():
            by_row = _by_row(output, rows.size, rows.dim)
            if by_row is not None and by_row.is_floating_point() and by_row.element_size() > 1:
                peaks = by_row.abs().amax(1)
                usual = float(peaks[peaks.isfinite()].median()) / torch.finfo(output.dtype).max
        if usual < _NEAR_THE_LIMIT and 2 * sum(each is rows for each, _ in found) <= rows.size:
            return found
        self.notes.append("no sample stands out: most rows overflow or are near the limit")
        return []

    def _by_values(
        self, calls: list[RecordedCall], values: dict[int, Tensor] | None = None
    ) -> list[Row]:
        """Return the rows in which the blamed input arrived with bad values."""
        if not self._is_input:
            return []
        values = values or {id(slot): t for t, slot in self._recording.alive()}
        for rows in next(self._layouts(calls, values, [], 0), []):
            for key, _, whole, dim in rows.sources:
                doubtful = dim or self._time_is_first or key in rows.may_be_table
                if doubtful and not rows.is_certain:
                    continue
                is_blamed = compat.storage_key(whole) in self._symptom.arrived or any(
                    match(tensor, [whole]) for tensor in self._inputs
                )
                given = as_given(self._recording, whole)
                if is_blamed and (bad := _bad_rows(given, rows.size, dim)):
                    return [(rows, row) for row in bad] if len(bad) < max(rows.size, 2) else []
        return []


def _by_row(tensor: Tensor, size: int, dim: int) -> Tensor | None:
    """Return a matrix with `size` rows. A longer first dimension may be batch times time."""
    if dim < tensor.dim() and tensor.shape[dim] == size:
        return tensor.detach().movedim(dim, 0).reshape(size, -1)
    return tensor.detach().reshape(size, -1) if len(tensor) % size == 0 else None


def _bad_rows(tensor: Tensor, size: int, dim: int) -> list[int]:
    if (by_row := _by_row(tensor, size, dim)) is None:
        return []
    values = by_row.float() if by_row.element_size() == 1 else by_row
    return (~values.isfinite()).any(1).nonzero().flatten().tolist()
