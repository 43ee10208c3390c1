"""Step after step is thrown away: by the scaler, by the guard, or by the loop itself."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

from amp_guard import measure
from amp_guard.alerts import no_progress
from amp_guard.alerts.no_progress import STREAK, tell
from amp_guard.core.view import StepView
from amp_guard.diagnose.diagnosis import FailureKind, StepPhase
from amp_guard.diagnose.failure import BadTensor
from amp_guard.hooks import call_sites
from amp_guard.measure.gradients import GradScan
from amp_guard.vocabulary.numbers import figure

# A loss scale that starts far too high takes about 20 steps to come down, or 40 with hysteresis.
_WHILE_THE_SCALE_FALLS, _FALL = 50, 16
_FIRST_LOOK, _LAST_LOOK = 8, 1024
_SKIPPING_IS_NO_CURE = "skipping helps with a rare bad batch, and not with a fault on every step"
_CARRIED = (
    "if the loop carries state from batch to batch, as of an RNN, reset it when you skip a batch"
)
_LET_THE_SCALE_FALL = (
    "let the scale fall: make one GradScaler for the whole run, and call its update() with no "
    "argument on every step"
)
_OWN_SCALE = "if the loop scales the loss by a fixed number, lower that or use torch.amp.GradScaler"


@dataclass
class _Streak:
    """Of the loop's own skips since one update."""

    after: object = ()
    """Stands for that update."""
    count: int = 0
    last: int = 0
    """The restart that was looked at last."""
    last_was_bad: bool | None = None
    """None until there has been a look."""
    first_loss: float = math.nan
    is_told: bool = False


class SkippedSteps:
    def __init__(self) -> None:
        self._restarts, self._forwards = _Streak(), _Streak()
        self._look_from = _FIRST_LOOK
        """A loop that clears good gradients, as an adversarial attack does, moves this up."""
        self._told_at = 0

    def after_skip(self, view: StepView) -> None:
        count = view.skipped_in_a_row + 1
        if count <= self._told_at:
            self._told_at = 0
        if count < STREAK or self._told_at or no_progress.has_told_enough(view):
            return
        earlier_scale = next((each.loss_scale for each in view.history(STREAK - 1)), None)
        falls = (earlier_scale or 0) > (view.loss_scale or 0)
        if falls and not view.dropped and count < _WHILE_THE_SCALE_FALLS:
            return
        self._told_at = count
        advice = _SKIPPING_IS_NO_CURE
        if view.incident is not None:
            found = view.diagnosis()
            found = found and found.replace(state=())
        elif view.dropped:
            found, advice = None, "loosen the watchpoint that drops them, or let it only warn"
        else:
            bad = set().union(*(each.bad() for each in view.gradients.scans))
            parameters = [p for p in view.trainable() if id(p) in bad]
            found = no_progress.diagnose_gradients(parameters, view) if parameters else None
        evidence = f"the last {count:,} steps were all skipped, so the model is not being trained"
        if not (view.dropped or falls) and view.loss_scale:
            evidence += f". The loss scale has not fallen, and is {figure(view.loss_scale)}"
            advice = _LET_THE_SCALE_FALL
        title = f"the {'guard' if view.dropped else 'scaler'} skips every step"
        tell(view, title, evidence, found, call_sites.here(), advice)

    def after_restart(self, view: StepView) -> None:
        if view.restarts < self._look_from:
            return
        streak = self._restarts = _since_update(self._restarts, view, None)
        is_new = view.restarts != streak.last
        if streak.is_told or (streak.last_was_bad and not is_new):
            return
        if is_new and streak.last_was_bad is False:
            self._restarts = _Streak()
            self._look_from = view.restarts + min(view.restarts, _LAST_LOOK)
            return
        scan = GradScan.of_peaks(view.trainable())
        measure.read_back([scan.scan, *(each.scan for each in view.losses)])
        bad, loss = scan.bad(), abs(view.losses[0].scan.value) if view.losses else math.nan
        streak.last, streak.last_was_bad = view.restarts, bool(bad)
        streak.first_loss = streak.first_loss if streak.count else loss
        streak.count += bool(bad)
        falls = loss * _FALL < streak.first_loss
        if streak.count < (_WHILE_THE_SCALE_FALLS if falls else STREAK) - _FIRST_LOOK + 1:
            return
        streak.is_told = True
        if not no_progress.has_told_enough(view):
            evidence = (
                f"the loop has cleared the gradients {view.restarts:,} times with no update, and "
                f"the last {streak.count} times they were not finite"
            )
            parameters = [p for p in scan.parameters if id(p) in bad]
            found = no_progress.diagnose_gradients(parameters, view)
            overflows = found is not None and found.phase is StepPhase.BACKWARD and found.true_peak
            advice = _OWN_SCALE if overflows and view.scale is None else _SKIPPING_IS_NO_CURE
            tell(view, "the loop skips every update", evidence, found, view.site, advice)

    def after_tests(self, view: StepView) -> None:
        streak = _since_update(self._forwards, view, (view.restarts, view.backwards))
        self._forwards = streak
        calls = takewhile(lambda call: not call.is_backward, reversed(view.recording.calls))
        new = Counter(
            id(call.function)
            for call in calls
            if call.is_model and (call.tested or call.exported) and not call.survived
            if call.modes.grad and call.training is not False
        )
        streak.count += max(new.values(), default=0)
        if not new or streak.count < STREAK or streak.is_told:
            return
        # A model may be called many times for one loss, so one bad value is not enough.
        was_bad, bad = streak.last_was_bad, tested_value(view)
        streak.last_was_bad = bad is not None
        if bad is not None and was_bad:
            streak.is_told = True
            tell_of_skipped_batches(bad, streak.count, view)


def tested_value(view: StepView) -> BadTensor | None:
    """The last that the loop tested, if it is not finite."""
    recording = view.recording
    if recording.last_tested is None:
        return None
    slot, tensor = recording.last_tested
    if tensor is None:
        tensor = next((each for each, made in recording.alive() if made is slot), None)
    if tensor is None or slot.call.dropped or measure.is_finite(tensor):
        return None
    return BadTensor("the value that the loop tests", tensor, slot)


def tell_of_skipped_batches(bad: BadTensor, count: int, view: StepView) -> None:
    if not no_progress.has_told_enough(view):
        evidence = (
            f"{count:,} forward passes in a row have had no backward, and the value that the loop "
            "tests is not finite"
        )
        found = no_progress.diagnose(FailureKind.LOSS, [bad], view)
        advice = _SKIPPING_IS_NO_CURE, _CARRIED
        tell(view, "the loop skips every batch", evidence, found, view.site, *advice)


def _since_update(streak: _Streak, view: StepView, within: object) -> _Streak:
    """The history tells of an update, since a trainer counts a skipped step too."""
    after = [record.step for record in view.history(1)], within
    return streak if streak.after == after else _Streak(after)
