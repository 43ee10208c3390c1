"""Which of a micro-batch's tensors hold one row for each sample, and along which dimension."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_guard.hooks import compat
from amp_guard.replay.calls import RecordedCall, Slot, WeakInput, from_models
from amp_guard.replay.inputs import as_given
from amp_guard.replay.recording import Recording
from amp_guard.samples.matching import is_plain, match
from amp_guard.samples.trial import Argument, arguments_of
from amp_guard.trace.nested import tensors_in

_ARITHMETIC = frozenset({"div", "true_divide", "mul", "add", "log", "sqrt", "clamp", "float", "to"})


class Loaded(NamedTuple):
    """A DataLoader's batch."""

    tensors: list[Tensor]
    size: int | None
    """How many samples it has, if that is known without its tensors."""
    is_stacked: bool
    """By `default_collate`, which puts the samples along the first dimension."""
    lists: list[list[Tensor]]
    """Each has one tensor for each sample, as images of several sizes do. Not in `tensors`."""

    @classmethod
    def of(cls, data: Any, size: int | None, is_stacked: bool) -> "Loaded":
        lists = [] if is_stacked or not size or size < 2 else _lists_in(data, size, is_top=True)
        listed = {id(tensor) for each in lists for tensor in each}
        tensors = [t for t in tensors_in(data) if is_plain(t) and id(t) not in listed]
        return cls(tensors, size, is_stacked, lists)


def _lists_in(data: Any, size: int, *, is_top: bool = False) -> list[list[Tensor]]:
    if isinstance(data, Mapping):
        data = list(data.values())
    elif not isinstance(data, list | tuple):
        return []
    elif len(data) == size:
        samples = [tensors_in(item) for item in data]
        kinds = {tuple((t.dim(), t.dtype) for t in sample) for sample in samples}
        # Inputs and targets may be as many as the samples.
        are_stacked = is_top and (isinstance(data, tuple) or size == 2)
        if len(kinds) == 1 and not (are_stacked and all(size in t.shape[:2] for t in samples[0])):
            return [list(each) for each in zip(*samples, strict=True) if all(map(is_plain, each))]
    return [found for item in data for found in _lists_in(item, size)]


class Source(NamedTuple):
    """An argument of the recorded calls."""

    key: int
    tensor: Tensor
    whole: Tensor
    """Has the rows. `tensor` is this one or a view of it."""
    dim: int


class Item(NamedTuple):
    """An argument that is one sample's tensor."""

    key: int
    tensor: Tensor
    row: int
    among: list[Tensor]


@dataclass(eq=False)
class Rows:
    """One batch's rows, as the recorded calls read them."""

    batch: int | None
    """Which loaded batch. None for rows of the model's arguments."""
    size: int
    sources: list[Source]
    is_certain: bool
    """Otherwise a replay has to show that these rows are samples."""
    may_be_table: frozenset[int] = frozenset()
    """The keys of sources whose length may only happen to be the batch's."""
    items: list[Item] = field(default_factory=list)
    at_models: bool = False
    """The sources are as the loop has prepared them, and not as they were loaded."""

    @property
    def dim(self) -> int:
        return self.sources[0].dim if self.sources else 0

    def reordered(self, order: Sequence[int], recording: Recording) -> dict[int, Tensor]:
        """Return arguments of the same shapes, in which row `n` holds what row `order[n]` held."""
        wholes, made = {}, {}
        for key, tensor, whole, dim in self.sources:
            if id(whole) not in wholes:
                given = whole if self.at_models else as_given(recording, whole)
                values = (given if given.shape == whole.shape else whole).detach()
                index = torch.tensor(order, device=whole.device)
                wholes[id(whole)] = values.index_select(dim, index).contiguous()
            new = wholes[id(whole)]
            if tensor is not whole:
                offset = tensor.storage_offset() - whole.storage_offset()
                new = new.as_strided(tensor.shape, tensor.stride(), offset)
            made[key] = new.detach().requires_grad_() if tensor.requires_grad else new
        for key, tensor, row, among in self.items:
            made[key] = among[order[row]].detach().to(tensor.device, tensor.dtype, copy=True)
        return made


