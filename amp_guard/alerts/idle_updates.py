"""Step after step the optimizer runs on nothing: gradients that are cleaned, wiped or lost."""

import enum
import math
from dataclasses import dataclass
from functools import partial
from itertools import compress
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from amp_guard import measure
from amp_guard.alerts import no_progress, sampling, skipped_steps
from amp_guard.alerts.clipping import Clip
from amp_guard.alerts.kinds import AlertKind
from amp_guard.alerts.loop_code import last_gradient_edit
from amp_guard.alerts.no_progress import STREAK, tell
from amp_guard.alerts.sampling import Sample, updated_by
from amp_guard.core.view import StepView, UpdateView
from amp_guard.diagnose.diagnosis import Diagnosis, FailureKind, StepPhase
from amp_guard.hooks import call_sites, compat
from amp_guard.hooks.tensor_parts import holds_floats
from amp_guard.vocabulary.names import FLOAT16_MAX
from amp_guard.vocabulary.numbers import figure

_MOSTLY = 0.9
_SMALLEST_FLOAT16 = 2.0**-24
_SUBNORMAL = 2.0**-14
_CONVERGED = 1e-3
"""Of the first loss."""
_LONGEST_PAUSE = 10
_MOST_REPLAYS = 2
_ELEMENTS, _TENSORS = 64, 16
_IN_A_ROW = f"on {STREAK} steps in a row"
_HIDES = "hides the fault and does not mend it"
_dtype = attrgetter("dtype")


class _Idle(enum.Enum):
    NO_BACKWARD = enum.auto()
    CLEANED = enum.auto()
    PASSED_OVER = enum.auto()
    LOSS_CLEANED = enum.auto()
    WIPED = enum.auto()
    ZERO = enum.auto()


@dataclass
class _Streak:
    kind: _Idle
    last: int
    count: int = 1
    weights: Sample | None = None
    """At its start, if the optimizer may get its gradients from somewhere else than `.grad`."""
    has_moved: bool = False

    def compare(self, first: Sample, last: Sample) -> None:
        """Weights that cannot be sampled may have moved."""
        before, now = first.values(), last.values()
        self.has_moved = not (before and all(map(np.array_equal, before, now)))


class IdleUpdates:
    def __init__(self) -> None:
        self._streaks: dict[int, _Streak] = {}
        """By the optimizer's id."""
        self._first_loss = 0.0
        self._replays = 0
        """Of zero gradients, which may turn out to be rightly zero."""

    def is_open(self, step: int) -> bool:
        streaks = self._streaks.values()
        return any(
            each.count < STREAK and 0 <= step - each.last < _LONGEST_PAUSE for each in streaks
        )

    def before_update(self, view: StepView, update: UpdateView | None, clip: Clip | None) -> None:
        number = view.number
        if view.skipped or view.incident is not None:
            return
        key = 0 if update is None else id(update.optimizer)
        streak, kind = self._streaks.pop(key, None), self._kind(view, update, clip)
        if kind is None:
            # One optimizer may be held still on purpose while another trains.
            self._streaks = {k: s for k, s in self._streaks.items() if s.kind is _Idle.CLEANED}
        elif streak is None or streak.kind is not kind:
            self._streaks[key] = streak = _Streak(kind, number)
            if kind is not _Idle.CLEANED and update is not None and _may_train_otherwise(update):
                streak.weights = _sample(update)
        else:
            self._streaks[key], is_new = streak, streak.last != number
            streak.last, streak.count = number, streak.count + is_new
            if is_new and streak.count == STREAK - 1 and update and streak.weights:
                samples = streak.weights, _sample(update)
                sampling.when_read(samples, view, partial(streak.compare, *samples))
            is_due = is_new and streak.count == STREAK and not no_progress.has_told_enough(view)
            if is_due and not streak.has_moved:
                self._replays += kind is _Idle.ZERO
                _tell(kind, updated_by(view, update), clip, view)

    def _kind(self, view: StepView, update: UpdateView | None, clip: Clip | None) -> _Idle | None:
        check = update.gradients if update else None
        if not view.backwards:
            return _Idle.NO_BACKWARD if skipped_steps.tested_value(view) else None
        norm, peak = check.sizes() if check else (view.grad_norm or 0.0, view.grad_peak)
        loss = abs(sum(each.scan.value for each in view.losses))
        self._first_loss = self._first_loss or (loss if math.isfinite(loss) else 0.0)
        if math.isnan(norm):
            if check is not None and not math.isfinite(check.applied_peak()):
                return _Idle.PASSED_OVER
            return _Idle.CLEANED if _cleaned(view, updated_by(view, update)) else None
        if not peak and skipped_steps.tested_value(view):
            return _Idle.LOSS_CLEANED
        if not (math.isfinite(loss) or all(each.scan.peaks.all() for each in view.gradients.scans)):
            return _Idle.CLEANED  # by a hook
        if not peak and view.abandoned:
            return _Idle.WIPED
        if peak and check is not None and check.rescan is not None and not view.abandoned:
            if check.applied_peak() == 0:
                return _Idle.WIPED
        elif peak and (view.gradients.edited or view.abandoned or _may_wipe(clip, norm, view)):
            gradients = [p.grad for p in updated_by(view, update) if p.grad is not None]
            if measure.scan_peaks(gradients).peak == 0:
                return _Idle.WIPED
        learns = loss > _CONVERGED * self._first_loss and self._replays < _MOST_REPLAYS
        return _Idle.ZERO if learns and _are_lost(view) else None


