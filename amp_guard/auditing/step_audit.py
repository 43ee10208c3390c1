"""`audit_steps`: audits a recorded step and its gradients, and says why where it cannot."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from amp_guard.auditing.by_op.procedure import OpAudit
from amp_guard.auditing.gradients.capture import Capture
from amp_guard.auditing.gradients.findings import Finding
from amp_guard.auditing.gradients.ownership import find_unowned
from amp_guard.auditing.gradients.procedure import GradientAudit, is_compiled
from amp_guard.auditing.gradients.replicas import find_drift
from amp_guard.auditing.step_replay import OldAttributes, StepReplay
from amp_guard.core.listener import NEVER, Listener
from amp_guard.core.view import StepView, UpdateView
from amp_guard.experiments import ReplayError, Variant
from amp_guard.hooks.model_tree import unwrap
from amp_guard.replay.calls import RecordedCall
from amp_guard.vocabulary.notices import logger, warn_once
from amp_guard.vocabulary.numbers import counted, figure
from amp_guard.vocabulary.options import GuardConfig


class StepAudit(Listener):
    records_integers = True  # It has to see indices and masks being made from rounded values.
    watches_models = True

    def __init__(self) -> None:
        self._settled: set[int] = set()
        """The steps asked for that have been audited, or have had their notice."""
        self._put_off = False
        """An audit waits for a step that is not skipped."""
        self._last: int | None = None
        """An optimizer with a closure comes to `before_update` several times in one step."""
        self._capture, self._attributes = Capture(), OldAttributes()

    @staticmethod
    def is_on(config: GuardConfig) -> bool:
        return bool(config.audit_steps)

    def next_step(self, step: int, config: GuardConfig) -> int:
        # Between its stages, a trainer's callback holds options that cover no step.
        for wanted in config.audit_steps if config.covers(step) else ():
            if wanted not in self._settled and (reason := _out_of_reach(wanted, step, config)):
                self._settled.add(wanted)
                _not_audited(wanted, reason)
        if self._put_off:
            return step
        return min(set(config.audit_steps) - self._settled, default=NEVER)

    def before_model(self, view: StepView, call: RecordedCall, args: Any, kwargs: Any) -> None:
        self._attributes.keep(call)

    def before_backward(self, view: StepView, roots: object) -> None:
        if view.backwards == 1:
            self._take_capture()
        self._capture.before_backward(view.trainable(), reduces=view.is_joined())

    def after_backward(self, view: StepView) -> None:
        self._capture.after_backward()

    def before_exit(self, view: StepView) -> None:
        self._take_capture()
        self._attributes = OldAttributes()

    def _take_capture(self) -> Capture:
        capture, self._capture = self._capture, Capture()
        capture.unhook()
        return capture

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        number, capture = view.number, self._take_capture()
        attributes, self._attributes = self._attributes, OldAttributes()
        if number == self._last:
            return
        self._last = number
        self._settled.add(number)
        if update is not None and update.shares_step:
            self._put_off = True  # The optimizer before this one has ended the recorded step.
            return
        waited, self._put_off = self._put_off, bool(view.skipped or view.incident)
        if self._put_off:
            if not waited:
                what = "was skipped" if view.skipped else "is not finite"
                warn_once(
                    f"step {number:,} {what}, so the next sound step is audited in its place."
                )
        else:
            parameters = view.trainable() if update is None else update.parameters
            drift = find_drift(view, is_reduced=bool(update and update.ranks))
            _tell(view, filter(None, [drift, find_unowned(view, parameters)]))
            _audit(view, StepReplay(view, attributes), parameters, capture)


def _tell(view: StepView, findings: Iterable[Finding]) -> None:
    for finding in findings:
        view.alert(finding.diagnosis(view.names()), finding.site)


def _not_audited(number: int, reason: str) -> None:
    warn_once(f"step {number:,} of audit_steps is not audited: {reason}.", key=f"audit: {reason}")


def _out_of_reach(wanted: int, step: int, config: GuardConfig) -> str | None:
    if config.alerts == "off":
        return 'its findings would be alerts, and alerts="off"'
    if not config.covers(wanted):
        return f"it lies outside steps={config.steps}"
    return "the run is past it, as after a resume" if wanted < step else None


def _audit(view: StepView, replay: StepReplay, parameters: list[Tensor], capture: Capture) -> None:
    number, index = view.number, view.names()
    if replay.runner.obstacle is not None:
        return _not_audited(number, replay.runner.obstacle)
    if not (view.losses or view.recording.models):
        reason = min(view.recording.gaps, default="no forward pass of it was recorded")
        return _not_audited(number, reason)
    ops = OpAudit(
        lambda watchers, backward: replay.run(Variant(backward=backward), parameters, watchers),
        {module: name for module, name in index.modules.items() if unwrap(module) is module},
        lambda module: index.variable(index.model_of(module)),
    )
    try:
        findings = ops.run()
    except ReplayError as error:
        return _not_audited(number, f"it could not be run again ({error})")
    notes = []
    if is_compiled(view):
        notes.append("compiled code was audited in eager mode; a fused kernel may round less")
    if (real := replay.real_loss_unlike(ops.loss)) is not None:
        notes.append(f"run again, its loss was {figure(ops.loss)}, not {figure(real)}")
        ops.gaps.append(notes[-1])
    gradients = GradientAudit(view, replay, capture)
    wrong = gradients.run() if view.backwards else []
    for gap in (*sorted(view.recording.gaps), *ops.gaps, *gradients.gaps):
        warn_once(f"the audit of step {number:,} is not whole: {gap}.", key=f"audit: {gap}")
    count = counted(len(findings) + len(wrong), "finding")
    logger.info("amp_guard: step %d was audited: %s", number, count)
    for diagnosis, site in findings:
        view.alert(diagnosis.replace(notes=notes), site)
    _tell(view, wrong)
