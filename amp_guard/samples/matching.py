"""Tells which of a recording's outside tensors are a loaded batch's, or copies or views of them."""

import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp_guard.hooks import compat
from amp_guard.replay.arguments import is_object
from amp_guard.replay.calls import RecordedCall, Slot, WeakInput, ancestors
from amp_guard.replay.recording import Recording
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.ops import describe

# These change how a tensor takes part in backward, and write no value.
_MARKS = frozenset({"requires_grad_", "requires_grad=", "register_hook"})
_BRINGS_ROWS = re.compile("gather|broadcast|^scatter|all_to_all|recv")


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


def contents(batch: Any) -> Any:
    """Return the batch, or the dictionary of its attributes if it is of the user's own class."""
    return vars(batch) if is_object(batch) and not tensors_in(batch) else batch


def may_be_rearranged(loaded: Tensor, recording: Recording) -> bool:
    """Return whether the loop may have moved the tensor's rows, with no copy kept from before."""
    if not is_plain(loaded):
        return False
    for call in recording.calls:
        # A mask or a number is no source of rows.
        source = {"copy_": 1, "__setitem__": 2}.get(call.name)
        if source and tensors_in(call.arguments[0][source:], (Slot, Tensor)):
            lost = (each for each in call.written if id(each) not in recording.saved)
            if compat.storage_key(loaded) in map(compat.storage_key, lost):
                return True
    return loaded.untyped_storage() in recording.shared_with_numpy


def leading_to(recording: Recording, ends: Iterable[RecordedCall]) -> list[RecordedCall]:
    """Return these calls, and those that made or changed their arguments, in running order."""
    changers = {call: changed for call in recording.calls if (changed := _also_changed(call))}
    found, more = set[RecordedCall](), set(ends)
    while more:
        found = ancestors(recording.calls, found | more)
        read = {*found, *(compat.storage_key(t) for call in found for t, _ in call.inputs)}
        more = {call for call, changed in changers.items() if changed & read} - found
    return [call for call in recording.calls if call in found]


def _also_changed(call: RecordedCall) -> set[object]:
    """Return the calls and storages that it changes, where the recorder has noted no write."""
    args, kwargs = call.arguments
    if call.name in _MARKS:
        targets = args[:1]
    elif not call.is_model and compat.schema(op := _overload(call.function)) is not None:
        # The name of a library's op does not show that it writes.
        info = describe(op)
        targets = [info.argument(n, args, kwargs) for n in info.written if info.is_custom]
    else:
        return set()
    return {
        each.call if isinstance(each, Slot) else compat.storage_key(each)
        for each in tensors_in(targets, (Slot, Tensor))
    }


def changed_by_libraries(calls: list[RecordedCall]) -> set[object]:
    """Return the calls and storages that a library's op wrote, of which there is no copy."""
    return set().union(*(_also_changed(call) for call in calls if call.name not in _MARKS))


def _overload(function: object) -> object:
    return getattr(function, "default", function)


def filled_by_other_ranks(recording: Recording, end: RecordedCall) -> set[object] | None:
    """Return the outside storages that collectives filled before `end`, or None if none ran."""
    filled: set[object] | None = None
    for call in itertools.takewhile(lambda call: call is not end, recording.calls):
        module = getattr(call.function, "__module__", None) or ""
        if _BRINGS_ROWS.search(call.name) and "c10d" in module:
            args, kwargs = call.arguments
            is_sender = call.name == "broadcast" and kwargs.get("src") == dist.get_rank()
            targets = [] if is_sender or call.name == "gather" else tensors_in(args[:1])
            filled = set(map(compat.storage_key, targets)).union(filled or ())
    return filled


def outside_tensors(calls: Iterable[RecordedCall]) -> list[Tensor]:
    found = {}
    for call in calls:
        weak = (each.get() for each in tensors_in(call.arguments, WeakInput))
        for tensor in (*(tensor for tensor, _ in call.inputs), *weak):
            if tensor is not None and is_plain(tensor):
                found[id(tensor)] = tensor
    return list(found.values())


def match(tensor: Tensor, candidates: list[Tensor], host_only: bool = False) -> Match | None:
    """Return the candidate that `tensor` is, lies in or is a copy of.

    The recorder leaves out calls that make integers, so those are recognised by their values.
    With `host_only`, no values on a device are compared.
    """
    for loaded in candidates:
        if tensor is loaded or _lies_in(tensor, loaded):
            return Match(loaded, loaded, is_copy=False)
    base = compat.base(tensor)
    for whole in (tensor, base) if base is not tensor and _lies_in(tensor, base) else (tensor,):
        for loaded in candidates:
            readable = not host_only or (whole.is_cpu and loaded.is_cpu)
            if readable and _is_copy(whole, loaded):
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
