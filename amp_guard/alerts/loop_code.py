"""Reads from the recording what the loop's own code did to gradients and weights."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from amp_guard.replay.calls import GradientOf, RecordedCall, Slot
from amp_guard.replay.recording import Recording
from amp_guard.trace.nested import tensors_in

_DEEPEST = 8
_MOVES = "to|type|type_as|float|half|bfloat16|cpu|cuda|data|detach|clone|contiguous|copy|neg"
_LINEAR = re.compile(rf"(_foreach)?_*[ir]?(mul|add|sub|(true)?div|lerp|{_MOVES})[_=]*")
_REPLACES = re.compile(r"(_foreach_)?copy_|data=")


@dataclass
class Terms:
    """What went into a value that is a weighted sum of tensors."""

    tensors: list[Tensor] = field(default_factory=list)
    """Those from outside the step that have more than one element."""
    gradients: list[Tensor] = field(default_factory=list)
    """Parameters whose gradients did."""
    factors: list[float] = field(default_factory=list)
    """NaN stands for a tensor of one element."""


def last_gradient_edit(recording: Recording) -> RecordedCall | None:
    edits = (call for call in reversed(recording.calls) if call.writes_state)
    return next((c for c in edits if c.gradient_of is not None or c.name == "grad="), None)


def writes(recording: Recording) -> Iterator[tuple[RecordedCall, int, Tensor]]:
    """Each write to an outside tensor, with its place in the lists of a foreach op."""
    for call in recording.calls:
        if (call.writes_state or call.written) and not call.is_model and call.arguments[0]:
            first = call.arguments[0][0]
            for index, target in enumerate(first if isinstance(first, list | tuple) else [first]):
                while isinstance(target, Slot) and target.call.name in ("data", "detach"):
                    target = target.call.arguments[0][0]
                if isinstance(target, Tensor):
                    yield call, index, target


def terms_of(call: RecordedCall, index: int) -> Terms | None:
    """None if the call's result is no weighted sum, or if that is not known."""
    terms = Terms()
    return terms if _add(terms, call, index, _DEEPEST) else None


def _add(terms: Terms, call: RecordedCall, index: int, depth: int) -> bool:
    if call.dropped or call.from_model or call.random or not depth:
        return False
    if not _LINEAR.fullmatch(call.name):
        terms.factors.append(float("nan"))
        return _is_of_scalars(call, depth)
    args, kwargs = call.arguments
    given: list[Any] = [*args[bool(_REPLACES.fullmatch(call.name)) :], *kwargs.values()]
    if call.name.startswith("_foreach"):
        given = [each[index] if isinstance(each, list | tuple) else each for each in given]
    elif call.name in ("to", "type_as"):
        given = given[:1]
    for each in given:
        if isinstance(each, Slot):
            last = each.call.last_write
            if not _add(terms, each.call, each.index, depth - 1):
                return False
            if last is not None and last is not call and not _LINEAR.fullmatch(last.name):
                return False
        elif isinstance(each, GradientOf):
            terms.gradients.append(each.parameter)
        elif isinstance(each, Tensor) and each.numel() > 1:
            terms.tensors.append(each)
        elif isinstance(each, Tensor) or type(each) in (int, float):
            number = float("nan") if isinstance(each, Tensor) else each
            terms.factors.append(1 / number if number and "div" in call.name else number)
    return True


def _is_of_scalars(call: RecordedCall, depth: int) -> bool:
    if call.dropped or call.gradient_of is not None or not depth:
        return False
    scalars = all(tensor.numel() == 1 for tensor in tensors_in(call.arguments))
    return scalars and all(_is_of_scalars(parent, depth - 1) for parent in call.parents)
