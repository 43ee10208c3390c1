"""A suspect step, and the measurements that the tests of its possible causes share."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from amp_guard import measure
from amp_guard.core.view import StepView, UpdateView
from amp_guard.experiments import Budget, ReplayError, StepRunner, Variant
from amp_guard.replay.calls import GradientOf
from amp_guard.spikes import trial_update
from amp_guard.spikes.micro_batches import MicroBatchCalls, Probe, micro_batches_of
from amp_guard.spikes.state_log import RateRise
from amp_guard.spikes.thresholds import THRESHOLDS
from amp_guard.spikes.track import Reading, Track
from amp_guard.spikes.verdicts import Change

Weights = dict[int, Tensor]
"""Other values for the parameters with these ids."""


def runner_of(view: StepView) -> StepRunner:
    """Return a runner with one step's budget, for which a gap in the recording is an obstacle."""
    runner = view.runner(budget=Budget(THRESHOLDS.step_replays, THRESHOLDS.step_seconds))
    runner.obstacle = runner.obstacle or min(view.recording.gaps, default=None)
    return runner


def loss_of(runner: StepRunner, batch: MicroBatchCalls, **changes: Any) -> float:
    """Return the loss under the `Variant` with these changes. inf stands for NaN too."""
    [loss] = runner.run(Variant(batch.forward, backward=False, **changes), [batch.loss])
    return math.inf if loss is None else _worst_if_nan(measure.scan_value(loss).value)


class SuspectStep:
    """Owns the replays of one step. A method that needs one may raise `ReplayError`.

    `tracks` are those of all the run's optimizers, since any may have done the damage.
    """

    def __init__(
        self,
        view: StepView,
        update: UpdateView | None,
        track: Track,
        tracks: Mapping[Any, Track],
        reading: Reading,
    ) -> None:
        self.view, self.update, self.reading = view, update, reading
        self.track, self.tracks, self.baseline = track, tracks, track.baseline.usual()
        self.optimizers = [owner for owner in tracks if hasattr(owner, "param_groups")]
        self.parameters = view.trainable() if update is None else update.parameters
        self.pending_scale = update.gradients.pending_scale if update and update.gradients else 1.0
        self.runner = runner_of(view)
        self.left_out = self.runner.obstacle
        """Why a replay was not made."""
        self.weights_are_good: bool | None = None
        """None if no probe was tried."""
        self.is_deliberate = False
        """The loop has changed the weights on purpose."""
        self.own_change = Change(self.baseline.level or 0.0, reading.loss, None)
        self._probe_losses: dict[Probe, float] = {}

    @contextlib.contextmanager
    def if_it_can_be_replayed(self) -> Iterator[None]:
        try:
            yield
        except ReplayError as error:
            self.left_out = self.left_out or str(error)

    @cached_property
    def micro_batches(self) -> list[MicroBatchCalls]:
        return [] if self.runner.obstacle else micro_batches_of(self.view)

    def loss(self, batch: MicroBatchCalls, **changes: Any) -> float:
        return loss_of(self.runner, batch, **changes)

    def gradient_norm(self, batch: MicroBatchCalls, **changes: Any) -> float:
        wanted = list(map(GradientOf, self.parameters))
        gradients = self.runner.run(Variant(batch.calls, **changes), wanted)
        squares = measure.scan_norms(g for g in gradients if g is not None).total_squares
        return _worst_if_nan(math.sqrt(squares) / (self.view.loss_scale or 1.0))

    def measure_weights(self) -> Change | None:
        """Return the change of the probes' loss, or failing that, of the step's own."""
        reading, slight = self.reading, self.baseline.bar(THRESHOLDS.slight)
        if not (reading.excess or reading.earlier_rates or reading.has_weight_jump):
            return None
        with self.if_it_can_be_replayed():
            if (change := self.change_on_probes(self.track.probes, slight)) is not None:
                self.weights_are_good = change.rise < slight
                return change
        return self.own_change if reading.excess or reading.has_weight_jump else None

    def note_deliberate_write(self) -> None:
        self.is_deliberate = True

    def change_on_probes(
        self, probes: list[Probe], enough: float, weights: Weights | None = None
    ) -> Change | None:
        """Return the least rise among the probes, the newest first. One under `enough` ends it.

        It is from the loss that each has had, or with `weights`, from the one that it has now.
        """
        # Momentum at a high rate fits the newest probe, whatever it does to the others.
        spared = int(len(probes) > 1 and self._has_rate_jumped)
        changes: list[Change] = []
        for probe in [] if self.runner.obstacle else reversed(probes):
            if (batch := probe.revived()) is None:
                continue
            if probe not in self._probe_losses:
                self._probe_losses[probe] = self.loss(batch)
            losses = probe.value, self._probe_losses[probe]
            if weights is not None:
                losses = losses[1], self.loss(batch, replaced=weights)
            changes.append(Change(*losses, probe.step, probe.parts))
            if sum(change.rise < enough for change in changes) > spared:
                break
        changes.sort(key=lambda change: change.rise)
        return changes[min(spared, len(changes) - 1)] if changes else None

    def updated_weights(self, rates: list[float] | None = None, momentum_steps: int = 0) -> Weights:
        if self.update is None:
            raise ReplayError("the loop makes the update itself")
        optimizer = self.update.optimizer
        return trial_update.updated_weights(optimizer, self.pending_scale, rates, momentum_steps)

    def harm_to_own_batch(self, weights: Weights, share: float) -> Change | None:
        """Return the rise of the step's own loss under these weights, if it is over the share.

        An update for a new task may spoil the probes, but not the batch that it comes from.
        """
        for batch in self.micro_batches[:1]:
            after = self.loss(batch, replaced=weights)
            change = Change(batch.value, after, self.reading.step, len(self.micro_batches))
            if change.rise > self.baseline.bar(share):
                return change
        return None

    def rate_rise(self) -> RateRise | None:
        """Return the largest rise of any optimizer's rate since the oldest probe."""
        probes, trouble = self.track.probes, self.track.trouble
        since = probes[0].step if probes else trouble.step if trouble else self.reading.step
        rises = filter(None, (track.log.rate_rise(since) for track in self.tracks.values()))
        return max(rises, key=lambda rise: rise.after / rise.before, default=None)

    def rate_climb(self) -> RateRise | None:
        """Return a rise to the run's highest rate that is too slow for `rate_rise` to see."""
        step, rates = self.reading.step, self.reading.rates
        rise = self.track.log.rate_rise(0, (step, rates))
        is_climb = rise and not rise.is_sudden and rise.record > 1 and rise.after in rates
        return rise if is_climb else None

    @cached_property
    def _has_rate_jumped(self) -> bool:
        rise = self.rate_rise()
        return bool(self.reading.earlier_rates or (rise and rise.is_sudden))


def _worst_if_nan(value: float) -> float:
    return math.inf if math.isnan(value) else value