def _may_train_otherwise(update: UpdateView) -> bool:
    """Only torch's own optimizers are known to apply `.grad` and nothing else."""
    is_torchs = type(update.optimizer).__module__.startswith("torch.optim.")
    return not is_torchs or all(parameter.grad is None for parameter in update.parameters)


def _sample(update: UpdateView) -> Sample:
    usable = list(filter(holds_floats, update.parameters))
    return Sample(sampling.spread(usable, _TENSORS), _ELEMENTS)


def _cleaned(view: StepView, own: list[Tensor]) -> list[Tensor]:
    """Those whose gradients were not finite, and of which cleaning has left next to nothing."""
    bad = set().union(*(each.bad() for each in view.gradients.scans))
    cleaned = [p for p in own if id(p) in bad]
    scan = measure.scan_stats([p.grad for p in cleaned if p.grad is not None])
    stats = map(scan.stats, range(len(scan)))
    return [
        p
        for p in cleaned
        if p.grad is None or (each := next(stats)).num_zero >= _MOSTLY * each.numel > 0
    ]


def _may_wipe(clip: Clip | None, norm: float, view: StepView) -> bool:
    """torch takes the norm in the gradients' own dtype, and an infinite one makes them zero."""
    if clip is None or clip.bound == 0:
        return clip is not None
    return norm > 1e19 or (norm > FLOAT16_MAX and _uses_float16(view))


def _uses_float16(view: StepView) -> bool:
    casts = (dtype for call in view.recording.models for _, dtype in call.modes.autocast)
    stored = (map(_dtype, each.parameters) for each in view.gradients.scans)
    return torch.float16 in casts or any(torch.float16 in dtypes for dtypes in stored)


def _are_lost(view: StepView) -> bool:
    """Whether gradients are zero in a way that an idle expert or a dead unit does not explain."""
    scans = view.gradients.scans
    if not scans or all(each.scan.peaks.all() for each in scans):
        return False
    peaks = np.concatenate([each.scan.peaks for each in scans])
    if not peaks.any():
        hooks = (compat.gradient_hooks(p) for each in scans for p in each.parameters)
        return _uses_float16(view) or any(hooks)
    is_at_the_edge = peaks[peaks > 0].min() < _SUBNORMAL and view.scale is None
    return is_at_the_edge and np.mean(peaks == 0) >= 0.25 and _uses_float16(view)


