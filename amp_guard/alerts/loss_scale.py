"""Finds a loss scale that is taken out twice or never, or out of a term that never had it."""

import math
from collections.abc import Iterator
from weakref import WeakSet

import torch
from torch import Tensor, nn

from amp_guard.alerts.clipping import are_scaled
from amp_guard.alerts.kinds import AlertKind
from amp_guard.core.view import StepView, UpdateView
from amp_guard.diagnose.causes import line_of
from amp_guard.diagnose.diagnosis import Diagnosis, StepPhase
from amp_guard.hooks import call_sites, compat
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.live_objects import live
from amp_guard.replay.calls import GradientOf, RecordedCall, Slot
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.numbers import figure

_LEAST_SCALE = 64
_CUTS = ("detach", "data")
_ADDS = ("add", "sub", "iadd", "isub", "foreach_add", "foreach_sub")


class LossScale:
    """Reads from the recording where the scale went in, and from the scans what came out."""

    def __init__(self) -> None:
        self._direct: WeakSet[object] = WeakSet()
        """The optimizers that step with no scaler, and have been looked into."""
        self._last: tuple[int, float, compat.TensorRef] | None = None
        """A step whose gradients all had the scale and no edit, with that scale and its tensor."""

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        check = update.gradients if update else None
        if update is None or check is None or view.skipped:
            return
        edits = [c for c in view.recording.calls if c.writes_state and c.gradient_of is not None]
        scale, may_unscale = check.loss_scale or 1.0, edits or view.recording.reads_scale
        if view.backwards and view.scale is not None and scale >= _LEAST_SCALE:
            backwards = [call for call in view.recording.calls if call.is_backward]
            is_whole = backwards and not any(next(_unscaled(c, view), None) for c in backwards)
            if is_whole and not (may_unscale or view.gradients.edited):
                self._last = view.number, scale, compat.TensorRef(view.scale)
            if edits and check.scaling is not None:
                _look_for_twice(view, update, edits, scale)
            # A loop that reads the scale may have put it in by hand.
            if not view.recording.reads_scale and check.scaling is not None:
                _look_for_terms(view, update, edits, scale)
        # A second optimizer on the same gradients has the next step's number.
        is_same = self._last and self._last[0] == view.number - update.shares_step
        if self._last and is_same and check.scaling is None and not may_unscale:
            self._look_for_never(view, update, self._last[1], self._last[2]())

    def _look_for_never(
        self, view: StepView, update: UpdateView, scale: float, tensor: Tensor | None
    ) -> None:
        optimizer = update.optimizer
        is_plain = type(optimizer).__module__.startswith("torch.optim.")
        if optimizer in self._direct or not is_plain or hasattr(optimizer, "grad_scale"):
            return
        self._direct.add(optimizer)
        scalers = [s for s in live(torch.amp.GradScaler) if vars(s).get("_scale") is tensor]
        # After `update()`, a scaler has forgotten whose gradients it has unscaled.
        is_open = not update.shares_step or any(map(compat.has_unscaled, scalers))
        if is_open and scalers and all(compat.found_inf(s, optimizer) is None for s in scalers):
            said = f"the gradients that the optimizer applies are {figure(scale)} times too large"
            advice = "call scaler.step(optimizer) and scaler.update(), in place of optimizer.step()"
            _tell(view, "the loss scale is never taken out", said, advice, call_sites.here(), [])


def _look_for_twice(
    view: StepView, update: UpdateView, edits: list[RecordedCall], scale: float
) -> None:
    edit = next((call for call in edits if _divides_by(call, scale, view)), None)
    check = update.gradients
    if edit is None or check is None or check.rescan is None or not view.grad_norm:
        return
    applied = math.sqrt(check.rescan.scan.total_squares) / check.pending_scale
    # The loop may have put the scale back after it measured them.
    if 0 < applied < 2 * view.grad_norm / scale:
        factor = figure(view.grad_norm / applied)
        said = f"the gradients that are applied are {factor} times smaller"
        advice = "call scaler.unscale_(optimizer) in place of this: the scaler then knows of it"
        _tell(view, "the loss scale is taken out twice", said, advice, edit.site, [])


