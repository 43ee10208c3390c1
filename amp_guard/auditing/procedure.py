"""An audit from start to finish."""

import math
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from amp_guard.auditing import summary
from amp_guard.auditing.by_op.procedure import OpAudit
from amp_guard.auditing.compare import PrecisionComparison, compare, narrow_modules
from amp_guard.auditing.faults import PrecisionFault
from amp_guard.auditing.records import AuditRecord, Finding
from amp_guard.auditing.reference import Reference
from amp_guard.auditing.search import CureSearch
from amp_guard.auditing.subject import Subject
from amp_guard.auditing.trials import PrecisionTrial, Trials
from amp_guard.auditing.updates import lost_updates
from amp_guard.experiments import ReplayError
from amp_guard.float32.widening import NARROW
from amp_guard.hooks.model_tree import unwrap
from amp_guard.vocabulary.names import dtype_name

# Relative errors against float32 that are worth a word.
_UNREPEATABLE = 0.005
_SAME_LOSS = 1e-4
_UNSCALED = 0.05
_NOISY_GRADIENTS = 0.1
_BATCHES_BY_OP = 2


class ModelAudit:
    """One call of `amp_guard.audit`. Making it runs the batches in float32."""

    def __init__(
        self, subject: Subject, optimizer: torch.optim.Optimizer | None, margin: float
    ) -> None:
        self.subject, self.optimizer, self.margin = subject, optimizer, margin
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.updates: dict[Tensor, tuple[float, float]] = {}
        passes = [subject.run_float32(0, self._rehearse_update)]
        if len(passes[0].borders) == 1 and not passes[0].sketches:
            raise ValueError("loss_fn did not run the model: it called no module of it.")
        passes += [subject.run_float32(batch) for batch in range(1, len(subject.steps))]
        self.reference = Reference(subject, passes)
        self.trials = Trials(subject, self.reference, margin)

    def run(self) -> AuditRecord:
        if not self.reference.finite:
            self.findings.append(self._float32_finding())
            return self._record([], None, [])
        if self.trials[()].faults:
            self._check_repeatable()
        plain = self.trials[()]
        search = CureSearch(self.trials)
        best = search.run()
        self.findings += summary.findings_of(search.faults)
        if search.cut_short:
            self.notes.append("The search was cut short, so a smaller set may also cure it.")
        self._check_ops(best)
        if best.faults:
            fault = summary.findings_of(best.faults)[0]
            self.notes.append(
                f"With the whole model kept in float32, in {_place(fault.module)}: {fault.message}."
                " Turn autocast off around that code, or scale its values."
            )
            return self._record(plain.runs, None, search.faults)
        self._check_unscaled(best)
        self._check_updates()
        self._add_notes(plain, best)
        return self._record(plain.runs, best, search.faults)

    def _rehearse_update(self, gradients: dict[Tensor, Tensor]) -> None:
        if self.optimizer is None:
            return
        try:
            self.updates = lost_updates(self.optimizer, gradients, self.subject.dtype)
        except Exception as error:
            # Some need a closure, or all their weights at once.
            name = type(self.optimizer).__name__
            self.notes.append(f"Updates were not checked: {name} cannot be rehearsed ({error}).")

    def _float32_finding(self) -> Finding:
        owners = (
            border.owner
            for record in self.reference.passes
            for border in record.borders
            if any(shot.stats.num_nan for shot in border.tensors)
        )
        owner = next(owners, None)
        what = "the gradients are" if math.isfinite(self.reference.loss) else "the loss is"
        message = f"{what} not finite even in float32; amp_guard.check() will name the op"
        return Finding("float32", owner.name if owner else None, message)

    def _check_repeatable(self) -> None:
        second = self.subject.run_float32(0)
        again = compare(self.subject, self.reference.passes[0], second)
        if not any((stretch.error or 0.0) > _UNREPEATABLE for stretch in again.stretches):
            return
        same_loss = math.isclose(again.loss or 0.0, again.true_loss, rel_tol=_SAME_LOSS)
        if not same_loss or (again.gradient_error or 0.0) > _UNREPEATABLE:
            raise ValueError(
                "two float32 runs of loss_fn differ, so none can be compared with another. It must "
                "see the same data each time: pass batches=, and do not change them in place or "
                "draw from a generator of your own."
            )
        # A GPU's atomics change last bits, which are all there is of a tensor that cancels to zero.
        self.reference.drop_unrepeatable(second, _UNREPEATABLE)
        self.trials = Trials(self.subject, self.reference, self.margin)
        self.notes.append("Some values differ between two float32 runs, and have no error given.")

    def _check_ops(self, best: PrecisionTrial) -> None:
        subject = self.subject
        names = {module: name for name, module in subject.modules.items()}
        for batch in range(min(len(subject.steps), _BATCHES_BY_OP)):
            audit = OpAudit(partial(subject.run_inside, batch, best.scale), names)
            # A forward pass that raises under autocast is among the findings already.
            with suppress(ReplayError):
                self.findings = summary.with_ops(self.findings, [each for each, _ in audit.run()])
            notes = (f"The ops were checked in part: {gap}." for gap in audit.gaps)
            self.notes += [note for note in notes if note not in self.notes]

    def _check_unscaled(self, best: PrecisionTrial) -> None:
        """If the histograms say that a loss scale is needed, measure what happens without one."""
        judge = self.trials.judge
        if best.scale == 1 or judge.underflow(narrow_modules(best.runs), 1.0) < _UNSCALED / 2:
            return
        worse = [
            (error, name)
            for scaled, bare in zip(best.runs, self.trials.run(best.keep, 1.0), strict=False)
            for name, error in bare.gradient_errors.items()
            if error > max(_UNSCALED, 2 * scaled.gradient_errors.get(name, 0.0))
            and self.reference.trains(name)
        ]
        if worse:
            error, name = max(worse)
            message = f"with no loss scale its gradients underflow, and are {error:.0%} off"
            if others := len({name for _, name in worse}) - 1:
                message += f"; those of {others} more underflow too"
            self.findings.append(Finding("gradient_underflow", name, message))

    def _check_updates(self) -> None:
        if self.subject.narrow_weights and self.optimizer is None:
            self.notes.append(
                "Some weights are stored narrow, where a small update rounds away. "
                "Pass optimizer= to check for that."
            )
        stalled = []
        for name, module in self.subject.modules.items():
            for key, weight in module.named_parameters(recurse=False):
                moved, lost = self.updates.get(weight, (0.0, 0.0))
                if weight.dtype in NARROW and lost > moved / 2:
                    stalled.append((lost, lost / moved, name, key, dtype_name(weight.dtype)))
        if stalled:
            _, share, name, key, dtype = max(stalled)
            message = f"{share:.0%} of the updates to its {key} are too small to move it in {dtype}"
            if len(stalled) > 1:
                message += f", as are most of those to {len(stalled) - 1} more"
            message += "; store the weights in float32 and use autocast"
            self.findings.append(Finding("lost_updates", name, message))

    def _add_notes(self, plain: PrecisionTrial, best: PrecisionTrial) -> None:
        if not self.reference.passes[0].sketches:
            self.notes.append("No weight gets a gradient, so only the forward pass was checked.")
        if not plain.faults and not any(s.narrow for run in plain.runs for s in run.stretches):
            self.notes.append(f"Autocast ran no op in {self.subject.format.name}.")
        if absorbing := sorted(map(_place, self.trials.judge.absorbing - best.keep)):
            self.notes.append(
                f"Values inside {', '.join(absorbing)} come near or pass the limit, but an "
                "overflow there was seen to change nothing."
            )
        if (error := _gradient_error(best.runs) or 0.0) > _NOISY_GRADIENTS:
            self.notes.append(
                f"The gradients are {error:.0%} off float32's, though nothing overflows and no "
                "module's error jumps: the model is sensitive to rounding."
            )

    def _record(
        self,
        plain: list[PrecisionComparison],
        best: PrecisionTrial | None,
        faults: list[PrecisionFault],
    ) -> AuditRecord:
        subject, reference = self.subject, self.reference
        kept, fixed = (best.keep, best.runs) if best else (frozenset(), [])
        keep = [
            name for name in subject.modules if name in kept and not reference.inside(name, kept)
        ]
        return AuditRecord(
            model=type(unwrap(subject.model)).__name__,
            dtype=subject.format.name,
            device=", ".join(subject.devices),
            batches=len(subject.steps),
            margin=self.margin,
            keep_float32=keep,
            verified=best is not None,
            kept_share=subject.weight_count(keep) / max(subject.weight_count([""]), 1),
            loss_scale=best.scale if best else 1.0,
            loss_scale_range=best.scale_range if best else None,
            float32_loss=reference.loss,
            autocast_loss=summary.mean_loss(plain),
            fixed_loss=summary.mean_loss(fixed),
            gradient_error=_gradient_error(fixed),
            first_jump=summary.first_jump(plain),
            findings=self.findings,
            notes=self.notes,
            modules=summary.module_rows(
                subject, reference, plain, fixed, keep, faults, self.updates
            ),
            runs=self.trials.count,
        )


def _gradient_error(runs: list[PrecisionComparison]) -> float | None:
    return max((run.gradient_error for run in runs if run.gradient_error is not None), default=None)


def _place(module: str | None) -> str:
    return "the loss function" if module is None else module or "the model's own forward"
