"""Reads each step's numbers, has the suspect ones tried, and reports what does harm."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.core.listener import Listener
from amp_guard.core.view import StepView, UpdateView
from amp_guard.diagnose.diagnosis import Cause, Diagnosis
from amp_guard.experiments import ReplayError
from amp_guard.hooks import patches
from amp_guard.measure.ranks import Ranks, own_rank
from amp_guard.spikes.attention import AttentionLog, LogitSample
from amp_guard.spikes.diagnoser import diagnose_spike
from amp_guard.spikes.logit_peaks import LogitPeaks
from amp_guard.spikes.micro_batches import Probe, first_micro_batch
from amp_guard.spikes.state_log import rates_of
from amp_guard.spikes.suspect import SuspectStep, loss_of, runner_of
from amp_guard.spikes.track import Reading, Track
from amp_guard.vocabulary.notices import own_failure, warn_once
from amp_guard.vocabulary.numbers import figure
from amp_guard.vocabulary.options import GuardConfig

_FORMAT = 1


class Spikes(Listener):
    reads_weights = True

    def __init__(self) -> None:
        self.is_calm = False
        """The weights with which the last step began are known to be good."""
        self._tracks: WeakKeyDictionary[Any, Track] = WeakKeyDictionary()
        """By optimizer. That of a loop with none is under this listener."""
        self._loaded: list[Track] = []
        """For the optimizers that have yet to step, in order."""
        self._attention = AttentionLog()
        self.forward_mode: LogitPeaks | None = LogitPeaks()
        self._logits: LogitSample | None = None
        """Until it has been read back."""
        self._pending: tuple[int, list[float]] | None = None
        """The step whose update has begun, and its rates."""

    @staticmethod
    def is_on(config: GuardConfig) -> bool:
        return config.spikes

    def before_write(self, view: StepView, parameter: Tensor) -> None:
        for track in self._tracks.values():
            track.log.written.add(id(parameter))

    def after_outside_writes(
        self, view: StepView, parameters: list[Tensor], optimizers: list[Optimizer]
    ) -> None:
        for parameter in parameters:
            self.before_write(view, parameter)

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        if self._pending is not None and self._pending[0] == view.number:
            return  # A line search is calling its closure again.
        self._pending = view.number, [] if update is None else rates_of(update.optimizer)
        rate = max(self._pending[1], default=0.0)
        peaks, self.forward_mode = self.forward_mode, None
        ranks = None if update is None else update.ranks
        if view.has_peers() and (update is None or (ranks and view.config.steps)):
            return warn_once(
                "with several ranks, spikes are looked for only in an optimizer's steps, and not "
                "under `steps`, because one rank might wait for another that never comes."
            )
        track, reading, tried, found = self._track(update), None, None, None
        track.log.schedule.append(self._pending)
        try:
            with patches.unobserved():
                if (reading := self._read(view, update, track)) is not None:
                    if track.is_worth_trying(reading):
                        tried = SuspectStep(view, update, track, dict(self._tracks), reading)
                        found = diagnose_spike(tried)
                    if found or peaks or self._logits:
                        found = self._with_attention(view, reading, found, peaks)
        except Exception as error:
            own_failure("a step was not looked at for spikes", error)
        is_reported = found is not None
        if ranks is not None:
            is_reported, found = _agree(found, reading, ranks)
        if is_reported:
            self._report(view, update, found)
        if reading is not None and not (is_reported and view.dropped):
            self._learn(view, track, reading, None if is_reported else tried)
        if self._logits is None and self._attention.is_due(view.number + 1, rate):
            self.forward_mode = LogitPeaks()

    def after_update(self, view: StepView, update: UpdateView | None) -> None:
        pending, self._pending = self._pending, None
        if pending is not None and not view.skipped:
            optimizer = None if update is None else update.optimizer
            parameters = view.trainable() if update is None else update.parameters
            written = None if update is None else update.written
            scan = measure.scan_peaks(parameters) if written is None else written.scan
            self._track(update).log.note_update(pending[0], optimizer, parameters, pending[1], scan)

    def rolled_back(self, step: int) -> None:
        """The weights and the optimizers' state are as they were before that step."""
        for track in self._tracks.values():
            track.roll_back(step)
        self._attention.forget(step)
        self._logits = None

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers. The probes are taken anew after a resume."""
        return {
            "format": _FORMAT,
            "tracks": [track.state_dict() for track in (*self._tracks.values(), *self._loaded)],
            "attention": self._attention.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            if state["format"] != _FORMAT:
                raise ValueError(f"it has format {state['format']}")
            loaded = list(map(Track, state["tracks"]))
            attention = AttentionLog.from_state(state["attention"])
        except (KeyError, TypeError, ValueError) as error:
            return warn_once(f"the spike detector's saved state is left out: {error!r}.")
        self._tracks.clear()
        self._loaded, self._attention = loaded, attention

    def _track(self, update: UpdateView | None) -> Track:
        owner = self if update is None else update.optimizer
        if (track := self._tracks.get(owner)) is None:
            track = self._tracks[owner] = self._loaded.pop(0) if self._loaded else Track()
        return track

    def _read(self, view: StepView, update: UpdateView | None, track: Track) -> Reading | None:
        """None for a step that has been dealt with, or that has no loss of its own."""
        if view.skipped or view.incident is not None or self._pending is None:
            return None
        if not view.losses:
            if not (update and update.shares_step):
                warn_once("spikes are not looked for in a step whose loss the guard does not see.")
            return None
        loss, norm = sum([check.scan.value for check in view.losses]), view.grad_norm or 0.0
        if not math.isfinite(loss + norm):
            return None
        if track.needs_new_values:
            _measure_probes_again(view, track)
        return track.read(view.number, loss, norm, self._pending[1])

    def _with_attention(
        self, view: StepView, reading: Reading, found: Diagnosis | None, peaks: LogitPeaks | None
    ) -> Diagnosis | None:
        """Growing logits are an incident by themselves, and say more than "unknown" does."""
        log, step, rate = self._attention, reading.step, max(reading.rates, default=0.0)
        is_vague = found is not None and found.cause in (Cause.UNKNOWN, Cause.LEARNING_RATE)
        explains = found is not None and found.ruined and is_vague
        if peaks is None and explains and log.lowest:
            peaks = _replayed_peaks(view)
        if peaks is not None and (explains or not found):
            named = peaks.by_name(view)
            self._logits = LogitSample(step, rate, list(named), measure.scan_peaks(named.values()))
            view.when_read([self._logits.scan], lambda: None)
        if self._logits is None or not (explains or self._logits.scan.ready):
            return found
        log.add(self._logits)
        self._logits = None
        if (found and not explains) or (growth := log.growth()) is None:
            return found
        if (found is None or found.cause is Cause.UNKNOWN) and log.is_dangerous(growth):
            return growth.diagnosis(view)
        return found and found.adding(explanation=[str(growth)])

    def _report(self, view: StepView, update: UpdateView | None, found: Diagnosis | None) -> None:
        number = view.number
        self.is_calm = False
        for track in self._tracks.values():
            track.keep_quiet(number)
        if found is not None and found.cause is Cause.ATTENTION_LOGITS:
            self._attention.note_reported()
        try:
            view.report(found, update)
        finally:
            for track in self._tracks.values() if view.dropped else ():
                track.keep_quiet(number, quiet=False)

    def _learn(
        self, view: StepView, track: Track, reading: Reading, tried: SuspectStep | None
    ) -> None:
        is_good = None if tried is None else tried.weights_are_good
        if tried is not None:
            track.note_harmless(reading, tried.runner.budget.spent)
            if tried.left_out is not None:
                _say_untried(tried)
            if is_good and track.new_data_probe is None:
                track.new_data_probe = _probe(view)
        wants_probe = track.learn(reading, is_good)
        if tried is not None and tried.is_deliberate:
            track.start_anew(last=1)
            track.log.forget_state()
        elif wants_probe:
            track.add_probe(_probe(view))
            track.frozen.note_calm_step(view)
        is_ordinary = is_good or not (reading.excess or track.trouble)
        self.is_calm = is_ordinary and not self._attention.is_climbing


def _probe(view: StepView) -> Probe | None:
    try:
        if (reason := runner_of(view).obstacle) is None:
            if (batch := first_micro_batch(view)) is not None:
                return Probe(batch, view.recording, view.number, len(view.losses))
            reason = "no recorded call of a model leads to the loss"
    except ReplayError as error:
        reason = str(error)
    warn_once(
        f"spikes cannot be confirmed by replay, because {reason}. Only those that the scans "
        "explain are reported."
    )
    return None


def _measure_probes_again(view: StepView, track: Track) -> None:
    track.needs_new_values, rises = False, []
    runner, probes, track.probes = runner_of(view), track.probes, []
    for probe in probes:
        try:
            if (batch := probe.revived()) is not None:
                before, probe.value = probe.value, loss_of(runner, batch)
                rises.append((probe.value - before) * probe.parts)
                track.probes.append(probe)
        except ReplayError:
            continue
    track.baseline.shift(max(min(rises, default=0.0), 0.0))


def _replayed_peaks(view: StepView) -> LogitPeaks | None:
    """Return the logits of a harmed step whose forward pass was not sampled."""
    with contextlib.suppress(ReplayError):
        if (batch := first_micro_batch(view)) is not None:
            with LogitPeaks() as peaks:
                loss_of(runner_of(view), batch)
            return peaks
    return None


def _say_untried(step: SuspectStep) -> None:
    reading, baseline, reason = step.reading, step.track.baseline.usual(), step.left_out
    warn_once(
        f"step {reading.step:,} has a loss of {figure(reading.loss)} and a gradient norm of "
        f"{figure(reading.norm)}, where {figure(baseline.level or 0)} and {figure(baseline.norm)} "
        f"are usual. No harm was shown, but some experiments were left out: {reason}.",
        key=f"untried {reason}",
    )


def _agree(
    found: Diagnosis | None, reading: Reading | None, ranks: Ranks
) -> tuple[bool, Diagnosis | None]:
    """Whether there is an incident, and its diagnosis on the one rank that reports it.

    Each rank has tried its own batches. What it can name stands; the rest needs half the ranks.
    """
    with torch.inference_mode(False), measure.hidden():
        flag = torch.tensor([found is not None], dtype=torch.float32, device=ranks.device)
        if not float(ranks.sum(flag)):
            return False, None
    view = None
    if found is not None and reading is not None:
        is_named = bool(found.samples or found.harmed_names or found.module)
        view = is_named or found.cause is Cause.PRECISION, found.ruined, reading.loss, own_rank()
    views = ranks.gather(view)
    if not (given := list(filter(None, views))):
        return False, None
    best = max(given)
    stands = best[0] or 2 * len(given) >= len(views)
    return stands, found if stands and best[-1] == own_rank() else None