def _divides_by(call: RecordedCall, scale: float, view: StepView) -> bool:
    numbers = [each for each in call.arguments[0] if type(each) in (int, float)]
    is_scale = any(math.isclose(n, scale) or math.isclose(n * scale, 1) for n in numbers)
    return is_scale or any(t is view.scale for each in _behind(call) for t, _ in each.inputs)


def _look_for_terms(
    view: StepView, update: UpdateView, edits: list[RecordedCall], scale: float
) -> None:
    title = "a term lacks the loss scale"
    said = f"the scaler divides that term by {figure(scale)} too, so it has almost no effect"
    own = {id(each): each for each in update.parameters}
    for call in (each for each in view.recording.calls if each.is_backward):
        for source in _unscaled(call, view):
            is_module = isinstance(source.function, nn.Module)
            used = source.function.parameters() if is_module else (t for t, _ in source.inputs)
            if harmed := [each for each in used if id(each) in own and each.requires_grad]:
                advice = "pass the whole loss through scaler.scale() before backward"
                what = f"the result of {source.name}{line_of(source.site)}"
                said = f"{what} is not all scaled: {said}"
                # Which of a model's weights one of its results depends on is not known here.
                return _tell(view, title, said, advice, call.site, [] if is_module else harmed)
    # After unscale_, only the first edit is known to have come before it.
    is_pending = update.gradients is not None and update.gradients.pending_scale != 1
    for call in (edits if is_pending else edits[:1]) if are_scaled(view) else ():
        if call.name.strip("_") in _ADDS and _adds_own_term(call):
            targets = [each.parameter for each in tensors_in(call.arguments[0][:1], GradientOf)]
            edited = targets or [call.gradient_of]
            if harmed := [own[id(p)] for p in edited if id(p) in own]:
                advice = "call scaler.unscale_(optimizer) before this line"
                return _tell(view, title, said, advice, call.site, harmed)


def _unscaled(backward: RecordedCall, view: StepView) -> Iterator[RecordedCall]:
    """Yield the calls that use weights, and whose results reach the root past no scaling."""
    behind = list(_behind(backward))
    # What comes from gradients, or is given as one, may carry the scale already.
    is_chained = any(c.gradient_of is not None or c.name == "autograd.grad" for c in behind)
    if is_chained or len(tensors_in(backward.arguments, (Slot, Tensor))) != 1:
        return
    calls, seen = list(backward.parents), set()
    while calls:
        call = calls.pop()
        is_scaling = any(tensor is view.scale for tensor, _ in call.inputs)
        if call not in seen and call.modes.grad and not is_scaling and call.name not in _CUTS:
            seen.add(call)
            calls += call.parents
            if call.is_model or any(tensor.requires_grad for tensor, _ in call.inputs):
                yield call


def _adds_own_term(call: RecordedCall) -> bool:
    """Return whether what it adds is made of weights or of noise, and of nothing scaled."""
    added = call.arguments[0][1:]
    makers = [each for slot in tensors_in(added, Slot) for each in _behind(slot.call)]
    may_be_scaled = any(each.gradient_of is not None or each.from_model for each in makers)
    if may_be_scaled or tensors_in(added, GradientOf):
        return False
    outside = [*tensors_in(added), *(tensor for each in makers for tensor, _ in each.inputs)]
    return bool(outside or makers) and all(isinstance(each, nn.Parameter) for each in outside)


def _behind(call: RecordedCall) -> Iterator[RecordedCall]:
    calls, seen = [call], {call}
    while calls:
        yield (each := calls.pop())
        calls += set(each.parents) - seen
        seen.update(each.parents)


def _tell(
    view: StepView, title: str, said: str, advice: str, site: Site, harmed: list[Tensor]
) -> None:
    found = Diagnosis(
        AlertKind.WRONG_LOSS_SCALE,
        StepPhase.OPTIMIZER,
        title=title,
        loss_scale=view.loss_scale,
        harmed_names=list(map(view.names().tensor, harmed)),
        explanation=[said],
        advice=[advice],
    )
    view.alert(found, site)
