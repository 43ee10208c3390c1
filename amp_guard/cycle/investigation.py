"""Hands a step's harms to the inquiry, and settles which rank's finding stands."""

import dataclasses
import math

from amp_guard import measure
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.ranks import Ranks, own_rank
from amp_guard.diagnose.catalog import Catalog
from amp_guard.diagnose.harm import Finding, Harm, Hurt
from amp_guard.diagnose.inquiry import Inquiry, bare_finding
from amp_guard.trace.modules import needs_all_ranks
from amp_guard.trace.replay import Recording, obstacle
from amp_guard.vocabulary.notices import own_failure, warn_once
from amp_guard.vocabulary.numbers import listed
from amp_guard.vocabulary.records import Incident

_PHASES = ("state", "input", "forward", "backward", "optimizer")


def investigate(cycle: Cycle, harms: list[Harm], together: Ranks | None = None) -> Finding | None:
    """`together`: the model talks to these ranks as it runs, so all of them replay or none."""
    window, tape, run = cycle.window, cycle.tape, cycle.run
    no_replay = obstacle(tape)
    if together is not None:
        no_replay = next(filter(None, together.gather(no_replay)), None)
    elif needs_all_ranks(window.models):
        no_replay = "the model needs every rank, and only this one has stopped"
    catalog = cycle.catalog(fresh=True)
    recording = Recording(tape, list(window.models), window.old_buffers(), together is not None)
    ledger = None if cycle.tracer is None else cycle.tracer.ledger
    inquiry = Inquiry(cycle.config, catalog, recording, ledger, no_replay, known=run.seen)
    try:
        inquiry.losses = [(loss.wanted, loss.value) for loss in window.losses if loss.scan.ready]
        finding = inquiry.first_finding(harms)
        if finding is not None:
            _add_what_the_scans_know(cycle, catalog, harms, finding)
    except Exception as error:
        own_failure("a harm could not be traced to its op", error)
        finding = bare_finding(harms[0], catalog) if harms else None
    victims = (victim for harm in harms for victim in harm.victims)
    run.meant.update(victim.key for victim in victims if victim.deliberate and victim.key)
    for excused in inquiry.passed_over[:1]:
        excuse(cycle, excused.incident.op, excused.incident.module)
    if finding is not None:
        finding.incident.rank = own_rank()
    return finding


def excuse(cycle: Cycle, op: str | None, module: str | None) -> None:
    cycle.run.excused += 1
    where = f" in {module}" if module else ""
    warn_once(
        f"a non-finite value was born in {op}{where}, which the op and module lists skip. "
        "Such values are only counted, as excused_faults in metrics().",
        key=f"excused {cycle.run.birth}",
    )


def agree(finding: Finding | None, ranks: Ranks) -> Finding | None:
    """A NaN reaches every rank. The earliest finding that has an op is where it was born."""
    summary = None if finding is None else (_standing(finding.incident), finding.can_drop)
    summaries = list(filter(None, ranks.gather(summary)))
    if not summaries:
        return None
    source = min(summaries)[0][-1]
    is_mine = finding is not None and source == own_rank()
    bare = dataclasses.replace(finding, tensors={}) if finding and is_mine else None
    agreed = ranks.share(bare, source)
    agreed.can_drop = all(can_drop for _, can_drop in summaries)
    if finding is not None and is_mine:
        agreed.tensors = finding.tensors
    return agreed


def _standing(incident: Incident) -> tuple[int, bool, int, bool, int]:
    unplaced = incident.op is None and incident.file is None
    return (
        incident.step,
        unplaced,
        _PHASES.index(incident.phase),
        incident.harm != "loss",
        incident.rank,
    )


def _add_what_the_scans_know(
    cycle: Cycle, catalog: Catalog, harms: list[Harm], finding: Finding
) -> None:
    window, incident, names = cycle.window, finding.incident, catalog.modules
    spoilt = [v for harm in harms if harm.kind is Hurt.STATE for v in harm.victims]
    spoilt = [victim for victim in spoilt if not victim.deliberate]
    if not window.restorable or any(victim.before is None for victim in spoilt):
        finding.can_drop = False
    if incident.harm != "state":
        hit = (v.holder for v in spoilt if v.holder is not None)
        finding.spoilt = [catalog.tensor(t) for t in hit if not measure.is_finite(t)]
    if incident.phase == "optimizer":
        return
    peaks = {names[m]: peak for m, peak in window.probes.peaks.items() if m in names}
    incident.module_peaks = incident.module_peaks or peaks
    if incident.op is not None:
        return
    bad = [name for name, peak in peaks.items() if not math.isfinite(peak)]
    if bad and cycle.config.depth != "step":
        incident.module = bad[0]
        incident.notes.append(f"the first non-finite output was that of {bad[0] or 'the model'}")
    elif bad:
        incident.notes.append(
            f"the output of {listed([n or 'the model' for n in bad])} was not finite"
        )
    elif (module := window.probes.first_bad_gradient) in names:
        name = names[module] or "the model"
        incident.notes.append(f"the first non-finite gradient was that of the output of {name}")
