"""Non-finite tensors that outlive a dropped step: data that is used again, and carried state."""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor, nn

from amp_guard import measure
from amp_guard.core.view import StepView
from amp_guard.diagnose.diagnosis import Diagnosis, StepPhase
from amp_guard.hooks import compat
from amp_guard.hooks.model_tree import walk
from amp_guard.replay.calls import ancestors
from amp_guard.samples import MicroBatch
from amp_guard.state.tensors import is_copyable, overwrite
from amp_guard.trace.nested import tensors_in

MOST_STEPS = 5000
"""That one repair can drop. PPO may go over a rollout in 10 epochs of 500 minibatches."""
_MOST_INPUTS, _MOST_IN_A_ROW = 32, 2
_HOLDERS = Tensor, tuple, list, dict
_Stamp = tuple[compat.StorageKey | None, int]


class BadData:
    """Owns what the dropped steps of a stretch of trouble have read and left, but no tensor."""

    def __init__(self) -> None:
        self._last_good: list[_Stamp] | None = None
        """What the last good step read."""
        self._spoilt: set[Hashable] = set()
        """Data that came after a good step, and that every step since has failed on."""
        self._repairs: Counter[Hashable] = Counter()
        """How many repairs each other source has cost."""
        self._left: dict[Hashable, _Stamp] = {}
        """The non-finite tensors that the last dropped step left, by where it made them."""
        self._steps = 0

    def note_good_step(self, view: StepView) -> None:
        inputs = [t for call in view.recording.calls for t, _ in call.inputs if type(t) is Tensor]
        self._last_good = list(map(_stamp, inputs[-_MOST_INPUTS:]))
        if self._left:
            self._left = {}

    def end_stretch(self) -> None:
        self._spoilt, self._repairs, self._steps = set(), Counter(), 0

    def is_repeat(self, view: StepView, diagnosis: Diagnosis) -> bool | None:
        """Return whether a repair has been counted for this data. None if the step read none."""
        if not (sources := _sources(view, diagnosis)):
            return None
        # A bad row that no step gets past is in a constant, and not in data.
        goes_on = view.skipped_in_a_row < _MOST_IN_A_ROW
        known = (
            key in self._spoilt or (goes_on and self._repairs[key] >= rows)
            for key, rows in sources.items()
        )
        return self._steps < MOST_STEPS and all(known)

    def carried(self, view: StepView, diagnosis: Diagnosis) -> list[Tensor]:
        """Return what the step has made anew from the non-finite tensor that the last one left."""
        read = {stamp[0] for stamp in map(_stamp, _read(view))}
        is_state = diagnosis.phase is StepPhase.STATE
        found = []
        for place, tensor, is_hidden in _left_by(view):
            # What a model reads inside its own call is not recorded.
            if (old := self._left.get(place)) is not None and old != _stamp(tensor):
                found += [tensor] if old[0] in read or (is_hidden and is_state) else []
        return found

    def note_drop(self, view: StepView, diagnosis: Diagnosis, is_repeat: bool) -> None:
        sources, left = _sources(view, diagnosis), list(_left_by(view))
        self._left = {place: _stamp(tensor) for place, tensor, _ in left}
        self._steps = self._steps + 1 if is_repeat else 0
        if is_repeat:
            return
        self._repairs.update(sources.keys())
        if self._last_good is not None:
            tensors = (*_read(view), *(tensor for _, tensor, _ in left))
            self._spoilt.update(set(map(_stamp, tensors)).difference(self._last_good))
            first = (b for b in view.batches() if b.batch_index == b.epoch == 0 and b.recipe)
            self._spoilt.update(_dataset_key(batch) for batch in first)


def reset(tensors: list[Tensor]) -> None:
    """Set the non-finite values to zero. The other rows of a batch keep their state."""
    with measure.hidden(), torch.no_grad():
        for tensor in tensors:
            overwrite(tensor, tensor.nan_to_num(0.0, 0.0, 0.0))


def _sources(view: StepView, diagnosis: Diagnosis) -> dict[Hashable, float]:
    """Return the bad data that the step read, each with the most repairs that it can cost."""
    batches = [batch for batch in view.batches() if batch.recipe is not None]
    bad = [batch for batch in batches if any(map(_is_bad, tensors_in(batch.data)))]
    if not bad:
        return {_stamp(tensor): _bad_rows(tensor) for tensor in _read(view)}
    samples = [(_dataset_key(bad[0]), sample.index) for sample in diagnosis.samples]
    is_few = 0 < 2 * len(samples) <= len(bad[0].indices or ())
    if is_few and len(bad) == 1 and all(index is not None for _, index in samples):
        return dict.fromkeys(samples, 1)
    return dict.fromkeys(map(_dataset_key, bad), torch.inf)


def _dataset_key(batch: MicroBatch) -> Hashable:
    """A loader that is made for each epoch may have the id of the one before."""
    dataset = batch.recipe.dataset if batch.recipe else None
    return weakref.ref(dataset) if type(dataset).__hash__ is object.__hash__ else id(dataset)


def _read(view: StepView) -> list[Tensor]:
    """Return the non-finite tensors from before the step that went into its loss."""
    calls = view.recording.calls
    calls = list(ancestors(calls, {call for call in calls if call.is_backward}))
    inputs = {id(t): t for call in calls for t, _ in call.inputs if not isinstance(t, nn.Parameter)}
    return list(filter(_is_bad, inputs.values()))


def _left_by(view: StepView) -> Iterator[tuple[Hashable, Tensor, bool]]:
    """Yield the non-finite tensors that outlive the step, with their places in its code.

    The third item says that the place is a module's attribute.
    """
    seen: Counter[Hashable] = Counter()
    for tensor, slot in view.recording.alive():
        if _is_bad(tensor):
            seen[line := (*slot.call.site.stack[:2], slot.index)] += 1
            yield (line, seen[line]), tensor, False
    for tensor in {id(t): t for call in view.recording.calls for t in call.written}.values():
        if not isinstance(tensor, nn.Parameter) and _is_bad(tensor):
            yield id(tensor), tensor, False
    for module in (part for model in view.models for part in walk(model)):
        for name, value in vars(module).items():
            is_own = name not in ("_parameters", "_buffers") and isinstance(value, _HOLDERS)
            for number, tensor in enumerate(tensors_in(value) if is_own else ()):
                if not isinstance(tensor, nn.Parameter) and _is_bad(tensor):
                    yield (id(module), name, number), tensor, True


def _is_bad(tensor: Tensor) -> bool:
    """A mask's -inf is not."""
    if type(tensor) is not Tensor or not tensor.is_floating_point():
        return False
    with measure.hidden():
        values = tensor.detach()
        return is_copyable(values) and bool((values.isnan() | values.isposinf()).any())


def _bad_rows(tensor: Tensor) -> float:
    """A tensor that is bad throughout has no rows to count: it may be a constant."""
    with measure.hidden():
        rows = ~tensor.detach().reshape(len(tensor) if tensor.dim() else 1, -1).isfinite().all(1)
        count = int(rows.sum())
    return count if 8 * count <= len(rows) else torch.inf


def _stamp(tensor: Tensor) -> _Stamp:
    return compat.storage_key(tensor), compat.version(tensor)
