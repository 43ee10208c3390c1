"""What a recorded step was given, for a loop whose batches no DataLoader made."""

from typing import Any

import torch
from torch import Tensor, nn

from amp_guard.replay.recording import RecordedCall, Recording, Slot
from amp_guard.replay.state import preserved
from amp_guard.trace.nested import map_tensors, tensors_in


def passes(recording: Recording) -> list[list[RecordedCall]]:
    """The calls that lead to each backward, where a model is among them."""
    found: list[list[RecordedCall]] = [[]]
    for call in recording.calls:
        found.append([]) if call.is_backward else found[-1].append(call)
    return [calls for calls in found if any(call.is_model for call in calls)]


def as_given(recording: Recording, tensor: Tensor) -> Tensor:
    """Its values from before the step wrote to it."""
    old = recording.saved.get(id(tensor))
    return tensor if old is None else old.values


def inputs_of(recording: Recording, calls: list[RecordedCall]) -> Any:
    """The tensors that went into the models or met their outputs, in order of use: `(x, y)`.

    If they were all keyword arguments of the first model, they are a dict.
    """
    alive = {slot: tensor for tensor, slot in recording.alive()}

    def value(reference: Slot | Tensor) -> Tensor:
        if isinstance(reference, Tensor):
            return as_given(recording, reference)
        if reference in alive:
            return alive[reference]
        # Such as an earlier micro-batch's slice of the data, which the loop has let go of.
        call = reference.call
        args, kwargs = map_tensors(lambda r: value(r).clone(), call.arguments, (Slot, Tensor))
        if call.random is not None:
            call.random.restore()
        return tensors_in(call.function(*args, **kwargs))[reference.index]

    from_models: set[RecordedCall] = set()
    for call in recording.calls:
        if call.is_model or not from_models.isdisjoint(call.parents):
            from_models.add(call)
    found: dict[int, Tensor] = {}
    with preserved([]), torch.no_grad():
        for call in filter(from_models.__contains__, calls):
            for reference in tensors_in(call.arguments, (Slot, Tensor)):
                if id(reference) not in found and _is_data(reference, from_models):
                    found[id(reference)] = value(reference)
    found = {key: tensor for key, tensor in found.items() if tensor.dim()}
    keywords = next(call for call in calls if call.is_model).arguments[1]
    named = {key: found[id(given)] for key, given in keywords.items() if id(given) in found}
    return (
        named
        if named and found.keys() <= set(map(id, keywords.values()))
        else tuple(found.values())
    )


def _is_data(reference: Slot | Tensor, from_models: set[RecordedCall]) -> bool:
    if isinstance(reference, Tensor):
        return not isinstance(reference, nn.Parameter)
    call = reference.call
    if call.dropped or call in from_models:
        return False
    return all(_is_data(each, from_models) for each in tensors_in(call.arguments, (Slot, Tensor)))
