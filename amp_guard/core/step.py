"""All that is gathered between one update and the next."""

import enum
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.checks.detectors import (
    FLOATING,
    Check,
    LossCheck,
    ReturnedGradientCheck,
    WrittenCheck,
)
from amp_guard.checks.gradients import GradientCheck
from amp_guard.checks.model_plan import ModelPlan
from amp_guard.core.registry import Record, record_of
from amp_guard.core.run_state import RunState
from amp_guard.hooks import call_sites, compat, model_tree, zero
from amp_guard.hooks.call_sites import NOWHERE, Site
from amp_guard.measure.gradients import Gradients, GradScan
from amp_guard.measure.plan import scan_plan
from amp_guard.measure.probes import Probes
from amp_guard.replay.calls import Reference, Slot
from amp_guard.replay.recording import MEMORY_CAP, Recording
from amp_guard.replay.variant import ReplayInput
from amp_guard.state.buffers import OldAttribute, capture_tensor_attributes
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.notices import own_failure
from amp_guard.vocabulary.records import Incident

_MOST_SCALED = 16
_has_members = attrgetter("has_members")
_SNAPSHOT_CAP = MEMORY_CAP // 2


class Outcome(enum.IntEnum):
    OPEN = 0
    """The update is made, unless something is found."""
    SCALER_SKIPPED = enum.auto()
    DROPPED = enum.auto()
    """By the guard, whether or not the scaler would have skipped it too."""


