"""Turns the runs into the records' rows."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from amp_guard.auditing.by_op.suspects import Kind
from amp_guard.auditing.compare import PrecisionComparison, narrow_modules
from amp_guard.auditing.faults import PrecisionFault, jumped
from amp_guard.auditing.records import Finding, ModuleAudit, Spread
from amp_guard.auditing.reference import Reference, Tally
from amp_guard.auditing.subject import Subject
from amp_guard.diagnose.diagnosis import Diagnosis


def findings_of(faults: list[PrecisionFault]) -> list[Finding]:
    """The first fault of each module, or its largest value that does not fit."""
    chosen: dict[str | None, PrecisionFault] = {}
    for fault in faults:
        name = fault.call.name if fault.call else None
        first = chosen.setdefault(name, fault)
        if first.peak and fault.peak and fault.peak > first.peak:
            chosen[name] = fault
    return [Finding(fault.kind, name, fault.message) for name, fault in chosen.items()]


def with_ops(findings: list[Finding], by_op: list[Diagnosis]) -> list[Finding]:
    """An overflow that is among `findings` gains its op and line. The other kinds are added."""
    findings = list(findings)
    for each in by_op:
        place = each.op, each.file, each.line
        if place in [(old.op, old.file, old.line) for old in findings]:
            continue
        known = [(old.kind, old.module) for old in findings]
        if each.cause is Kind.OVERFLOW and ("overflow", each.module) in known:
            index = known.index(("overflow", each.module))
            findings[index] = replace(findings[index], op=each.op, file=each.file, line=each.line)
        else:
            message = "; ".join([each.event, *each.explanation])
            findings.append(Finding(str(each.cause), each.module, message, *place, (*each.advice,)))
    return findings


def first_jump(runs: list[PrecisionComparison]) -> str | None:
    owners = (s.owner for run in runs for s in run.stretches if jumped(s))
    return next((owner.name for owner in owners if owner), None)


def mean_loss(runs: list[PrecisionComparison]) -> float | None:
    losses = [run.loss for run in runs if run.loss is not None]
    return sum(losses) / len(losses) if runs and len(losses) == len(runs) else None


def module_rows(
    subject: Subject,
    reference: Reference,
    plain: list[PrecisionComparison],
    fixed: list[PrecisionComparison],
    keep: list[str],
    faults: list[PrecisionFault],
    updates: dict[Tensor, tuple[float, float]],
) -> dict[str, ModuleAudit]:
    errors, fixed_errors = _output_errors(plain), _output_errors(fixed)
    gradient_errors = _largest(item for run in fixed for item in run.gradient_errors.items())
    stretches = [stretch for run in fixed or plain for stretch in run.stretches]
    narrow = narrow_modules(fixed or plain)
    # A float32 output would hide how large the module's narrow values are.
    widening = narrow - {s.call.name for s in stretches if s.call and s.leaving and s.hands_narrow}
    peaks = _largest(
        [
            *((name, t.peak) for name, t in reference.activations.items() if name not in widening),
            *((s.owner.name, min(s.peak, s.true_peak)) for s in stretches if s.owner),
            *((fault.call.name, fault.peak) for fault in faults if fault.call),
        ]
    )
    rows = {}
    # Some modules hold weights and are never called, such as MultiheadAttention's `out_proj`.
    for name in dict.fromkeys([*reference.calls, *reference.weight_gradients]):
        module, peak = subject.modules[name], peaks.get(name)
        weights = list(module.parameters(recurse=False))
        moved, lost = (sum(updates[w][side] for w in weights if w in updates) for side in (0, 1))
        rows[name] = ModuleAudit(
            name=name,
            type=type(module).__name__,
            weights=sum(weight.numel() for weight in weights),
            activations=_spread(reference.activations.get(name)),
            gradients=_spread(reference.gradients.get(name)),
            weight_gradients=_spread(reference.weight_gradients.get(name)),
            peak=peak,
            headroom=subject.format.max / peak if peak else None,
            error=errors.get(name),
            fixed_error=fixed_errors.get(name),
            gradient_error=gradient_errors.get(name),
            lost_updates=lost / moved if moved else None,
            kept=name in keep or reference.inside(name, keep),
            narrow=name in narrow,
        )
    return rows


def _largest(items: Iterable[tuple[str, float | None]]) -> dict[str, float]:
    largest: dict[str, float] = {}
    for name, value in items:
        if value is not None:
            largest[name] = max(largest.get(name, 0.0), value)
    return largest


def _output_errors(runs: list[PrecisionComparison]) -> dict[str, float]:
    return _largest(
        (s.call.name, s.error) for r in runs for s in r.stretches if s.call and s.leaving
    )


def _spread(tally: Tally | None) -> Spread | None:
    return None if tally is None else tally.spread()
