"""What a recorded step was given, for a loop whose batches no DataLoader made."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp_guard import measure
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import user_frame
from amp_guard.replay.calls import (
    REFERENCES,
    GradientOf,
    RecordedCall,
    Slot,
    WeakInput,
    from_models,
)
from amp_guard.replay.recording import Recording
from amp_guard.state import isolated
from amp_guard.trace.nested import map_tensors, tensors_in
from amp_guard.vocabulary.records import Frame

_REFERENCES = Slot, WeakInput, Tensor


class InputsGone(Exception):
    """The message says why."""


class Use(NamedTuple):
    """A tensor of data, as one call was given it. A model that was given none has one with None."""

    call: RecordedCall
    place: int | None
    """Among the call's tensors."""
    tensor: Tensor | None


def passes(recording: Recording) -> list[list[RecordedCall]]:
    """Return the calls up to each backward, and after the last, where a model is among them."""
    found: list[list[RecordedCall]] = [[]]
    for call in recording.calls:
        found[-1].append(call)
        if call.is_backward:
            found.append([])
    return [calls for calls in found if any(call.is_model for call in calls)]


def as_given(recording: Recording, tensor: Tensor) -> Tensor:
    """Its values from before the step wrote to it."""
    old = recording.saved.get(id(tensor))
    return tensor if old is None else old.values


def uses_of(
    recording: Recording, calls: list[RecordedCall], blamed: Frame | None = None
) -> list[Use]:
    """Return the data that went into the models or met their outputs, in order of use.

    If a line that prepares the data is `blamed`, what it made gives way to what it was given, and
    so does what the loop made non-finite after it.
    """
    alive = {slot: tensor for tensor, slot in recording.alive()}

    def value(reference: Slot | WeakInput | Tensor) -> Tensor:
        if isinstance(reference, Tensor):
            return as_given(recording, reference)
        if isinstance(reference, WeakInput):
            if (tensor := reference.get()) is None:
                raise InputsGone("they did not fit under the guard's memory cap")
            return tensor
        if reference in alive:
            return alive[reference]
        # A call that is run again might wait for other ranks.
        if compat.has_process_group():
            raise InputsGone("the loop had let go of them")
        # Such as an earlier micro-batch's slice of the data, which the loop has let go of.
        call = reference.call
        args, kwargs = map_tensors(copy if call.writes else value, call.arguments, _REFERENCES)
        if call.random is not None:
            call.random.restore()
        try:
            return tensors_in(call.function(*args, **kwargs))[reference.index]
        except Exception as error:
            raise InputsGone(f"the loop had let go of them, and {call.name} failed") from error

    def copy(reference: Slot | WeakInput | Tensor) -> Tensor:
        return value(reference).clone()

    outputs = from_models(recording.calls)
    learnt: set[RecordedCall] = set()
    for call in recording.calls:
        if not learnt.isdisjoint(call.parents) or any(_is_learnt(t) for t, _ in call.inputs):
            learnt.add(call)

    def is_data(reference: object) -> bool:
        if not isinstance(reference, Slot):
            return not (_is_learnt(reference) or isinstance(reference, GradientOf))
        return not (reference.call.dropped or reference.call in outputs or reference.call in learnt)

    values: dict[int, Tensor] = {}
    found: dict[tuple[RecordedCall, int | None], Tensor | None] = {}

    def add(call: RecordedCall) -> None:
        for place, reference in enumerate(tensors_in(call.arguments, REFERENCES)):
            if is_data(reference) and (call, place) not in found:
                if id(reference) not in values:
                    values[id(reference)] = value(reference)
                tensor = values[id(reference)]
                if (
                    blamed
                    and isinstance(reference, Slot)
                    and _is_made_again(reference, tensor, blamed)
                ):
                    add(reference.call)
                else:
                    found[call, place] = tensor

    with isolated(logs_writes=False), torch.no_grad():
        for call in filter(outputs.__contains__, calls):
            if call.is_model:
                found[call, None] = None
            try:
                if not call.is_backward:
                    add(call)
            except RecursionError:
                raise InputsGone("the loop had let go of them") from None
    order = {call: number for number, call in enumerate(recording.calls)}
    return sorted((Use(*key, t) for key, t in found.items()), key=lambda use: order[use.call])


def _is_made_again(slot: Slot, tensor: Tensor, blamed: Frame) -> bool:
    # A slice is chosen by numbers, such as the step's, which another run does not have.
    is_slice = slot.call.name == "__getitem__" or compat.base(tensor) is not tensor
    if is_slice or slot.call.random or not tensors_in(slot.call.arguments, REFERENCES):
        return False
    frame = user_frame(slot.call.site)
    is_blamed = frame is not None and (frame.file, frame.line) == (blamed.file, blamed.line)
    return is_blamed or not measure.is_finite(tensor)


def as_batch(uses: list[Use]) -> Any:
    """Return the tensors as `(x, y)`, or as a dict if all were keywords of the first model."""
    found = {
        id(use.tensor): use.tensor for use in uses if use.tensor is not None and use.tensor.dim()
    }
    first = next(use.call for use in uses if use.call.is_model)
    given = tensors_in(first.arguments, REFERENCES)
    tensors = {
        id(given[use.place]): use.tensor
        for use in uses
        if use.call is first and use.place is not None
    }
    named = {key: tensors.get(id(each)) for key, each in first.arguments[1].items()}
    named = {key: tensor for key, tensor in named.items() if id(tensor) in found}
    return (
        named if named and found.keys() <= set(map(id, named.values())) else tuple(found.values())
    )


def _is_learnt(value: object) -> bool:
    return isinstance(value, nn.Parameter)
