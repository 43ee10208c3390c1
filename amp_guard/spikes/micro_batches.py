"""A micro-batch's calls as something to run again: in this step, or as a probe in later ones."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from amp_guard import measure
from amp_guard.core.view import StepView
from amp_guard.experiments import ReplayError
from amp_guard.hooks import compat
from amp_guard.hooks.lasting_refs import lasting_ref
from amp_guard.replay.arguments import ObjectState, is_object
from amp_guard.replay.calls import GradientOf, RecordedCall, Slot, WeakInput
from amp_guard.replay.inputs import as_given
from amp_guard.replay.recording import Recording
from amp_guard.samples.matching import leading_to
from amp_guard.state import is_copyable
from amp_guard.trace.nested import map_tensors

# A loop may fill one buffer again and again. A larger tensor may be the whole data set.
_LARGEST_COPY = 2**24


class _Held:
    """What a probe does not own. `get` returns None once that has gone or changed."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get


_CALLABLES = nn.Module, FunctionType, MethodType, functools.partial
_LEAVES = Slot, GradientOf, WeakInput, Tensor, _Held, *_CALLABLES


@dataclass(eq=False)
class MicroBatchCalls:
    calls: list[RecordedCall]
    """Those that lead to the loss, and then the backward pass."""
    loss: Slot
    value: float
    """The loss that it had."""

    @property
    def forward(self) -> list[RecordedCall]:
        return [call for call in self.calls if not call.is_backward]

    def copied(self, convert: Callable[[Any], Any]) -> "MicroBatchCalls":
        """Return a copy in which each argument has been converted."""
        twins = {call: copy.copy(call) for call in self.calls}

        def move(each: Any) -> Any:
            if type(each := convert(each)) is not Slot:
                return each
            if each.call not in twins:
                raise ReplayError("the loss depends on a call that is no longer recorded")
            return Slot(twins[each.call], each.index)

        for call, twin in twins.items():
            twin.arguments = map_tensors(move, call.arguments, _LEAVES)
            twin.parents = [twins[parent] for parent in call.parents if parent in twins]
            if call.objects:
                _move_objects(twin, call.objects, move)
        loss = Slot(twins[self.loss.call], self.loss.index)
        return MicroBatchCalls(list(twins.values()), loss, self.value)


def _move_objects(call: RecordedCall, objects: dict[int, Any], move: Callable[[Any], Any]) -> None:
    def leaf(value: Any) -> Any:
        return move(value) if isinstance(value, _LEAVES) or is_object(value) else value

    def moved(value: Any) -> Any:
        if id(value) not in objects:
            return value
        twin = ObjectState.rebuild(objects[id(value)], leaf)
        states[id(twin)] = ObjectState.of(twin, lambda tensor: tensor)
        return twin

    states: dict[int, Any] = {}
    args, kwargs = call.arguments
    call.arguments = list(map(moved, args)), {key: moved(value) for key, value in kwargs.items()}
    call.objects = states


def micro_batches_of(view: StepView) -> list[MicroBatchCalls]:
    """Return one for each loss of the step that a model went into."""
    recording, found = view.recording, []
    backwards = [call for call in recording.calls if call.is_backward]
    for check in view.losses:
        loss = check.wanted
        if isinstance(loss, Slot) and loss.call.from_model and not loss.call.dropped:
            later = (leading_to(recording, [each]) for each in backwards)
            calls = next((each for each in later if loss.call in each), None)
            if calls is not None:
                found.append(MicroBatchCalls(calls, loss, check.scan.value))
                backwards.remove(calls[-1])
    return found


def first_micro_batch(view: StepView) -> MicroBatchCalls | None:
    """Return the calls that lead to the first loss, without its backward pass."""
    loss = view.losses[0].wanted
    if not isinstance(loss, Slot) or not loss.call.from_model or loss.call.dropped:
        return None
    return MicroBatchCalls(leading_to(view.recording, [loss.call]), loss, view.losses[0].scan.value)


class Probe:
    """An earlier micro-batch, on which weights can be tried. It holds no model and no graph."""

    def __init__(
        self, source: MicroBatchCalls, recording: Recording, step: int, parts: int
    ) -> None:
        self.step, self.parts = step, parts
        """`parts` losses like its own added up to that of its step."""
        self.value = source.value
        """Its loss under weights that were good."""
        self.storages: dict[Hashable, int] = {}
        """The memory that it keeps alive."""
        kept: dict[int, Any] = {}

        def keep(each: Any) -> Any:
            if id(each) not in kept:
                kept[id(each)] = self._keep(each, recording)
            return kept[id(each)]

        with measure.hidden():
            self._calls = replace(source, calls=source.forward).copied(keep)
        for call in self._calls.calls:
            if call.is_model or isinstance(call.function, nn.Module | MethodType):
                call.function = _weakly(call.function)
            call.inputs, call.storages, call.writes, call.written = [], [], (), ()
            call.last_write = call.gradient_of = None

    def _keep(self, each: Any, recording: Recording) -> Any:
        if isinstance(each, Slot):
            return each
        if isinstance(each, GradientOf | WeakInput):
            raise ReplayError("the batch did not fit under the guard's memory cap")
        if not isinstance(each, Tensor):
            return _weakly(each)
        if isinstance(each, nn.Parameter):
            return _Held(functools.partial(compat.revive, lasting_ref(each)))
        values = as_given(recording, each).detach()
        if values.numel() * values.element_size() <= _LARGEST_COPY or not is_copyable(values):
            self.storages[id(values := values.clone())] = values.numel() * values.element_size()
            return values.requires_grad_(each.requires_grad)
        self.storages[compat.storage_key(values)] = values.untyped_storage().nbytes()
        version = compat.version(values.requires_grad_(each.requires_grad))
        return _Held(lambda: values if compat.version(values) == version else None)

    def revived(self) -> MicroBatchCalls | None:
        """Return its calls, or None if something that they need has gone."""

        def get(each: Any) -> Any:
            if type(each) is _Held and (each := each.get()) is None:
                raise ReplayError
            return each

        try:
            twin = self._calls.copied(get)
            for call in twin.calls:
                call.function = get(call.function)
        except ReplayError:
            return None
        twin.value = self.value
        return twin


def _weakly(value: Any) -> _Held:
    try:
        return _Held(weakref.WeakMethod(value) if inspect.ismethod(value) else weakref.ref(value))
    except TypeError:
        raise ReplayError(f"an argument of type {type(value).__name__} cannot be kept") from None
