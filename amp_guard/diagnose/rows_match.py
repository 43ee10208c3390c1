"""Tells which of a recording's outside tensors are a loaded batch's, or copies or views of them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from amp_guard.hooks import compat
from amp_guard.replay.recording import RecordedCall, Recording, WeakInput
from amp_guard.trace.nested import tensors_in

# These change how a tensor takes part in backward, and write no value.
_MARKS = frozenset({"requires_grad_", "requires_grad=", "register_hook"})


class Match(NamedTuple):
    loaded: Tensor
    """The batch's tensor."""
    whole: Tensor
    """Has the same rows in the same order. The recorded tensor is this one or a view of it."""
    is_copy: bool


def is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return (
        dense
        and not (isinstance(tensor, nn.Parameter) or tensor.is_quantized)
        and compat.local(tensor) is tensor
        and tensor.dim() > 0
        and tensor.numel() > 0
        and compat.has_memory(tensor)
    )


def leading_to(recording: Recording, ends: Iterable[RecordedCall]) -> list[RecordedCall]:
    """These calls, and those that made or wrote their arguments, in the order in which they ran."""
    read: set[object] = set(ends)
    found = []
    for call in reversed(recording.calls):
        changed = (*call.parents, *call.storages) if call.name in _MARKS else call.writes
        if call in read or not read.isdisjoint(changed):
            found.append(call)
            read.update(call.parents, call.storages)
    return found[::-1]


def outside_tensors(calls: Iterable[RecordedCall]) -> list[Tensor]:
    found = {}
    for call in calls:
        weak = (each.get() for each in tensors_in(call.arguments, WeakInput))
        for tensor in (*(tensor for tensor, _ in call.inputs), *weak):
            if tensor is not None and is_plain(tensor):
                found[id(tensor)] = tensor
    return list(found.values())


def match(tensor: Tensor, candidates: list[Tensor]) -> Match | None:
    """The recorder leaves out calls that make integers, so those are recognised by their values."""
    for loaded in candidates:
        if tensor is loaded or _lies_in(tensor, loaded):
            return Match(loaded, loaded, is_copy=False)
    base = compat.base(tensor)
    for whole in (tensor, base) if base is not tensor and _lies_in(tensor, base) else (tensor,):
        for loaded in candidates:
            if _is_copy(whole, loaded):
                return Match(loaded, whole, is_copy=True)
    return None


def _lies_in(view: Tensor, whole: Tensor) -> bool:
    if compat.storage_key(view) != compat.storage_key(whole) or view.dtype != whole.dtype:
        return False
    (start, end), (first, last) = _extent(view), _extent(whole)
    return first <= start and end <= last and whole.is_contiguous()


def _extent(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return start, start + sum((size - 1) * stride for size, stride in steps)


def _is_copy(tensor: Tensor, loaded: Tensor) -> bool:
    """On another device, in another dtype, or with a column cut off, as shifted tokens are."""
    if tensor.shape == loaded.shape:
        parts = [loaded]
    elif tensor.dim() == 2 and loaded.shape == (len(tensor), tensor.shape[1] + 1):
        parts = [loaded[:, :-1], loaded[:, 1:]]
    else:
        return False
    if loaded.is_floating_point() and not tensor.is_floating_point():
        return False
    for part in parts:
        values = part.detach().to(tensor.device, tensor.dtype)
        if ((tensor == values) | ((tensor != tensor) & (values != values))).all():
            # Any mask of ones is like any other.
            return bool((values != values.flatten()[0]).any())
    return False
