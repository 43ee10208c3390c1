"""Follows harms back to a birth: through the live ledger, a replay, or a rehearsed update."""

import contextlib
import math
from collections.abc import Container
from dataclasses import dataclass, field

import torch
from torch import nn

from amp_guard import measure
from amp_guard.diagnose import cures
from amp_guard.diagnose.account import Account
from amp_guard.diagnose.catalog import Catalog
from amp_guard.diagnose.harm import Finding, Harm, Hurt, Victim
from amp_guard.diagnose.intent import is_meant
from amp_guard.trace import escapes, rehearsal
from amp_guard.trace.events import Kind, Mark
from amp_guard.trace.ledger import Ledger, earliest
from amp_guard.trace.modules import has_parameters
from amp_guard.trace.replay import Outcome, Recording, Wanted, replay
from amp_guard.trace.tape import Slot
from amp_guard.vocabulary.numbers import figure
from amp_guard.vocabulary.options import GuardConfig

_MAY_BE_MEANT = (Hurt.STATE, Hurt.UPDATE, Hurt.OUTPUT, Hurt.LEFTOVER)
_FROM_BACKWARD = (Hurt.GRADIENT, Hurt.SCALE)
_SAFE_EPSILON = 1e-4


@dataclass
class Inquiry:
    """One look at one step. However many harms it has, the step is replayed at most once."""

    config: GuardConfig
    catalog: Catalog
    recording: Recording
    ledger: Ledger | None = None
    """Of the tracer that watched the step run, if one did."""
    no_replay: str | None = None
    """Why the step must not be replayed."""
    losses: list[tuple[Wanted, float]] = field(default_factory=list)
    """What really came out, for comparing a replay with."""
    known: Container[object] = ()
    """Signatures of faults whose advice has been given already."""
    passed_over: list[Finding] = field(default_factory=list)
    """Filled with what the op and module lists excused."""
    _outcomes: dict[int, Outcome | str] = field(default_factory=dict)
    _sent: Mark | None = None
    _differs: str | None = None
    _peaks: dict[nn.Module, float] = field(default_factory=dict)

    def first_finding(self, harms: list[Harm]) -> Finding | None:
        """None if every bad value was meant, or is excused by the lists."""
        if self.ledger is not None:
            self._sent = self.ledger.sent
            for victim in (v for harm in harms for v in harm.victims if v.tensor is not None):
                victim.mark = victim.mark or self.ledger.mark_of(victim.tensor)  # type: ignore[arg-type]
        self._replay([harm for harm in harms if self._needs_replay(harm)])
        unplaced = None
        for harm in harms:
            finding = self._follow(harm)
            if finding is None:
                continue
            incident = finding.incident
            if harm.kind is Hurt.LOSS and incident.cause == "unknown":
                # A loss that compiled code kept to itself may still be found from its gradients.
                unplaced = unplaced or finding
                continue
            if unplaced is not None and incident.phase not in ("input", "state", "forward"):
                break
            if unplaced is not None and incident.op is None:
                continue
            if self.config.skips(incident.op, incident.module, incident.phase):
                if not harm.kind.ruins:
                    self.passed_over.append(finding)
                    continue
                incident.notes.append(
                    "the op and module lists skip this birth, but the skip does not apply: "
                    "a non-finite gradient, weight or buffer would ruin the run"
                )
            return finding
        return unplaced

    def _needs_replay(self, harm: Harm) -> bool:
        if harm.kind in (Hurt.UPDATE, Hurt.STRICT, Hurt.ERROR) or harm.stale:
            return False
        mark = earliest(victim.mark for victim in harm.victims)
        # Where scans are deferred, the live tracer has the op and not its values.
        return mark is None or (
            mark.birth.kind in (Kind.MADE, Kind.OUTSIDE) and not mark.birth.event.call
        )

    def _replay(self, harms: list[Harm]) -> None:
        if self.no_replay or not (harms or self.recording.with_all_ranks):
            return
        victims = [v for harm in harms for v in harm.victims if v.wanted is not None]
        wanted = [
            *(v.wanted for v in victims if v.wanted is not None),
            *(w for w, _ in self.losses),
        ]
        # A loss that the lists do not excuse settles it, and backward need not run.
        lists = self.config.skipped_ops or self.config.skipped_modules or self.config.checked_ops
        on_tape = bool(victims) and isinstance(victims[0].wanted, Slot)
        settled = on_tape and harms[0].kind is Hurt.LOSS and not lists
        backward = not settled and any(harm.kind in (*_FROM_BACKWARD, Hurt.STATE) for harm in harms)
        try:
            outcomes, sent, self._peaks, met, _ = replay(self.recording, wanted, backward=backward)
        except Exception as error:
            self.no_replay = f"it failed with {type(error).__name__}: {error}"
            return
        self._sent = sent
        self.catalog.seen += filter(has_parameters, met)
        self._outcomes = dict(zip(map(id, victims), outcomes, strict=False))
        for (_, real), again in zip(self.losses, outcomes[len(victims) :], strict=True):
            if isinstance(again, Outcome) and not _close(abs(real), again.peak):
                self._differs = f"its loss was {figure(again.peak)}, not {figure(abs(real))}"

    def _follow(self, harm: Harm) -> Finding | None:
        account = Account(harm, self.catalog, self.config.stack_depth)
        found_by, replayed = "trace", False
        for victim in harm.victims:
            outcome = self._outcomes.get(id(victim))
            if isinstance(outcome, Outcome) and _refines(outcome.mark, victim.mark):
                victim.mark, replayed = outcome.mark, True
        if harm.kind is Hurt.UPDATE and not any(
            v.mark and v.mark.birth.event.call for v in harm.victims
        ):
            found_by = "rehearsal" if self._rehearse(harm) else found_by
        if harm.kind in _MAY_BE_MEANT:
            for victim in harm.victims:
                outcome = self._outcomes.get(id(victim))
                reproduced = isinstance(outcome, Outcome) and not math.isfinite(outcome.peak)
                victim.deliberate = is_meant(victim, harm.kind, reproduced=reproduced)
            if all(victim.deliberate for victim in harm.victims):
                return None
        victims = [victim for victim in harm.victims if not victim.deliberate]
        mark = earliest(victim.mark for victim in victims)
        if harm.kind in _FROM_BACKWARD and (mark is None or mark.birth.kind is Kind.REMOTE):
            # Under FSDP, the shard that a rank spoils may be another rank's.
            mark, replayed = self._sent, self.ledger is None
        old = next(
            (v for v in victims if v.before is not None and not measure.is_finite(v.before)), None
        )

        if harm.stale:
            account.blame_stale_gradients()
        elif harm.old_state is not None:
            account.blame_site(harm.site)
            account.blame_old_state(harm.old_state)
            mark = None
        elif mark is not None and mark.birth.kind is not Kind.REMOTE:
            account.blame(mark, "replay" if replayed and self.ledger is None else found_by)
            if replayed and self._differs:
                account.incident.notes.append(f"the replay did the same harm, but {self._differs}")
            if replayed and account.incident.phase == "input" and (gaps := self._gaps()):
                account.doubt_input("; ".join(gaps))
        elif old is not None:
            account.blame_old_state(old)
        elif not victims:
            return None
        elif harm.kind is Hurt.UPDATE:
            account.blame_site(harm.site)
            account.incident.notes.append("the op is not known: the update could not be reproduced")
            account.incident.advice = self._advise_on_update(harm, None)
        else:
            account.incident.notes.append(self._why_unknown(victims))
        finding = account.finish(self._batch())
        if replayed:
            names = self.catalog.modules
            peaks = ((names.get(module), peak) for module, peak in self._peaks.items())
            finding.incident.module_peaks = {name: peak for name, peak in peaks if name is not None}
        if mark is not None and account.incident.op and finding.signature not in self.known:
            # Advice is a courtesy: running out of memory here must not lose the finding.
            with contextlib.suppress(Exception):
                self._advise(harm, mark, finding)
        return finding

    def _rehearse(self, harm: Harm) -> bool:
        victim = harm.victims[0]
        if harm.optimizer is None or victim.holder is None:
            return False
        try:
            mark = rehearsal.locate(
                harm.optimizer,
                victim.holder,
                harm.site,
                # With the gradient gone, only the state that it left can repeat its effect.
                had_state=harm.had_state or harm.late,
                with_gradient=not harm.late,
            )
        except Exception:
            # An optimizer that needs a closure or its neighbours cannot update one parameter.
            return False
        for each in harm.victims if mark else ():
            if each.holder is victim.holder or (mark and mark.birth.kind is Kind.DELIBERATE):
                each.mark = mark
            else:
                each.mark = None
        return mark is not None

    def _advise(self, harm: Harm, mark: Mark, finding: Finding) -> None:
        incident = finding.incident
        if harm.kind is Hurt.UPDATE:
            incident.advice = self._advise_on_update(harm, mark) or incident.advice
            if not incident.advice and incident.cause == "overflow":
                incident.advice = ["clip the gradients, with torch.nn.utils.clip_grad_norm_"]
        elif incident.cause in ("overflow", "scale_collapse") and mark.birth.kind is Kind.MADE:
            if any("backward multiplies" in line for line in incident.explanation):
                return
            wanted = [v.wanted for v in harm.victims if v.wanted is not None and not v.deliberate]
            may_try = wanted and not (self.no_replay or self.recording.with_all_ranks)
            trial = cures.Trial(self.recording, wanted, harm.kind in _FROM_BACKWARD)
            # A cure proves nothing unless the step fails again without it.
            reproduced = may_try and (incident.found_by == "replay" or not trial.run()[0])
            tried = cures.for_overflow(
                mark.birth, incident.true_peak, self.catalog, trial if reproduced else None
            )
            incident.advice = tried + incident.advice
        if incident.advice:
            incident.advice[0] = incident.advice[0].removeprefix("or ")

    def _advise_on_update(self, harm: Harm, mark: Mark | None) -> list[str]:
        parameter, optimizer = harm.victims[0].holder, harm.optimizer
        if parameter is None or optimizer is None or parameter.dtype != torch.float16:
            return []
        advice = ["keep the parameters in float32, and get float16 from autocast"]
        if mark and mark.birth.event.rounded and not harm.late and "eps" in optimizer.defaults:
            again, _ = rehearsal.rehearse(
                optimizer,
                parameter,
                harm.site,
                had_state=harm.had_state,
                settings={"eps": _SAFE_EPSILON},
            )
            if measure.scan_peaks(again).finite:
                advice.append(f"or give the optimizer eps={_SAFE_EPSILON:g} (tried on this update)")
        return advice

    def _why_unknown(self, victims: list[Victim]) -> str:
        outcomes = [self._outcomes.get(id(victim)) for victim in victims]
        failure = self.no_replay or next((o for o in outcomes if isinstance(o, str)), None)
        if failure:
            return f"the op is not known, because the step could not be replayed: {failure}"
        reasons = [*filter(None, [self._differs]), *self._gaps()]
        because = f" ({'; '.join(reasons)})" if reasons else ""
        return f"the op is not known: the fault was not reproduced in a replay{because}"

    def _gaps(self) -> list[str]:
        tape = self.recording.tape
        placed = {id(t) for made in escapes.escaped(tape.entries, ()).values() for t in made}
        held = (t for entry in tape.entries for t, _ in entry.versions)
        unmade = any(t.grad_fn is not None and id(t) not in placed for t in held)
        return sorted(tape.gaps) or ["part of the step ran unrecorded"] * unmade

    def _batch(self) -> list[torch.Tensor]:
        """What the step was given, the models' own arguments first."""
        tape = self.recording.tape
        made = {slot: tensor for tensor, slot in tape.alive()}
        given: dict[int, torch.Tensor] = {}
        for entry in sorted(tape.entries, key=lambda entry: not entry.is_model):
            slots = entry.slots() if entry.is_model else []
            tensors = [*(t for t, _ in entry.versions), *(made[s] for s in slots if s in made)]
            given |= {id(t): t for t in tensors if t.dim() and not t.requires_grad}
        return list(given.values())[:32]


def bare_finding(harm: Harm, catalog: Catalog) -> Finding:
    """All that the scans know, for when the inquiry itself fails."""
    incident = Account(harm, catalog, 0).incident
    incident.notes.append("the op is not known: the guard failed while it looked for it")
    return Finding(incident, ruined=harm.kind is Hurt.UPDATE)


def _refines(replayed: Mark | None, live: Mark | None) -> bool:
    """A replay fills in for the live tracer, and never overrules it."""
    if replayed is None:
        return False
    return live is None or replayed.birth.event.origin.op == live.birth.event.origin.op


def _close(real: float, again: float) -> bool:
    if math.isfinite(real) and math.isfinite(again):
        return math.isclose(real, again, rel_tol=0.02, abs_tol=1e-6)
    return math.isfinite(real) == math.isfinite(again)