def _tell(kind: _Idle, own: list[Tensor], clip: Clip | None, view: StepView) -> None:
    if kind is _Idle.NO_BACKWARD and (bad := skipped_steps.tested_value(view)):
        skipped_steps.tell_of_skipped_batches(bad, STREAK, view)
    elif kind is _Idle.LOSS_CLEANED and (bad := skipped_steps.tested_value(view)):
        title = "the loss is cleaned away on every step"
        evidence = (
            f"{_IN_A_ROW}, the loop has tested or cleaned a value that is not finite, and the "
            "optimizer got only zeros or None"
        )
        advice = f"replacing a bad loss {_HIDES}"
        found = no_progress.diagnose(FailureKind.LOSS, [bad], view)
        tell(view, title, evidence, found, view.site, advice)
    elif kind is _Idle.CLEANED:
        title = "gradients are cleaned away on every step"
        evidence = (
            f"{_IN_A_ROW}, the loop has replaced non-finite gradients with zeros, and left next to "
            "nothing of them"
        )
        advice = f"cleaning {_HIDES}: those weights are not being trained"
        found = no_progress.diagnose_gradients(_cleaned(view, own), view)
        edit = last_gradient_edit(view.recording)
        tell(view, title, evidence, found, edit.site if edit else call_sites.here(), advice)
    elif kind is _Idle.PASSED_OVER:
        evidence = f"{_IN_A_ROW}, the optimizer has been given non-finite gradients"
        advice = f"passing over them {_HIDES}"
        found = no_progress.diagnose_gradients(own, view)
        tell(view, "the optimizer skips every step", evidence, found, view.site, advice)
    elif kind is _Idle.WIPED:
        _tell_of_wiping(own, clip, view)
    elif kind is _Idle.ZERO:
        _tell_of_zeros(view)


def _tell_of_wiping(own: list[Tensor], clip: Clip | None, view: StepView) -> None:
    site = call_sites.here()
    evidence = f"{_IN_A_ROW}, backward ran and the optimizer got only zeros or None"
    edit = last_gradient_edit(view.recording)
    if view.abandoned:
        bad = no_progress.bad_in_replay(own, view)
        found = no_progress.diagnose_gradients(bad, view) if bad else None
        evidence += ": the gradients were cleared between the two"
        advice = "clear the gradients after the update or before backward, and not between them"
        if bad:
            advice = f"clearing bad gradients {_HIDES}"
    elif edit is None and clip is not None:
        found, site = None, clip.site
        evidence += f". Before clipping to {figure(clip.bound)}, the gradients were not zero"
        advice = (
            "their norm is too large for their dtype, so torch multiplies them by zero: keep the "
            "weights in float32, or scale the loss down"
            if clip.bound
            else "a bound of 0 does not switch clipping off: leave out the call"
        )
    else:
        found, site = no_progress.diagnose_last_value(view), edit.site if edit else site
        if found and (found.module is not None or found.phase is not StepPhase.FORWARD):
            found = None
        evidence += ". The gradients were finite and not zero before the loop changed them"
        advice = "if the loop clips by a norm of its own, compute that norm in float32"
    tell(view, "gradients are wiped on every step", evidence, found, site, advice)


def _tell_of_zeros(view: StepView) -> None:
    """Only where a replay shows what makes them zero."""
    scans = view.gradients.scans
    zero = [p for each in scans for p in compress(each.parameters, each.scan.peaks == 0)]
    total = sum(len(each.parameters) for each in scans)
    evidence = (
        f"{_IN_A_ROW}, gradients were exactly zero although the loss was not: now "
        f"{len(zero):,} of {total:,}"
    )
    if _uses_float16(view) and (underflow := no_progress.find_underflow(view)):
        origin, peak = underflow
        names = view.names()
        found = Diagnosis(
            AlertKind.NO_PROGRESS,
            StepPhase.BACKWARD,
            op=origin.op,
            module=names.module(origin.blamed),
            found_by="replay",
            true_peak=peak,
            harmed_names=[f"{names.tensor(p)}.grad" for p in zero],
            event="its gradient underflows to zero in float16",
            explanation=[
                f"redone in float32 the lost values reach {figure(peak)}; the smallest float16 is "
                f"{figure(_SMALLEST_FLOAT16)}"
            ],
        ).at(origin.blamed, view.config.stack_depth)
        scaled = view.scale is not None
        advice = "raise the loss scale" if scaled else "scale the loss with torch.amp.GradScaler"
        advice += ", or use bfloat16"
        tell(view, "gradients underflow to zero", evidence, found, origin.blamed, advice)
    elif any(map(compat.gradient_hooks, zero)) and (last := no_progress.diagnose_last_value(view)):
        advice = "if a hook on the parameters cleans their gradients, it is hiding this fault"
        tell(view, "gradients are zero on every step", evidence, last, view.site, advice)
