"""Says which batch, and which of its rows, an incident goes back to."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from amp_guard.experiments import StepRunner
from amp_guard.hooks import patches
from amp_guard.replay.inputs import as_given
from amp_guard.replay.recording import Recording
from amp_guard.samples.batches import Batches, MicroBatch
from amp_guard.samples.layout import Loaded
from amp_guard.samples.matching import contents, is_plain, may_be_rearranged
from amp_guard.samples.positions import find_positions
from amp_guard.samples.rows import Found, RowFinder, Symptom
from amp_guard.samples.subsets import underlying
from amp_guard.trace.nested import map_tensors, tensors_in
from amp_guard.vocabulary.numbers import listed
from amp_guard.vocabulary.records import Sample

_MOST_SAMPLES, _MOST_FIELDS, _MOST_INDICES, _LONGEST_TEXT = 100, 16, 256, 1000


@dataclasses.dataclass(frozen=True)
class FoundSamples:
    """The samples at fault, if any are, and where their batch stands in its loader."""

    samples: list[Sample] = dataclasses.field(default_factory=list)
    epoch: int | None = None
    batch_index: int | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


def find_samples(symptom: Symptom | None, runner: StepRunner, loaded: Batches) -> FoundSamples:
    """Find the samples that a non-finite value goes back to. With no symptom, only the batch."""
    batches = loaded.of_step()
    named, failed = FoundSamples(), batches
    if symptom is not None:
        with patches.unobserved():
            finder = RowFinder(symptom, runner, list(map(loaded_of, batches)))
            named = name_rows(finder.find(), batches, runner.recording)
        named = dataclasses.replace(named, notes=[*dict.fromkeys(finder.notes), *named.notes])
        if len(finder.failed) == 1 and batches:
            failed = loaded.used_by(finder.failed[0]) or batches
    if named.batch_index is not None or not failed:
        return named
    return dataclasses.replace(named, epoch=failed[-1].epoch, batch_index=failed[-1].batch_index)


def name_rows(found: list[Found], batches: list[MicroBatch], recording: Recording) -> FoundSamples:
    """Give rows their dataset indices and fields. The epoch and the batch are the first row's."""
    samples, notes = [], []
    for number, group in itertools.groupby(found, lambda each: each.rows.batch):
        if number is None:
            samples += [Sample(each.row, each.micro_batch) for each in group]
        else:
            samples += _samples_in(batches[number], number, list(group), recording)
    samples = list({(each.micro_batch, each.row): each for each in samples}.values())
    if len(samples) > _MOST_SAMPLES:
        notes.append(f"{len(samples):,} samples are at fault; the first are listed")
    unknown = {s.micro_batch for s in samples if s.index is None and "key" not in s.fields}
    for number, batch in enumerate(batches):
        # Other keys than numbers are the user's data, which a shared page must not show.
        are_numbers = batch.indices and all(type(index) is int for index in batch.indices)
        if are_numbers and unknown and (number in unknown or found[0].rows.batch is None):
            indices = listed(list(map(repr, batch.indices or ())), _MOST_INDICES)
            name = "the batch" if batch.batch_index is None else f"batch {batch.batch_index}"
            notes.append(f"the row's dataset index is not known; {name} has indices {indices}")
            if batch.recipe is not None and not batch.recipe.keeps_order:
                notes[-1] += ", unless the collate function brings in other samples"
    if not samples or found[0].rows.batch is None:
        return FoundSamples(samples[:_MOST_SAMPLES], notes=notes)
    first = batches[samples[0].micro_batch]
    return FoundSamples(samples[:_MOST_SAMPLES], first.epoch, first.batch_index, notes)


def loaded_of(batch: MicroBatch) -> Loaded:
    data = contents(batch.data)
    texts = (len(value) for _, value in _columns(data) if len(value) and isinstance(value[0], str))
    size = len(batch.indices) if batch.indices else next(texts, None)
    return Loaded.of(data, size, batch.recipe is not None and batch.recipe.is_stacked)


def _samples_in(
    batch: MicroBatch, number: int, found: list[Found], recording: Recording
) -> list[Sample]:
    data = map_tensors(partial(as_given, recording), contents(batch.data))
    size, indices, recipe = found[0].rows.size, batch.indices or [], batch.recipe
    positions: Sequence[int | None] | None = [None] * size
    is_intact = not any(may_be_rearranged(tensor, recording) for tensor in tensors_in(batch.data))
    if recipe is not None and recipe.keeps_order and is_intact:
        positions = range(size) if len(indices) == size else positions
    elif recipe is not None and indices:
        # Mixing spreads a bad sample over several rows, and may happen too seldom to be seen.
        dim, exact = found[0].rows.dim, len(found) > 1
        positions = find_positions(data, recipe, indices, size, dim, exact=exact)
    samples: dict[object, Sample] = {}
    for row in (each.row for each in found):
        position = positions[row] if positions else None
        is_aligned = position is not None or (positions and is_intact)
        fields = _fields(data, row, size) if is_aligned else {}
        if position is not None:
            if type(index := indices[position]) is not int:
                fields, index = {"key": str(index)[:_LONGEST_TEXT], **fields}, None
            # A sample that lies in several rows is named by the first.
            source = underlying(recipe.dataset, index) if recipe and index is not None else ()
            samples.setdefault(position, Sample(row, number, index, fields, *source))
        elif loaded_of(batch).size in (None, size) or (recipe and recipe.is_stacked):
            samples["row", row] = Sample(row, number, None, fields)
    return list(samples.values())


def _fields(data: Any, row: int, size: int) -> dict[str, Any]:
    values = (
        (name, _scalar(column[row])) for name, column in _columns(data) if len(column) == size
    )
    known = [(name, value) for name, value in values if value is not None]
    # Strings come first, because a message has room for only a few fields.
    return dict(sorted(known, key=lambda item: not isinstance(item[1], str))[:_MOST_FIELDS])


def _columns(data: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the batch's sequences that may have a string or scalar for each row, with names."""
    if isinstance(data, Tensor | np.ndarray):
        is_readable = isinstance(data, np.ndarray) or is_plain(data)
        if is_readable and data.ndim and set(data.shape[1:]) <= {1}:
            yield name or "batch", data
        return
    items: Any = getattr(data, "__dict__", {}) if dataclasses.is_dataclass(data) else {}
    if isinstance(data, Mapping):
        items = data
    elif hasattr(data, "_asdict"):
        items = data._asdict()
    elif isinstance(data, list | tuple):
        if name and data and all(isinstance(item, Mapping) for item in data):
            # A collate function has kept each sample's own dictionary.
            items = {key: [item.get(key) for item in data] for key in data[0]}
        elif not any(
            isinstance(item, list | tuple | Mapping) or getattr(item, "ndim", 0) for item in data
        ):
            yield name or "batch", data
        else:
            for number, item in enumerate(data):
                yield from _columns(item, f"{name or 'batch'}[{number}]")
    for key, item in items.items():
        yield from _columns(item, f"{name}.{key}" if name else str(key))


def _scalar(value: Any) -> str | int | float | bool | None:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.item()
    if isinstance(value, os.PathLike | bytes):
        value = os.fsdecode(value)
    if isinstance(value, str):
        return str(value[:_LONGEST_TEXT])
    return value if type(value) in (int, float, bool) else None