def outside_values(calls: list[RecordedCall]) -> dict[int, Tensor]:
    """Return the arguments that no recorded call made, by their keys."""
    found = {}
    for argument in (each for call in calls for each in arguments_of(call)):
        tensor = argument.get() if isinstance(argument, WeakInput) else argument
        if isinstance(tensor, Tensor) and is_plain(tensor) and tensor.is_leaf:
            found[id(argument)] = tensor
    return found


def loaded_rows(
    calls: list[RecordedCall], batches: Sequence[Loaded], dim: int, recording: Recording
) -> list[Rows] | None:
    """Return the rows of each batch that the calls read, or None if `argument_rows` must do."""
    found: dict[int, list[Source]] = {}
    values = outside_values(calls)
    for key, tensor in values.items():
        matches = [(n, m) for n, batch in enumerate(batches) if (m := match(tensor, batch.tensors))]
        matches = [each for each in matches if not each[1].is_copy] or [
            # A copy of what the loop has shuffled in place is not in the batch's order.
            (n, m)
            for n, m in matches
            if not _is_shuffled(m.loaded, as_given(recording, m.loaded))
        ]
        if len(matches) == 1:
            found.setdefault(matches[0][0], []).append(Source(key, tensor, matches[0][1].whole, 0))
    items = [_items(values, batch) for batch in batches]
    if not found and not any(items):
        # Floats that torch had made of a batch would be on record. These may be in any order.
        has_tensors = any(batch.tensors or batch.lists for batch in batches)
        return [] if has_tensors and not all(map(_is_exact, values.values())) else None
    layout = []
    for number, batch in enumerate(batches):
        rows = _of_batch(number, batch, found[number], dim) if number in found else None
        if items[number] and not dim:
            rows = rows or Rows(number, len(batch.lists[0]), [], is_certain=True)
            rows.items = items[number]
        layout += [rows] if rows else []
    return layout


def _items(values: Mapping[int, Tensor], batch: Loaded) -> list[Item]:
    return [
        Item(key, tensor, row, among)
        for among in batch.lists
        for row, loaded in enumerate(among)
        for key, tensor in values.items()
        if tensor.shape == loaded.shape and match(tensor, [loaded])
    ]


def _of_batch(number: int, batch: Loaded, matched: list[Source], dim: int) -> Rows | None:
    first = matched[0].whole
    if batch.is_stacked:
        return None if dim else Rows(number, len(first), matched, is_certain=True)
    if (size := batch.size or _length(first, dim)) is None:
        return None
    if not (sources := _along(matched, size, dim)):
        return None
    if batch.size is None:
        return Rows(number, size, sources, all(map(_is_matrix_of_features, sources)))
    is_certain = all(each.dim == 0 and _length(each.whole, 1) != size for each in sources)
    return Rows(number, size, sources, is_certain)


def with_masks(
    rows: Rows, calls: list[RecordedCall], batch: Loaded, recording: Recording
) -> Rows | None:
    """Add the masks and labels that the loop derived from the batch, unrecorded.

    None if there are none. The loop may have reordered them, so the rows are no longer certain.
    """
    known = {source.key for source in rows.sources} | {item.key for item in rows.items}
    # Counts of tokens can look like offsets, but no arithmetic reads out of bounds.
    others = (call for call in calls if call.is_model or call.name not in _ARITHMETIC)
    may_index = {id(each) for call in others for each in arguments_of(call)}
    derived = [
        Source(key, tensor, tensor, 0)
        for key, tensor in outside_values(calls).items()
        if key not in known
        and len(tensor) == rows.size
        and _is_exact(tensor)
        and not (key in may_index and _is_offsets(tensor))
    ]
    in_order = list(range(rows.size))
    lists = (each.tensor.tolist() for each in derived if each.tensor.dim() == 1)
    if not derived or any(each != in_order == sorted(each) for each in lists):
        return None
    loaded = [as_given(recording, tensor) for tensor in batch.tensors]
    if any(_is_shuffled(each.tensor, tensor) for each in derived for tensor in loaded):
        return None
    keys = frozenset(each.key for each in derived)
    return replace(rows, sources=rows.sources + derived, is_certain=False, may_be_table=keys)


