"""Follows a run for `recover`, and counts the repairs of a stretch of trouble."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_guard.core.listener import Listener
from amp_guard.core.policy import REPAIRABLE, Action, Outcome, Reason, Repairs
from amp_guard.core.repairer import RepairView
from amp_guard.core.view import StepView, UpdateView
from amp_guard.diagnose.diagnosis import Cause, Diagnosis, FailureKind, StepPhase
from amp_guard.diagnose.failure import Failure
from amp_guard.experiments.runner import Gather
from amp_guard.hooks import model_tree, zero
from amp_guard.hooks.optimizers import parameters_of
from amp_guard.measure.ranks import has_peers
from amp_guard.recovery import rollback, wording
from amp_guard.recovery.averages import Averages, still_damaged
from amp_guard.recovery.bad_data import BadData, reset
from amp_guard.recovery.kept import KeptModules, find_cure
from amp_guard.recovery.loop_writes import LoopWrites
from amp_guard.recovery.snapshots import Slot, Snapshots
from amp_guard.recovery.trust import Grade
from amp_guard.spikes import Spikes
from amp_guard.vocabulary.notices import warn_once
from amp_guard.vocabulary.numbers import listed
from amp_guard.vocabulary.options import GuardConfig

UPDATES_AFTER_A_SKIP, UPDATES_AFTER_A_ROLLBACK = 5, 50
"""With no harm. They end a stretch of trouble."""
_STEPS_BETWEEN_WALKS = 100
"""Through the models, for new buffers."""
_OVERFLOWS = (Cause.OVERFLOW, Cause.SCALE_COLLAPSE)


class _Findings(NamedTuple):
    """What one rank knows of a fault."""

    latest: int | None
    best: int | None
    """The numbers of its snapshots."""
    blown_up: str | None
    unmended: list[str]
    is_seen: bool
    is_same_data: bool | None
    carries_state: bool


class Recovery(Listener):
    """Owns the snapshots, the modules in float32 and the count of repairs."""

    reads_weights = True  # A snapshot must not hold a NaN.

    def __init__(self) -> None:
        self.snapshots, self.kept = Snapshots(), KeptModules()
        self._writes, self._averages, self._bad_data = LoopWrites(), Averages(), BadData()
        self._repairs = self._updates_to_calm = 0
        self._proofs_at_rollback: int | None = None
        """None if this stretch has had no rollback."""
        self._has_joined_ranks = False
        self._undone: tuple[int, Slot | None] | None = None
        """The step of the last rollback, and its snapshot if that step's update is still to run."""

    @staticmethod
    def is_on(config: GuardConfig) -> bool:
        return config.recover > 0

    def release(self) -> None:
        """Training is over: free the host memory."""
        self.snapshots.copier.order()
        self.snapshots, self._undone = Snapshots(), None
        self._writes, self._averages, self._bad_data = LoopWrites(), Averages(), BadData()
        self._end_stretch()

    # Healthy steps

    def meet_models(self, view: StepView) -> None:
        """A checkpoint names modules, and the run may only now have met their model."""
        if self.kept.waiting and view.trained_models:
            self.kept.resume(view.names().models)

    def before_write(self, view: StepView, parameter: Tensor) -> None:
        if self.snapshots.trained.has(parameter):
            self._writes.note_weight(parameter, view.number)
            self.snapshots.copier.order()
        else:
            self.before_other_write(view, parameter)

    def before_other_write(self, view: StepView, tensor: Tensor) -> None:
        if self.snapshots.has_begun:
            self._averages.note_write(tensor, view.number)
            self.snapshots.copier.order()

    def after_load(self, view: StepView, owner: nn.Module | Optimizer, loaded: object) -> None:
        weights = owner.parameters() if isinstance(owner, nn.Module) else parameters_of([owner])
        if any(map(self.snapshots.trained.has, weights)):
            self._writes.note_load(owner, view.number)

    def after_outside_writes(
        self, view: StepView, parameters: list[Tensor], optimizers: list[Optimizer]
    ) -> None:
        for parameter in filter(self.snapshots.trained.has, parameters):
            self._writes.note_weight(parameter, view.number)
        for optimizer in optimizers:
            self.after_load(view, optimizer, None)

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        snapshots, trained = self.snapshots, self.snapshots.trained
        self.meet_models(view)
        if update is not None and update.ranks is not None:
            self._has_joined_ranks = True
        if snapshots.is_off:
            return
        if update is not None and any(map(zero.takes_gradient, update.parameters[:1])):
            return snapshots.turn_off("DeepSpeed ZeRO keeps the weights in buffers of its own")
        if not snapshots.has_begun and self._is_joined(view) and not (update and update.ranks):
            return warn_once(
                "recover can repair only where the ranks agree on an optimizer's step. They do "
                "not with sync_ranks=False, under join(), or for an update by hand."
            )
        if update is not None:
            new = trained.before_update(update.optimizer, update.parameters)
        else:
            new = trained.add(view.trainable()) or None
        if not (snapshots.has_begun or view.dropped):
            snapshots.begin(view)
            self._writes.follow_buffers(view.trained_models, view.number)
        elif new is not None:
            snapshots.add(new, view)
        self._void_if_rewritten(view)
        if view.incident is None and not view.skipped:
            snapshots.replace_void(view)
            self._bad_data.note_good_step(view)
            if self._averages.has_new:
                own = list(filter(trained.has, trained.weights()))
                snapshots.add(trained.add_followers(self._averages.take_new(own)), view)
        snapshots.copier.order()

    def _void_if_rewritten(self, view: StepView) -> None:
        trusted = self.snapshots.trusted
        if trusted is not None and self._writes.take_meant(trusted, view.number):
            self.snapshots.void()
            self._writes.follow_buffers(view.trained_models, view.number)

    def after_update(self, view: StepView, update: UpdateView | None) -> None:
        snapshots, number = self.snapshots, self._undone[0] if self._undone else None
        self._undone, ranks = None, update.ranks if update else None
        if update is not None:
            snapshots.trained.after_update(update.optimizer)
        if view.dropped or view.number % _STEPS_BETWEEN_WALKS == 0:
            self._writes.follow_buffers(view.trained_models, view.number)
        if view.skipped or number == view.number:
            return
        # Every rank must count the same updates, so one that a rank makes alone does not count.
        if snapshots.has_begun and not snapshots.is_off and (ranks or not self._has_joined_ranks):
            loss = view.record().loss or 0.0
            snapshots.count_update(view, ranks, math.nan if view.incident else loss)
            if view.has_hidden_updates or not view.config.covers(view.number + 1):
                snapshots.copier.order()  # Nothing will tell of the next update.
        if self._repairs and view.incident is None:
            self._count_calm_step()

    def before_exit(self, view: StepView) -> None:
        self.snapshots.copier.order()
        self._undone = None
        if view.is_left_open and not (view.optimizers or view.incident):
            self._count_calm_step()  # The updates lie outside the guard's blocks.

    def _count_calm_step(self) -> None:
        self._updates_to_calm -= 1
        # Without a newer snapshot, the run could go back to the same one for ever.
        snapshots = self.snapshots
        has_moved_on = snapshots.is_off or snapshots.proofs != self._proofs_at_rollback
        if self._updates_to_calm <= 0 and has_moved_on:
            self._end_stretch()

    def _end_stretch(self) -> None:
        self._repairs, self._updates_to_calm, self._proofs_at_rollback = 0, 0, None
        self._bad_data.end_stretch()

    def _is_joined(self, view: StepView) -> bool:
        return view.is_joined() or (self._has_joined_ranks and has_peers())

    # Harmful steps

    def options(
        self, view: RepairView, diagnosis: Diagnosis, failures: list[Failure]
    ) -> tuple[Repairs, Diagnosis]:
        """Return what could be done, and the diagnosis so far. With ranks, all must call."""
        is_damage = diagnosis.ruined and diagnosis.kind in (FailureKind.OUTPUT, FailureKind.ERROR)
        if not (view.config.recover and (diagnosis.kind in REPAIRABLE or is_damage)):
            return Repairs(), diagnosis
        gather, is_alone = _gather_of(view), view.ranks is None and self._is_joined(view)
        has_rolled_back = self._proofs_at_rollback is not None
        self._void_if_rewritten(view)
        # One rank's old shard does not go with the others' new ones.
        is_shard = is_alone and model_tree.needs_all_ranks(view.trained_models)
        shared = set() if is_shard else set.intersection(*gather(self.snapshots.numbers()))
        onset = diagnosis.step if diagnosis.onset is None else diagnosis.onset
        best = self.snapshots.choose(onset, Grade.BEST, shared)
        latest = best if has_rolled_back else self.snapshots.choose(onset, Grade.STEADY, shared)
        found = gather(self._examine(view, diagnosis, latest, best))
        left = min(gather(0 if is_alone else max(view.config.recover - self._repairs, 0)))
        repeats = [each.is_same_data for each in found if each.is_same_data is not None]
        resets = any(each.carries_state for each in found)
        is_same_data = bool(repeats) and all(repeats) and not resets
        is_curable = diagnosis.cause in _OVERFLOWS and not (diagnosis.ruined or diagnosis.incurable)
        if blown_up := next(filter(None, (each.blown_up for each in found)), None):
            diagnosis = diagnosis.adding(explanation=[blown_up])
            diagnosis = diagnosis.replace(ruined=True, can_drop=False)
        elif left and is_curable:
            # One odd batch must not put a whole block in float32, so that waits for a repeat.
            model, modules = find_cure(failures, view, any(each.is_seen for each in found), gather)
            diagnosis = diagnosis.replace(float32=modules, float32_model=model)
        go_on = _common([each.latest for each in found])
        stop_on = _common([each.best for each in found])
        if unmended := next(filter(None, (each.unmended for each in found)), None):
            note = (
                f"no snapshot holds {listed(unmended)}, so a rollback would not mend the model. "
                "Snapshots leave out what is frozen"
            )
            diagnosis = diagnosis.adding(notes=[note]).replace(incurable=not diagnosis.can_drop)
            go_on, stop_on = None, stop_on if diagnosis.ruined else None
        left += is_same_data
        repairs = Repairs(left, go_on, stop_on, has_rolled_back, is_alone, is_same_data, resets)
        return repairs, diagnosis

    def _examine(
        self, view: RepairView, diagnosis: Diagnosis, latest: Slot | None, best: Slot | None
    ) -> _Findings:
        is_finite = diagnosis.kind is FailureKind.SPIKE
        may_be_data = not (diagnosis.ruined or is_finite)
        blown_up = None
        if latest is not None and may_be_data and diagnosis.phase is not StepPhase.INPUT:
            blown_up = rollback.blown_up_weight(latest, view)
        unmended = [] if latest is None or is_finite else rollback.beyond_rollback(latest, view)
        is_unexplained = may_be_data and not blown_up and diagnosis.kind is FailureKind.LOSS
        may_roll_back = is_unexplained and view.skipped_in_a_row and view.can_skip
        if latest and may_roll_back and diagnosis.can_drop and rollback.fails_again(latest, view):
            latest = best = None
        return _Findings(
            latest=None if latest is None else latest.number,
            best=None if best is None else best.number,
            blown_up=blown_up,
            unmended=unmended,
            is_seen=view.is_repeat(diagnosis),
            is_same_data=self._bad_data.is_repeat(view, diagnosis) if may_be_data else None,
            carries_state=may_be_data and bool(self._bad_data.carried(view, diagnosis)),
        )

    def describe(
        self, view: RepairView, diagnosis: Diagnosis, outcome: Outcome, state: Sequence[str]
    ) -> Diagnosis:
        slot = None if outcome.snapshot is None else self.snapshots.numbered(outcome.snapshot)
        step = slot.snapshot.step if slot else None
        return wording.complete(diagnosis, view, outcome, state, step)

    def apply(self, view: RepairView, diagnosis: Diagnosis, outcome: Outcome) -> list[str]:
        said = []
        if outcome.snapshot is not None:
            said += self._roll_back(self.snapshots.numbered(outcome.snapshot), view)
        if outcome.decision.reason is not Reason.REPAIR:
            return said
        if outcome.decision.action is Action.RESET:
            reset(self._bad_data.carried(view, diagnosis))
        if outcome.snapshot is None and diagnosis.kind is not FailureKind.SPIKE:
            self._bad_data.note_drop(view, diagnosis, outcome.repairs.is_same_data)
        self._repairs += not outcome.repairs.is_same_data
        self._updates_to_calm = max(self._updates_to_calm, UPDATES_AFTER_A_SKIP)
        if diagnosis.float32:
            self.kept.keep(view.names().models, diagnosis.float32_model, diagnosis.float32)
        if outcome.snapshot is not None and rollback.reset_damaged_moments(view, _gather_of(view)):
            said.append("the snapshot's Adam moments were damaged too, so they start anew")
        return said

    def after_dropped_update(self, view: RepairView) -> None:
        """An optimizer that was running during a rollback has written over it."""
        if self._undone is not None and self._undone[1] is not None:
            view.roll_back(partial(self.snapshots.restore, self._undone[1]))

    def _roll_back(self, slot: Slot, view: RepairView) -> list[str]:
        """Return what there is to say of damage that it has left."""
        shapes, limit = rollback.damage_of(slot)
        view.roll_back(partial(self.snapshots.restore, slot))
        self._writes.follow_buffers(view.trained_models, view.number)
        self._updates_to_calm = UPDATES_AFTER_A_ROLLBACK
        self._proofs_at_rollback = self.snapshots.proofs
        if view.updated or view.dropped:
            is_running = not (view.updated or view.can_skip)
            self._undone = view.number, slot if is_running else None
        view.listener(Spikes).rolled_back(slot.snapshot.step)
        return still_damaged(view, shapes, limit) if shapes else []


def _gather_of(view: RepairView) -> Gather:
    return view.ranks.gather if view.ranks else lambda item: [item]


def _common(numbers: list[int | None]) -> int | None:
    """Return the oldest of the ranks' snapshots, or None if one of them has none."""
    return None if None in numbers else min(n for n in numbers if n is not None)