class Step:
    """Owns one step's models, buffers, scans and outcome. The class attributes are its start."""

    trained = False
    """A model in training has decided whose run this is."""
    backwards = 0
    restarts = 0
    """How often the loop has thrown its gradients away."""
    site = NOWHERE
    """Of the last backward or model call."""
    zeroed = _lacks_copies = False
    updated_by_hand = False
    is_left_open = False
    """The block has ended after a backward, with no update."""
    is_postponed = False
    """The running update is of a healthy model, and the step stays open for a failed one."""
    passed_updates = 0
    """How many such updates it has stayed open through. Until it ends, its number stays."""
    may_postpone = True
    scale: Tensor | None = None
    last_update: tuple[weakref.ref[Optimizer], Incident | None, Outcome] | None = None
    """Kept until a backward follows it: another optimizer may step on the same gradients."""

    differentiated: Sequence[Tensor] = ()
    """What the scaler has scaled for `autograd.grad`, and not for backward."""
    outcome = Outcome.OPEN
    incident: Incident | None = None
    loss_scale: float | None = None
    grad_norm: float | None = None
    grad_peak: float | None = None
    _attributes: Sequence[OldAttribute] = ()
    """The earliest is last."""
    _unrecorded: list[compat.TensorRef] | None = None
    """Results with a graph, from before the recording was given up."""
    _likely: Tensor | None = None
    """A parameter that is likely to get a gradient. It spares a walk through the models."""
    _sample: tuple[Any, ...] | None = None
    """One parameter as the last backward left it, with its version and its gradient's. It shows
    what has happened out of sight."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.models: dict[nn.Module, bool] = {}
        """With whether each is being trained."""
        self.plans: dict[nn.Module, ModelPlan] = {}
        """Of the models whose buffers have been copied."""
        self.written: dict[int, Tensor] = {}
        """Parameters that the loop has written."""
        self.losses: list[LossCheck] = []
        self.gradients = Gradients()
        self.probes = Probes()
        self._scaled: list[tuple[compat.TensorRef, Tensor, Reference]] = []
        """Each scaled loss since the last backward, with the loss itself."""
        recording.reserved = 0

    @property
    def skipped(self) -> bool:
        return self.outcome is not Outcome.OPEN

    @property
    def dropped(self) -> bool:
        return self.outcome is Outcome.DROPPED

    def drop(self) -> None:
        self.outcome = Outcome.DROPPED

    def note_overflow(self) -> None:
        self.outcome = Outcome.SCALER_SKIPPED

    def report(self, incident: Incident | None) -> None:
        """One incident a step: what follows from it is no news."""
        self.incident = incident

    def forget_caught_error(self) -> None:
        """The loop has caught the error, and is about to apply the gradients all the same."""
        self.incident = self.incident if self.dropped else None

    def leave_open(self) -> None:
        self.is_left_open = True

    def postpone(self, failed: Tensor) -> None:
        """Stay open through this update, and follow what the loop does with a bad gradient."""
        self.is_postponed, self.zeroed = True, False
        self._sample = failed, *map(compat.strict_version, (failed, failed.grad))

    def pass_update(self) -> None:
        self.is_postponed, self.passed_updates = False, self.passed_updates + 1

    def count_passed_updates(self, run: RunState) -> None:
        run.count_updates(self.passed_updates)
        self.passed_updates = 0

    def note_zeroing(self) -> None:
        self.zeroed = self.backwards > 0

    def note_update_by_hand(self) -> bool:
        """Returns whether this write begins one."""
        begins = not (self.updated_by_hand or self.abandoned)
        if begins:
            self.updated_by_hand, self.site = True, call_sites.here()
        return begins

    def forget_last_update(self) -> None:
        self.last_update = None

    def add_model(
        self, model: nn.Module | None, trained: bool, sampled: Tensor | None = None
    ) -> None:
        """`sampled` is a parameter of the model that had a gradient on an earlier step."""
        self.trained |= trained
        if trained and self._likely is None:
            self._likely = sampled
        if model is not None:
            self.models[model] = trained or self.models.get(model, False)

    def hold(
        self, model: nn.Module, record: Record, skipping: bool, *, late: bool = False
    ) -> list[Check]:
        """Copy a model's buffers before it first runs. `late`: it has run already."""
        plan = self.plans[model] = record.model_plan
        room = None if late else _SNAPSHOT_CAP - self.recording.reserved
        try:
            baselines = plan.begin_step(model, skipping, room)
        except Exception as error:
            del self.plans[model]
            self._lacks_copies = True
            own_failure("a model's buffers and frozen weights are not checked", error)
            return []
        self.recording.reserved += plan.snapshot.nbytes
        if plan.outline is not None and plan.outline.attributes and not late:
            self._attributes = [
                *capture_tensor_attributes(plan.outline.attributes),
                *self._attributes,
            ]
        return baselines

    def parameters(self) -> list[Tensor]:
        parts = (part for model in self.models for part in model_tree.walk(model))
        found = (p for part in parts for p in model_tree.own_parameters(part) if p is not None)
        return list({id(p): p for p in found if p.is_leaf}.values())

    def roots(self) -> list[nn.Module]:
        """The models as they were called, with their wrappers."""
        functions = (call.function for call in self.recording.models)
        return list({id(f): f for f in functions if isinstance(f, nn.Module)}.values())

    def awaits_backward(self, alive: list[tuple[Tensor, Slot]]) -> bool:
        """Whether a backward may yet go back to a model's call."""
        if self._unrecorded is None:
            return self.recording.has_model_with_graph(alive)
        return any(ref() is not None for ref in self._unrecorded) or any(
            not t.is_leaf for t, _ in alive
        )

    def give_up_replay(self, alive: list[tuple[Tensor, Slot]]) -> None:
        """The step goes on, and can still be dropped."""
        if self.awaits_backward(alive):
            earlier = [ref for ref in self._unrecorded or () if ref() is not None]
            self._unrecorded = earlier + [compat.TensorRef(t) for t, _ in alive if not t.is_leaf]
        self.probes.unhook()
        self.recording.give_up()

    def note_scaling(self, scale: Tensor, losses: list[Tensor], results: list[Tensor]) -> None:
        recording, self.scale = self.recording, scale
        recording.scale_id = id(scale)
        for loss, scaled in zip(losses, results, strict=True):
            self._scaled.append(
                (compat.TensorRef(scaled), loss.detach(), recording.reference(loss))
            )
            call = recording.add(_scale, "scale", (loss, scale), {}, call_sites.here())
            recording.finish(call, scaled)
        del self._scaled[:-_MOST_SCALED]

    def begin_backward(
        self, function: Any, args: Any, kwargs: Any, leftover: GradScan | None
    ) -> list[LossCheck]:
        """Record it, and return the checks of its losses, which are without the loss scale."""
        if self.backwards or self.gradients.scans or self.gradients.is_clipped:
            # Gradients that the loop adds to, and neither applies nor clears, wait no longer.
            self.may_postpone = not self.passed_updates
            self.gradients = self.gradients.successor()
        self.gradients.leftover = leftover or self.gradients.leftover
        self.backwards, self.last_update = self.backwards + 1, None
        self.site = site = call_sites.here(4)
        call = self.recording.add_backward(function, args, kwargs, site)
        if args and isinstance(args[0], Tensor):
            roots, losses = [args[0]], [(args[0], call.arguments[0][0])]
        else:
            roots = tensors_in(args[0] if args else kwargs.get("tensors"))
            losses = list(zip(roots, map(self.recording.reference, roots), strict=True))
        if scaled := self._scaled:
            self._scaled, losses, ids = [], [], set(map(id, roots))
            for reference, loss, wanted in scaled:
                if id(reference()) in ids:
                    losses.append((loss, wanted))
                elif self.recording.differentiation is not None:
                    self.differentiated = [*self.differentiated, loss]
            losses = losses or [scaled[-1][1:]]
        checks = []
        for loss, wanted in losses:
            if loss.numel() == 1 and loss.dtype in FLOATING:
                checks.append(LossCheck(loss, wanted, site))
        self.losses += checks
        return checks

    def adopt_returned_gradients(self) -> list[Check]:
        """The loop is applying what `autograd.grad` returned, so that call was a backward pass."""
        call = self.recording.differentiation
        if call is None or call.dropped:
            return []
        self.backwards, self.site = self.backwards + 1, call.site
        alive = self.recording.alive()
        roots = set(call.parents)
        losses = [(t, slot) for t, slot in alive if slot.call in roots and t.numel() == 1]
        self.losses += [LossCheck(t, slot, call.site) for t, slot in losses if t.dtype in FLOATING]
        results = sorted(
            (each for each in alive if each[1].call is call), key=lambda each: each[1].index
        )
        if call.tested or call.exported:
            return []  # The weights that the loop writes are still checked.
        return [*self.losses, ReturnedGradientCheck(results, call.site)]

    def missed_backward(self, parameters: list[Tensor]) -> bool:
        """Whether the step's graph has been run backward by means that no patch reports."""
        recording = self.recording
        if recording.differentiation or recording.gaps:
            return False
        ran = any(call.modes.grad and not call.survived for call in recording.models)
        return ran and any(parameter.grad is not None for parameter in parameters)

    def end_backward(self, trainable: Callable[[], list[Tensor]]) -> None:
        """Note one parameter that has a gradient, unless ZeRO takes that away."""
        self.zeroed, self._sample, parameter = False, None, self._likely
        if parameter is None or parameter.grad is None:
            parameter = self._find_with_gradient(trainable)
        if parameter is not None and zero.MARKS.isdisjoint(vars(parameter)):
            self._sample = parameter, *map(compat.strict_version, (parameter, parameter.grad))

    def _find_with_gradient(self, trainable: Callable[[], list[Tensor]]) -> Tensor | None:
        for model in filter(self.models.get, self.models):
            for part in model_tree.walk(model):
                for parameter in filter(_has_gradient, model_tree.own_parameters(part)):
                    record_of(model).sampled = compat.TensorRef(parameter)
                    return parameter
        return next(filter(_has_gradient, trainable()), None)

    def start_over(self, run: RunState) -> None:
        """The loop has thrown its gradients away."""
        if self.dropped:
            run.count_skip(dropped=True)
            self.restore()
        self.count_passed_updates(run)
        self.incident, self.outcome, self.restarts = None, Outcome.OPEN, self.restarts + 1
        self.forget_backward()

    def forget_backward(self) -> None:
        """The gradients so far are gone, and the step starts over."""
        self.losses, self.gradients, self.backwards = [], Gradients(), 0
        self.zeroed, self._sample = False, None
        self.recording.forget_backward()

    @property
    def updated_unseen(self) -> bool:
        sample = self._sample
        return sample is not None and compat.version(sample[0]) != sample[1]

    @property
    def abandoned(self) -> bool:
        """The gradients have been cleared, with no update that the guard saw."""
        if self._sample is None:
            return False
        gradient = self._sample[0].grad
        if gradient is None:
            return True
        return self.zeroed and compat.version(gradient) != self._sample[2]

    def share_with(self, optimizer: Optimizer, run: RunState) -> bool:
        """Whether another optimizer has stepped on these gradients. Its verdict then holds."""
        reference, incident, outcome = self.last_update or (type(None), None, Outcome.OPEN)
        first = reference()
        if first is None or first is optimizer or first not in run.optimizers:
            return False
        record_of(first).add_partner(optimizer)
        self.incident, self.outcome = (
            incident,
            Outcome.DROPPED if outcome is Outcome.DROPPED else Outcome.OPEN,
        )
        return True

    def state_checks(
        self, run: RunState, site: Site, gradients: GradientCheck | None = None
    ) -> list[Check]:
        """Of buffers, frozen and written parameters. They scan the scalars of `gradients` too."""
        checks: list[Check] = []
        riders = gradients.riders if gradients else []
        for plan in filter(_has_members, self.plans.values()):
            try:
                made = plan.checks(site, riders)
            except Exception as error:
                own_failure("a model's buffers and frozen weights are not checked", error)
                continue
            if made:
                if gradients and riders:
                    gradients.attach(made[0].scan)
                checks, riders = [*checks, *made], []
        if gradients and riders:
            gradients.attach(scan_plan("scalars").peaks(riders))
        return checks + self.written_checks(run, site) if self.written else checks

    def written_checks(self, run: RunState, site: Site) -> list[Check]:
        """Return a check of the parameters that the loop has written since this was last called."""
        written, self.written = self.written, {}
        if not written:
            return []
        for optimizer in run.optimizers:
            record_of(optimizer).optimizer_plan.note_written(written.keys())
        return [WrittenCheck(run, list(written.values()), site)]

    def replay_input(self) -> ReplayInput:
        old = [each for plan in self.plans.values() for each in plan.old_values()]
        return ReplayInput(self.recording, list(self.models), old, list(self._attributes))

    @property
    def restorable(self) -> bool:
        return not self._lacks_copies and all(plan.restorable for plan in self.plans.values())

    def restore(self) -> None:
        # A part of a model may have been held before the whole was: the earlier copy wins.
        for plan in reversed(self.plans.values()):
            plan.restore()

    def read_scale(self) -> float | None:
        """After a failure that was found before the gradients were judged."""
        if self.loss_scale is None and self.scale is not None:
            self.loss_scale = measure.peak(self.scale)
        return self.loss_scale

    def measure(self, gradients: GradientCheck | None) -> None:
        """Work out the step's figures. Not before the update unless needed, as a GPU would idle."""
        if self.probes.unread:
            self.probes.collect()
        if gradients is not None:
            self.loss_scale = gradients.loss_scale
            self.grad_norm, self.grad_peak = gradients.sizes()

    def successor(self) -> "Step":
        """The next step. It keeps the models for as long as calls of them stay recorded."""
        if self.probes.hooks:
            self.probes.unhook()
        step = Step(self.recording)
        if self.recording.models:
            step.models = dict.fromkeys(self.models, False)
        return step

    def after_update(self, optimizer: Optimizer | None, updated: list[Tensor]) -> "Step":
        """Clear the recording, but for calls of models that do not own the `updated` tensors."""
        recording = self.recording
        if len(recording.models) < 2 or len(roots := self.roots()) < 2:
            recording.clear()
        else:
            ids = set(map(id, updated))
            stale = {id(root) for root in roots if not ids.isdisjoint(map(id, root.parameters()))}
            recording.end_step(lambda c: c.is_compiled_function or id(c.function) in stale)
        step = self.successor() if recording.models or self.probes.hooks else Step(recording)
        step.trained, step.last_update = bool(recording.calls), self.last_update
        if optimizer is not None and (not self.last_update or self.last_update[0]() is optimizer):
            step.last_update = weakref.ref(optimizer), self.incident, self.outcome
        return step

    def record(self, number: int) -> tuple[Any, ...]:
        """The fields of its `StepRecord`. Call only when the scans have been read back."""
        loss = None
        for check in self.losses:
            loss = (loss or 0.0) + check.scan.value
        peaks = self.grad_peak, self.probes.largest, None
        return number, loss, self.loss_scale, self.grad_norm, *peaks, bool(self.outcome)


def _has_gradient(parameter: Tensor | None) -> TypeGuard[Tensor]:
    return parameter is not None and parameter.is_leaf and parameter.grad is not None


def _scale(loss: Tensor, scale: Tensor) -> Tensor:
    return loss * scale.to(loss.device)