def data_arguments(calls: list[RecordedCall]) -> tuple[list[Argument], list[Argument]]:
    """Return the data that the models are given, and the other data that meets their results."""
    readers = from_models(calls)
    given: list[Argument] = []
    others: list[Argument] = []
    for call in readers:
        data = (a for a in arguments_of(call) if not (isinstance(a, Slot) and a.call in readers))
        (given if call.is_model else others).extend(data)
    return given, others


def argument_rows(
    calls: list[RecordedCall], values: Mapping[int, Tensor], outputs: list[Tensor], dim: int
) -> Rows | None:
    """Return the rows of the model's arguments and the targets, with no help from a DataLoader."""
    given, others = (
        [
            Source(id(each), tensor, tensor, 0)
            for each in arguments
            if (tensor := values.get(id(each))) is not None and is_plain(tensor)
        ]
        for arguments in data_arguments(calls)
    )
    if not given or (size := _length(given[0].tensor, dim)) is None:
        return None
    if _is_flattened(given[0].tensor):
        return None
    keys = {source.key for source in given}
    others = [each for each in others if each.key not in keys and not each.tensor.requires_grad]
    first, *rest = (each.tensor for each in given + others)
    if first.dim() > 2 and size not in map(len, rest):
        # Labels or lengths that go with the second dimension show that time is first.
        size = next((len(t) for t in rest if _is_exact(t) and len(t) == first.shape[1]), size)
    sources = _along(given + others, size, dim)
    shapes = [each.tensor.shape for each in sources] + [output.shape for output in outputs]
    is_ambiguous = any(shape.count(size) > 1 for shape in shapes)
    tables = frozenset(each.key for each in sources[1:] if is_ambiguous)
    is_certain = not is_ambiguous and _is_matrix_of_features(sources[0])
    return Rows(None, size, sources, is_certain, tables, at_models=True)


def as_loaded(prepared: Rows, loaded: Rows, recording: Recording) -> Rows | None:
    """Return the model's rows as the batch's, if the loop has left half of them as they were."""
    given = prepared.sources[0]
    for source in loaded.sources:
        if (source.whole.shape, source.dim) == (given.whole.shape, given.dim):
            before = as_given(recording, source.whole).to(given.whole)
            if _is_shuffled(given.whole, before):
                return None
            same = before == given.whole
            if 2 * same.movedim(given.dim, 0).reshape(loaded.size, -1).all(1).sum() >= loaded.size:
                return replace(prepared, batch=loaded.batch, is_certain=loaded.is_certain)
    return None


def _is_shuffled(tensor: Tensor, loaded: Tensor) -> bool:
    if tensor.shape != loaded.shape or torch.equal(tensor, loaded := loaded.to(tensor)):
        return False
    return not tensor.is_complex() and torch.equal(sorted_values(tensor), sorted_values(loaded))


def sorted_values(tensor: Tensor) -> Tensor:
    return tensor.flatten().sort().values


def _along(sources: list[Source], size: int, dim: int) -> list[Source]:
    """Those with `size` rows: along `dim` if they can be, or else along the other of the two."""
    found = []
    for source in (each for each in sources if not _is_offsets(each.whole)):
        dims = [each for each in (dim, 1 - dim) if _length(source.whole, each) == size]
        found += [source._replace(dim=each) for each in dims[:1]]
    return found


def _length(tensor: Tensor, dim: int) -> int | None:
    return tensor.shape[dim] if dim < tensor.dim() else None


def _is_exact(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _is_offsets(tensor: Tensor) -> bool:
    """Into samples that lie end to end. Out of order, they can make a kernel read out of bounds."""
    numbers = tensor.tolist() if tensor.dim() == 1 and _is_exact(tensor) else []
    return numbers[:1] == [0] and numbers == sorted(numbers) and numbers[-1] >= len(numbers)


def _is_matrix_of_features(source: Source) -> bool:
    """Any other may be a sequence with time first."""
    return source.dim == 0 and source.whole.dim() <= (1 if _is_exact(source.whole) else 2)


def _is_flattened(tensor: Tensor) -> bool:
    base = compat.base(tensor)
    merged = base.dim() > 1 and base.numel() == tensor.numel() and len(base) < len(tensor)
    return merged and tensor.is_contiguous()
